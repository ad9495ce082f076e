"""Train each variant with each seed, and rank them. Nothing is published."""

import math
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clickscore.bundle.metrics import ConversionAccuracy
from clickscore.errors import InputError, did_you_mean
from clickscore.progress import say
from clickscore.registry.repository import Repository
from clickscore.runtime.session import Device
from clickscore.values.hashing import Hashes, read_hashes
from clickscore.values.scalars import key_text
from clickscore.work import digest, work_root
from clickscore_training.compare.gbdt import fit_gbdt
from clickscore_training.compare.latency import slate_ms
from clickscore_training.compare.results import Comparison, SeedStats, VariantResult, paired_p_value
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset, preprocess
from clickscore_training.data.split import Split
from clickscore_training.evaluation.metrics import Floats, Outcomes, auc_error, per_user_auc
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.trainer.device import set_up_device
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.teacher import find_teacher, teacher_for_comparison, teacher_logits
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from clickscore_training.trainer.workdir import open_workdir


class ComparisonRunner:
    """Trains and measures variants. It encodes the log once for all variants that would encode it alike."""

    def __init__(
        self, folder: Path, repository: Repository, dist_context: DistributedContext, scratch: Path, user: str | None
    ) -> None:
        self._folder = folder
        self._repository = repository
        self._dist_context = dist_context
        self._scratch = scratch
        self._user = user
        self._prepared: dict[str, tuple[ClickLog, Dataset, Hashes | None]] = {}

    def prepare(self, experiment: Experiment) -> tuple[ClickLog, Dataset, Hashes | None]:
        """Returns the log, its encoded rows, and the reported split's user hashes if it has users. Cached."""
        training = experiment.training
        key = digest(
            experiment.features.model_dump(),
            experiment.entities,
            training.min_count,
            training.max_values,
            training.buckets,
        )
        if key not in self._prepared:
            log = ClickLog(experiment, self._folder, self._scratch)
            if self._user and self._user not in experiment.features.column_sides:
                known = experiment.features.column_sides
                raise InputError(f"--user: '{self._user}' is not a feature or a key{did_you_mean(self._user, known)}")
            dataset = preprocess(_with_training(experiment, refit=False), log, self._scratch / key, {})
            self._prepared[key] = log, dataset, self._read_users(experiment, log, dataset)
        return self._prepared[key]

    def _read_users(self, experiment: Experiment, log: ClickLog, dataset: Dataset) -> Hashes | None:
        """Hashes each reported row's user: `--user`, else the context's first key, else its most varied field."""
        schema = experiment.features
        keys = [name for name in schema.request_columns(["context"]) if name in schema.keys]
        user = self._user or next(iter(keys), dataset.encoder.largest_category("context"))
        if not user:
            return None
        hashes = [read_hashes(rows.chunk, user, key_text) for rows in log.read([_reported_split(dataset)])]
        return np.concatenate(hashes) if hashes else None

    def run_variant(self, name: str, experiment: Experiment, seeds: int) -> VariantResult:
        """Trains a variant once for each seed, counting up from its own. The last seed's model is timed."""
        log, dataset, users = self.prepare(experiment)
        split = _reported_split(dataset)
        outcomes = {
            held_out: Outcomes.of(dataset.shards[held_out].labels, experiment.data.negative_rate)
            for held_out in ("valid", split)
        }
        with TemporaryDirectory(dir=self._scratch) as scratch:
            teacher = teacher_for_comparison(find_teacher(experiment, self._repository, self._dist_context), log)
            ancestors = WarmStartAndTeacher(
                None, teacher_logits(teacher, dataset, log, self._folder, Path(scratch), self._dist_context)
            )
        runs = []
        for seed in range(experiment.training.seed, experiment.training.seed + seeds):
            logits, conversions, time_slate = self._train(_with_training(experiment, seed=seed), dataset, ancestors)
            valid = outcomes["valid"].measure(logits["valid"])
            user_auc = None if users is None else per_user_auc(outcomes[split], logits[split], users)
            runs.append(
                outcomes[split].measure(logits[split])
                | {"user_auc": user_auc}
                | {f"valid_{key}": value for key, value in valid.items()}
                | {f"conversion_{key}": value for key, value in conversions.model_dump().items()}
            )
            say(f"{name}, seed {seed}: validation log loss {valid['log_loss']:.5f}")

        def over_seeds(metric: str) -> SeedStats | None:
            return SeedStats.of([run.get(metric) for run in runs])

        return VariantResult(
            name=name,
            settings=experiment.model_dump(mode="json", include={"model", "training"}),
            auc=over_seeds("auc"),
            log_loss=over_seeds("log_loss"),
            user_auc=over_seeds("user_auc"),
            predicted_over_observed=over_seeds("predicted_over_observed"),
            valid_auc=over_seeds("valid_auc"),
            valid_log_loss=over_seeds("valid_log_loss"),
            latency_ms=time_slate(),
            conversion_auc=over_seeds("conversion_auc"),
            conversion_log_loss=over_seeds("conversion_log_loss"),
            conversion_predicted_over_observed=over_seeds("conversion_predicted_over_observed"),
        )

    def _train(
        self, experiment: Experiment, dataset: Dataset, ancestors: WarmStartAndTeacher
    ) -> tuple[dict[Split, Floats], ConversionAccuracy, Callable[[], float]]:
        """Trains once, silently. Returns the held-out rows' logits, any conversion metrics, and a slate's timer."""
        if isinstance(experiment.model, GBDTConfig):
            logits, time_slate = fit_gbdt(experiment, experiment.model, dataset)
            return logits, ConversionAccuracy(), time_slate
        with TemporaryDirectory(dir=self._scratch) as checkpoints, redirect_stderr(StringIO()):
            result = Trainer(experiment, dataset, ancestors, self._dist_context, Path(checkpoints)).fit()
        measured = [split.conversion for split in (result.metrics.test, result.metrics.valid) if split]
        conversions = next((accuracy for accuracy in measured if accuracy and accuracy.clicks), ConversionAccuracy())
        return result.logits, conversions, partial(slate_ms, result.model, dataset)


