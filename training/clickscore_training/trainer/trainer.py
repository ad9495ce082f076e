"""From encoded rows to a trained model and its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from clickscore.bundle.manifest import Coverage
from clickscore.bundle.metrics import ClickRate, SplitAccuracy, TrainingMetrics
from clickscore.progress import say
from clickscore.values.times import to_datetime
from clickscore_training.config import Experiment
from clickscore_training.data.learned_rows import LearnedRows, Until
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.metrics import Floats, Outcomes
from clickscore_training.evaluation.predict import predict
from clickscore_training.evaluation.slices import cold_start_slices
from clickscore_training.export.provenance import BeforeRefit, Provenance
from clickscore_training.export.quantize import Quantization
from clickscore_training.export.restore import RestoredModel
from clickscore_training.models.base import ClickModel, ModelConfig
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.hyperparameters import Hyperparameters
from clickscore_training.trainer.loop import History, TrainLoop
from clickscore_training.trainer.warm_start import earlier_rows, take_weights


@dataclass(frozen=True)
class TrainResult:
    """A model that has learned from the training rows alone, and how it does on the others."""

    model: ClickModel
    history: History
    training_rate: float
    valid: Outcomes
    logits: dict[Split, Floats]  # of the held-out rows
    metrics: TrainingMetrics
    coverage: dict[str, Coverage]


@dataclass(frozen=True)
class WarmStartAndTeacher:
    """What earlier models add to the log."""

    start: RestoredModel | None = None
    teacher_logits: dict[Split, Floats] | None = None


class Trainer:
    def __init__(
        self,
        experiment: Experiment,
        dataset: Dataset,
        guidance: WarmStartAndTeacher,
        team: DistributedContext,
        checkpoints: Path,
    ) -> None:
        self._experiment, self._dataset, self._guidance, self._start = experiment, dataset, guidance, guidance.start
        self._team, self._checkpoints = team, checkpoints
        self._inherited = np.zeros(dataset.encoder.num_embeddings, bool)
        if self._start:
            self._earlier_rows, self._inherited = earlier_rows(dataset.encoder, self._start.encoder)
        self._stage = self._stage_of(("train",))
        self._recipe = Hyperparameters(experiment.training, self._stage.rows, experiment.data.negative_rate)
        self._valid = self._outcomes("valid")
        self._pretrained: ClickModel | None = None

    def _stage_of(self, splits: tuple[Split, ...]) -> TrainSet:
        shards = [self._dataset.shards[split] for split in splits]
        stage = TrainSet(self._dataset.encoder, shards, self._experiment.training, self._inherited)
        if taught := self._guidance.teacher_logits:
            stage.teacher_logits = np.concatenate([taught[split] for split in splits])
        return stage

    def _outcomes(self, split: Split) -> Outcomes:
        return Outcomes.of(self._dataset.shards[split].labels, self._experiment.data.negative_rate)

    def _new_model(self, settings: ModelConfig, stage: TrainSet) -> ClickModel:
        torch.manual_seed(self._experiment.training.seed)
        model = ClickModel(settings, self._dataset.encoder)
        model.intercept.data.fill_(math.log(stage.logged_odds * self._experiment.data.negative_rate))
        if self._start:
            take_weights(model, self._start.model, self._earlier_rows)
        elif self._pretrained:
            settings.start_from(model.body, self._pretrained.body)
        return model.to(self._team.device)

    def _fit(self, settings: ModelConfig, checkpoint: str) -> tuple[ClickModel, History]:
        model, valid = self._new_model(settings, self._stage), self._stage.view_of(self._dataset.shards["valid"])
        fit = TrainLoop(model, self._stage, self._recipe, self._team, self._checkpoints / checkpoint)
        return model, fit.until_no_gain(lambda latest: self._valid.measure(predict(latest, valid)))

    def learn(self) -> TrainResult:
        stage, shards = self._stage, self._dataset.shards
        if (first := self._experiment.model.pretraining()) and not self._start:
            say(f"training a {first.type} first, to start from")
            self._pretrained, _ = self._fit(first, "pretraining.pt")
        model, history = self._fit(self._experiment.model, "fit.pt")
        self._recalibrate(model, stage)
        logits: dict[Split, Floats] = {
            split: predict(model, stage.view_of(shards[split])) for split in shards if split != "train"
        }
        gaps = {split: cold_start_slices(stage.view_of(shards[split])) for split in logits}
        accuracy: dict[Split, SplitAccuracy] = {}
        for split, own in logits.items():
            outcomes = self._outcomes(split)
            groups = {name: outcomes.where(rows).measure(own[rows]) for name, rows in gaps[split].groups.items()}
            accuracy[split] = SplitAccuracy.model_validate(outcomes.measure(own) | groups)
        metrics = TrainingMetrics(
            valid=accuracy["valid"],
            test=accuracy.get("test"),
            click_rate=self._click_rate(),
            rows_per_second=history.rows_per_second,
            best_epoch=history.best_epoch,
            epochs=history.epochs,
            joins=self._dataset.matches.shares(),
            refitted="valid" in self._dataset.final_splits,
        )
        odds = stage.logged_odds * self._experiment.data.negative_rate
        return TrainResult(model, history, odds / (1 + odds), self._valid, logits, metrics, gaps["valid"].coverage)

    def final_model(self, learned: TrainResult) -> ClickModel:
        """Validation rows from the end of the log are the freshest, so learn again with them, on the same schedule.

        Tuning on them alone would let the L2 penalty erase every value that they lack.
        """
        if "valid" not in self._dataset.final_splits:
            return learned.model
        say("learning again with the validation rows included")
        stage = self._stage_of(self._dataset.final_splits)
        model, history = self._new_model(self._experiment.model, stage), learned.history
        TrainLoop(model, stage, self._recipe, self._team, self._checkpoints / "refit.pt").replay(
            history.rate_shares[: history.best_epoch]
        )
        self._recalibrate(model, stage)
        return model

    def reduction(self) -> Quantization | None:
        precision = self._experiment.serving.precision
        if precision == "float32":
            return None
        stage = self._stage_of(self._dataset.final_splits)
        return Quantization(precision, stage, stage.view_of(self._dataset.shards["valid"]), self._valid)

    def provenance(self, learned: TrainResult, ancestors: Sequence[RestoredModel]) -> Provenance:
        def rows_of(splits: tuple[Split, ...]) -> LearnedRows:
            inherited = [ancestor.provenance.learned_rows for ancestor in ancestors]
            schema, last = self._experiment.features, self._last_time(splits)
            until = Until(last, schema.time, schema.time_format) if last is not None and schema.time else None
            return self._dataset.row_sampler.learned(until, "valid" in splits, inherited)

        if "valid" not in self._dataset.final_splits:
            return Provenance(rows_of(("train",)))
        before = BeforeRefit(learned.model.state_dict(), rows_of(("train",)), self._stage.stands_for)
        return Provenance(rows_of(self._dataset.final_splits), before)

    def trained_until(self) -> datetime | None:
        last = self._last_time(self._dataset.final_splits)
        return None if last is None else to_datetime(last)

    def _last_time(self, splits: tuple[Split, ...]) -> int | None:
        last = max(self._dataset.shards[split].totals.last_time for split in splits)
        return last if self._experiment.data.time else None

    def _recalibrate(self, model: ClickModel, stage: TrainSet) -> None:
        if self._experiment.training.recalibrate:
            logits = predict(model, stage.view_of(self._dataset.shards["valid"]))
            model.intercept.data += self._valid.calibrating_shift(logits)

    def _click_rate(self) -> ClickRate:
        totals, stands_for = (
            self._dataset.shards["train"].totals,
            np.array([1 / self._experiment.data.negative_rate, 1]),
        )
        weights = totals.weights * stands_for
        rate = weights[1] / weights.sum()
        variance = totals.squared_weights * stands_for**2 @ np.array([rate, 1 - rate]) ** 2
        return ClickRate(mean=float(rate), error=float(np.sqrt(variance) / weights.sum()))
