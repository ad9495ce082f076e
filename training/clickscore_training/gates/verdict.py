"""Runs every gate on a trained model."""

from pathlib import Path

import numpy as np

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset
from clickscore_training.evaluation.predict import predict
from clickscore_training.export.restore import RestoredModel
from clickscore_training.gates import checks
from clickscore_training.gates.conversions import conversion_reasons
from clickscore_training.gates.leakage import leaked_columns
from clickscore_training.trainer.held_out import unlearned_rows
from clickscore_training.trainer.trainer import TrainResult


def hold_reasons(
    result: TrainResult, dataset: Dataset, log: ClickLog, served: RestoredModel | None, folder: Path, scratch: Path
) -> list[str]:
    """The reasons why a new version should not take traffic; empty if it passes every gate.

    `served` is the version that it would replace, if any. `folder` is the experiment file's, and `scratch` takes
    temporary files. This may read the log again, and it adds to the dataset's click counts, so call it once.
    """
    schema, valid, logits = dataset.encoder.schema, result.valid, result.logits["valid"]
    dataset.click_stats.by_key.add_unused(log)
    leaked = leaked_columns(schema, dataset.click_stats)
    reasons = [
        f"'{column}' was computed from this log's clicks, so it gives away the label; "
        "drop it, or give its entity a 'time' and a row for each past value"
        for column in leaked
    ]
    if log.data.valid and (share := dataset.row_sampler.overlap()):
        reasons.append(f"about {share:.0%} of the rows of data.valid are in data.train too, so its figures mean little")
    reasons += checks.worse_than_constant(valid, logits, result.training_click_rate)
    reasons += checks.miscalibrated(valid, logits)
    if served:
        before = served.manifest.metrics.click_rate
        reasons += checks.rate_jumped(result.metrics.click_rate, valid, before, served.version)
        reasons += _worse_than_served(served, result, log, folder, scratch)
        reasons += checks.new_requirements(schema, served.encoder.schema, served.version)
    return [*reasons, *conversion_reasons(result, dataset, log, served, leaked, folder, scratch)]


def _worse_than_served(
    served: RestoredModel, result: TrainResult, log: ClickLog, folder: Path, scratch: Path
) -> list[str]:
    """Score the served version on the validation rows that it did not learn from, and compare the two there.

    A version that was refitted on today's validation rows is measured by its weights from before that. If no fair
    comparison is possible, the gate says so and passes.
    """
    baseline = served
    unlearned = unlearned_rows(log, served, "valid")  # None if all the rows are new to it
    if unlearned and (earlier := served.before_refit()):
        baseline = earlier
        unlearned = unlearned_rows(log, earlier, "valid")
    indices = np.flatnonzero(unlearned.rows) if unlearned else np.arange(len(result.valid.clicks))
    if not len(indices):
        say(f"not compared with the served version {served.version}, which may have learned from all validation rows")
        return []
    try:
        shard = baseline.encode(log, ["valid"], folder, scratch / "baseline")["valid"]
    except InputError as error:
        say(f"not compared with the served version {served.version}, whose features cannot be read: {error}")
        return []
    outcomes = result.valid.where(unlearned.rows) if unlearned else result.valid
    served_logits = predict(baseline.model, shard, indices)
    return list(checks.worse_than_served(outcomes, result.logits["valid"][indices], served_logits, served.version))