def _with_training(experiment: Experiment, **training: object) -> Experiment:
    """Returns a copy of the experiment with some `training` settings replaced."""
    return experiment.model_copy(update={"training": experiment.training.model_copy(update=training)})


def _reported_split(dataset: Dataset) -> Split:
    return "test" if "test" in dataset.shards else "valid"


def compare(
    variants: Mapping[str, Experiment],
    folder: Path,
    repository: Repository,
    seeds: int,
    user: str | None = None,
    device: Device = "auto",
    work: Path | None = None,
) -> Comparison:
    """Trains, measures and ranks the variants. `folder` is the experiment file's, and `user` is `--user`.

    The best is chosen on the validation rows, so that the test rows are a fair test of that choice too.
    """
    first = next(iter(variants.values()))
    for experiment in variants.values():
        experiment.check_size()
    with open_workdir(work_root(work), f"compare-{first.name}") as workdir:
        runner = ComparisonRunner(folder, repository, DistributedContext(set_up_device(device)), workdir.scratch, user)
        dataset = runner.prepare(first)[1]
        results = [runner.run_variant(name, experiment, seeds) for name, experiment in variants.items()]
        labels = dataset.shards[_reported_split(dataset)].labels
        num_rows, num_clicks = len(labels.clicks), int(labels.clicks.sum())
    results.sort(key=lambda result: result.valid_log_loss.mean if result.valid_log_loss else math.inf)
    best = results[0]
    error = auc_error(best.auc.mean, num_clicks, num_rows - num_clicks) if best.auc else None
    tested = [replace(result, p_value=paired_p_value(result.auc, best.auc)) for result in results]
    return Comparison(first.name, _reported_split(dataset), num_rows, seeds, error, best.name, tested)
