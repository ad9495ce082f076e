"""Train each contestant with each seed. Nothing is published."""

import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clickscore.errors import InputError, did_you_mean
from clickscore.progress import say
from clickscore.registry.repository import Repository
from clickscore.runtime.session import Device
from clickscore.values.hashing import Hashes, read_hashes
from clickscore.values.scalars import key_text
from clickscore_training.compare.gbdt import fit_trees
from clickscore_training.compare.latency import slate_ms
from clickscore_training.compare.results import Comparison, Result, Spread, auc_error, paired_p_value, per_user_auc
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset, preprocess
from clickscore_training.data.split import Split
from clickscore_training.evaluation.metrics import Floats, Outcomes
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.trainer.ancestors import fair_teacher, find_teacher, teacher_logits
from clickscore_training.trainer.device import set_up
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from clickscore_training.trainer.workdir import default_work_root, digest, open_workdir


class ComparisonRunner:
    """Encodes the log once for all contestants that would encode it alike."""

    def __init__(
        self, folder: Path, repository: Repository, team: DistributedContext, scratch: Path, user: str | None
    ) -> None:
        self._folder, self._repository, self._team, self._scratch, self._user = folder, repository, team, scratch, user
        self._prepared: dict[str, tuple[ClickLog, Dataset, Hashes | None]] = {}

    def prepared(self, experiment: Experiment) -> tuple[ClickLog, Dataset, Hashes | None]:
        training = experiment.training
        key = digest(
            experiment.features.model_dump(),
            experiment.entities,
            training.min_count,
            training.max_values,
            training.buckets,
        )
        if key not in self._prepared:
            log = ClickLog(experiment, self._folder)
            if self._user and self._user not in experiment.features.column_sides:
                known = experiment.features.column_sides
                raise InputError(f"--user: '{self._user}' is not a feature or a key{did_you_mean(self._user, known)}")
            dataset = preprocess(_changed(experiment, refit=False), log, self._scratch / key, {})
            keys = [
                name for name in experiment.features.request_columns(["context"]) if name in experiment.features.keys
            ]
            user = self._user or next(iter(keys), dataset.encoder.most_varied("context"))
            users = [read_hashes(rows.chunk, user, key_text) for rows in log.read([_reported(dataset)])] if user else []
            self._prepared[key] = log, dataset, np.concatenate(users) if users else None
        return self._prepared[key]

    def result(self, name: str, experiment: Experiment, seeds: int) -> Result:
        log, dataset, users = self.prepared(experiment)
        split = _reported(dataset)
        outcomes = {
            own: Outcomes.of(dataset.shards[own].labels, experiment.data.negative_rate) for own in ("valid", split)
        }
        with TemporaryDirectory(dir=self._scratch) as scratch:
            teacher = fair_teacher(find_teacher(experiment, self._repository, self._team), log)
            guidance = WarmStartAndTeacher(
                None, teacher_logits(teacher, dataset, log, self._folder, Path(scratch), self._team)
            )
        runs = []
        for seed in range(experiment.training.seed, experiment.training.seed + seeds):
            logits, time_slate = self._train(_changed(experiment, seed=seed), dataset, guidance)
            valid = outcomes["valid"].measure(logits["valid"])
            user_auc = None if users is None else per_user_auc(outcomes[split], logits[split], users)
            runs.append(
                outcomes[split].measure(logits[split])
                | {"user_auc": user_auc}
                | {f"valid_{key}": value for key, value in valid.items()}
            )
            say(f"{name}, seed {seed}: validation log loss {valid['log_loss']:.5f}")
        measures = ("auc", "log_loss", "user_auc", "predicted_over_observed", "valid_auc", "valid_log_loss")
        auc, loss, of_users, ratio, valid_auc, valid_loss = (
            Spread.of([run[each] for run in runs]) for each in measures
        )
        settings = experiment.model_dump(mode="json", include={"model", "training"})
        return Result(name, settings, auc, loss, of_users, ratio, valid_auc, valid_loss, time_slate())

    def _train(
        self, experiment: Experiment, dataset: Dataset, guidance: WarmStartAndTeacher
    ) -> tuple[dict[Split, Floats], Callable[[], float]]:
        if isinstance(experiment.model, GBDTConfig):
            return fit_trees(experiment, experiment.model, dataset)
        with TemporaryDirectory(dir=self._scratch) as checkpoints, redirect_stderr(StringIO()):
            learned = Trainer(experiment, dataset, guidance, self._team, Path(checkpoints)).learn()
        return learned.logits, partial(slate_ms, learned.model, dataset)


def _changed(experiment: Experiment, **training: object) -> Experiment:
    return experiment.model_copy(update={"training": experiment.training.model_copy(update=training)})


def _reported(dataset: Dataset) -> Split:
    return "test" if "test" in dataset.shards else "valid"


def compare(
    contestants: Mapping[str, Experiment],
    folder: Path,
    repository: Repository,
    seeds: int,
    user: str | None = None,
    device: Device = "auto",
    work: Path | None = None,
) -> Comparison:
    """The best is chosen on the validation rows, so that the test rows judge that choice too."""
    first = next(iter(contestants.values()))
    for experiment in contestants.values():
        experiment.check_size()
    with open_workdir(work or default_work_root(), f"compare-{first.name}") as space:
        arena = ComparisonRunner(folder, repository, DistributedContext(set_up(device)), space.scratch, user)
        dataset = arena.prepared(first)[1]
        results = [arena.result(name, experiment, seeds) for name, experiment in contestants.items()]
        labels = dataset.shards[_reported(dataset)].labels
        rows, clicks = len(labels.clicks), int(labels.clicks.sum())
    results.sort(key=lambda each: each.valid_log_loss.mean if each.valid_log_loss else math.inf)
    best = results[0]
    error = auc_error(best.auc.mean, clicks, rows - clicks) if best.auc else None
    tested = [replace(each, p_value=paired_p_value(each.auc, best.auc)) for each in results]
    return Comparison(first.name, _reported(dataset), rows, seeds, error, best.name, tested)
