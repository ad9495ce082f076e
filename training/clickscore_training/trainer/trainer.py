"""From encoded rows to a trained model and its metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

from clickscore.bundle.manifest import Coverage
from clickscore.bundle.metrics import MeasuredRate, SplitAccuracy, TrainingMetrics
from clickscore.progress import say
from clickscore.values.times import to_datetime
from clickscore_training.config import Experiment
from clickscore_training.data.conversion_split import MIN_TO_VALIDATE, rarer_outcome_count
from clickscore_training.data.learned_rows import LearnedRows, TimeCutoff
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.conversions import MatureClicks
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
from clickscore_training.trainer.warm_start import copy_weights, map_to_earlier_ids

# Clicks that set the conversion's intercept after a fit. More set it more exactly; fewer are quicker to score.
_CALIBRATION_CLICKS = 500_000


@dataclass(frozen=True)
class TrainResult:
    """A model that has learned from the training rows alone, and how it does on the others."""

    model: ClickModel
    history: History
    training_click_rate: float  # the training rows' click rate, before non-clicks were sampled down
    valid: Outcomes  # the validation rows' labels
    logits: dict[Split, Floats]  # of the held-out rows
    metrics: TrainingMetrics
    coverage: dict[str, Coverage]  # by feature, on the validation rows
    valid_clicks: MatureClicks | None  # those that validate conversions, if the model has them
    conversion_logits: Floats  # of those clicks


@dataclass(frozen=True)
class WarmStartAndTeacher:
    """What a run takes from published versions: weights to start from, and scores to distil."""

    start: RestoredModel | None = None  # the version whose weights to start from
    teacher_logits: dict[Split, dict[str, Floats]] | None = None  # of the rows to learn from, by output


class Trainer:
    """Trains one experiment on one dataset: first `fit`, then `final_model`, on every rank.

    The other methods give what `write_bundle` needs. `checkpoints` is a folder that an interrupted run resumes from.
    """

    def __init__(
        self,
        experiment: Experiment,
        dataset: Dataset,
        ancestors: WarmStartAndTeacher,
        dist_context: DistributedContext,
        checkpoints: Path,
    ) -> None:
        self._experiment = experiment
        self._dataset = dataset
        self._start = ancestors.start
        self._teacher_logits = ancestors.teacher_logits
        self._dist_context = dist_context
        self._checkpoints = checkpoints
        # For each id: whether the warm start's version knew its value.
        self._inherited = np.zeros(dataset.encoder.num_embeddings, bool)
        if self._start:
            self._earlier_ids, self._inherited = map_to_earlier_ids(dataset.encoder, self._start.encoder)
        self._train_set = self._train_set_of(("train",))
        self._hparams = Hyperparameters(
            experiment.training, self._train_set.rows_per_epoch, experiment.data.negative_rate
        )
        self._valid = self._outcomes("valid")
        self._valid_clicks = self._held_out_clicks("valid", self._train_set)
        self._pretrained: ClickModel | None = None

    def _train_set_of(self, splits: tuple[Split, ...]) -> TrainSet:
        shards = [self._dataset.shards[split] for split in splits]
        train_set = TrainSet(self._dataset.encoder, shards, self._experiment.training, self._inherited)
        if self._teacher_logits:
            parts = [self._teacher_logits[split] for split in splits]
            train_set.teacher_logits = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if self._dataset.conversion_split and "valid" not in splits:
            train_set.conversions_until = self._dataset.conversion_split.train_until
        return train_set

    def _held_out_clicks(self, split: Split, train_set: TrainSet) -> MatureClicks | None:
        if not (conversion_split := self._dataset.conversion_split):
            return None
        return MatureClicks.held_out(split, self._dataset.shards, conversion_split, train_set)

    def _outcomes(self, split: Split) -> Outcomes:
        return Outcomes.of(self._dataset.shards[split].labels, self._experiment.data.negative_rate)

    def _build_model(self, config: ModelConfig, train_set: TrainSet) -> ClickModel:
        """Returns a seeded model that starts at the mean click rate, or from warm-start or pretrained weights."""
        torch.manual_seed(self._experiment.training.seed)
        model = ClickModel(config, self._dataset.encoder, bool(self._experiment.data.conversion))
        model.intercept.data.fill_(math.log(train_set.click_odds * self._experiment.data.negative_rate))
        if model.conversion:
            rate = MatureClicks.learned(train_set).rate().mean
            model.conversion.intercept.data.fill_(math.log(rate / (1 - rate)))
        if self._start:
            copy_weights(model, self._start.model, self._earlier_ids)
        elif self._pretrained:
            config.init_from_pretrained(model.body, self._pretrained.body)
        return model.to(self._dist_context.device)

    def _fit_model(self, config: ModelConfig, checkpoint: str) -> tuple[ClickModel, History]:
        model = self._build_model(config, self._train_set)
        loop = TrainLoop(model, self._train_set, self._hparams, self._dist_context, self._checkpoints / checkpoint)
        return model, loop.run_with_early_stopping(self._validate)

    def _validate(self, model: ClickModel) -> dict[str, float | None]:
        """Returns an epoch's validation metrics."""
        metrics = self._valid.measure(predict(model, self._train_set.view_of(self._dataset.shards["valid"])))
        if (clicks := self._valid_clicks) is not None:
            accuracy = clicks.accuracy(clicks.logits(model))
            metrics |= {"conversion_log_loss": accuracy.log_loss, "conversion_auc": accuracy.auc}
        return metrics

    def fit(self) -> TrainResult:
        """Fits a model on the training rows, with early stopping, and measures it on the held-out rows."""
        train_set, shards = self._train_set, self._dataset.shards
        pretraining = self._experiment.model.pretraining_config()
        if pretraining and not self._start:
            say(f"training a {pretraining.type} first, to start from")
            self._pretrained, _ = self._fit_model(pretraining, "pretraining.pt")
        model, history = self._fit_model(self._experiment.model, "fit.pt")
        self._recalibrate(model, train_set)
        logits: dict[Split, Floats] = {
            split: predict(model, train_set.view_of(shards[split])) for split in shards if split != "train"
        }
        slices = {split: cold_start_slices(train_set.view_of(shards[split])) for split in logits}
        accuracy: dict[Split, SplitAccuracy] = {}
        conversion_logits: dict[Split, Floats] = {"valid": np.empty(0)}
        for split, split_logits in logits.items():
            outcomes = self._outcomes(split)
            by_slice = {
                name: outcomes.where(mask).measure(split_logits[mask]) for name, mask in slices[split].masks.items()
            }
            measured: dict[str, object] = {**outcomes.measure(split_logits), **by_slice}
            if (clicks := self._held_out_clicks(split, train_set)) is not None:
                conversion_logits[split] = clicks.logits(model)
                measured["conversion"] = clicks.accuracy(conversion_logits[split])
            accuracy[split] = SplitAccuracy.model_validate(measured)
        metrics = TrainingMetrics(
            valid=accuracy["valid"],
            test=accuracy.get("test"),
            click_rate=self._click_rate(),
            rows_per_second=history.rows_per_second,
            best_epoch=history.best_epoch,
            epochs=history.epochs,
            joins=self._dataset.join_stats.shares(),
            refitted="valid" in self._dataset.final_splits,
        )
        if model.conversion:
            metrics = metrics.model_copy(update={"conversion_rate": MatureClicks.learned(train_set).rate()})
        odds = train_set.click_odds * self._experiment.data.negative_rate
        return TrainResult(
            model,
            history,
            odds / (1 + odds),
            self._valid,
            logits,
            metrics,
            slices["valid"].coverage,
            self._valid_clicks,
            conversion_logits["valid"],
        )

    def final_model(self, result: TrainResult) -> ClickModel:
        """Returns the model to publish: the result's, or a refit that learns from the validation rows too.

        Validation rows from the end of the log are the freshest, so a refit starts over with them included, on the same
        schedule. Fine-tuning on them alone would let the L2 penalty erase every value that they lack.
        """
        if "valid" not in self._dataset.final_splits:
            return result.model
        say("learning again with the validation rows included")
        train_set = self._train_set_of(self._dataset.final_splits)
        model = self._build_model(self._experiment.model, train_set)
        loop = TrainLoop(model, train_set, self._hparams, self._dist_context, self._checkpoints / "refit.pt")
        loop.replay(result.history.rate_shares[: result.history.best_epoch])
        self._recalibrate(model, train_set)
        return model

    def quantization(self) -> Quantization | None:
        """Returns what quantizing to `serving.precision` needs, or None for float32."""
        precision = self._experiment.serving.precision
        if precision == "float32":
            return None
        train_set = self._train_set_of(self._dataset.final_splits)
        clicks = self._held_out_clicks("valid", train_set)
        if clicks is not None and not clicks.outcomes.weights.any():  # the graphs can be compared on any clicks
            clicks = MatureClicks.learned(train_set)
        return Quantization(precision, train_set, train_set.view_of(self._dataset.shards["valid"]), self._valid, clicks)

    def provenance(self, result: TrainResult, ancestors: Sequence[RestoredModel]) -> Provenance:
        """Returns which rows the model and its ancestors learned from, and any weights from before a refit."""

        def learned_rows_of(splits: tuple[Split, ...]) -> LearnedRows:
            inherited = [ancestor.provenance.learned_rows for ancestor in ancestors]
            schema, last = self._experiment.features, self._last_time(splits)
            until = TimeCutoff(last, schema.time, schema.time_format) if last is not None and schema.time else None
            conversions_until = None
            if self._dataset.conversion_split:
                conversions_until = int(MatureClicks.learned(self._train_set_of(splits)).labels.times.max())
            return self._dataset.row_sampler.learned_rows(until, conversions_until, "valid" in splits, inherited)

        if "valid" not in self._dataset.final_splits:
            return Provenance(learned_rows_of(("train",)))
        before = BeforeRefit(result.model.state_dict(), learned_rows_of(("train",)), self._train_set.id_map)
        return Provenance(learned_rows_of(self._dataset.final_splits), before)

    def trained_until(self) -> datetime | None:
        """Returns the time of the last row that the published model learned from, or None without `data.time`."""
        last = self._last_time(self._dataset.final_splits)
        return None if last is None else to_datetime(last)

    def _last_time(self, splits: tuple[Split, ...]) -> int | None:
        last = max(self._dataset.shards[split].totals.last_time for split in splits)
        return last if self._experiment.data.time else None

    def _recalibrate(self, model: ClickModel, train_set: TrainSet) -> None:
        """With `training.recalibrate`, moves the intercepts so that validation rows get what they were observed to.

        The conversion's is otherwise set on the training clicks. Its loss is on click x conversion, so it would make up
        for any error in the clicks, such as a teacher's.
        """
        recalibrates = self._experiment.training.recalibrate
        if recalibrates:
            logits = predict(model, train_set.view_of(self._dataset.shards["valid"]))
            model.intercept.data += self._valid.calibrating_shift(logits)
        if model.conversion:
            clicks = self._held_out_clicks("valid", train_set) if recalibrates else None
            if clicks is None or rarer_outcome_count(clicks.labels) < MIN_TO_VALIDATE:
                clicks = MatureClicks.learned(train_set).at_most(_CALIBRATION_CLICKS)
            model.conversion.intercept.data += clicks.outcomes.calibrating_shift(clicks.logits(model))

    def _click_rate(self) -> MeasuredRate:
        """Returns the training rows' click rate before non-clicks were sampled down, with its standard error."""
        totals = self._dataset.shards["train"].totals
        class_weights = np.array([1 / self._experiment.data.negative_rate, 1])  # of non-clicks, and of clicks
        weights = totals.weights * class_weights
        rate = weights[1] / weights.sum()
        variance = totals.squared_weights * class_weights**2 @ np.array([rate, 1 - rate]) ** 2
        return MeasuredRate(mean=float(rate), error=float(np.sqrt(variance) / weights.sum()))
