"""Run every gate on a trained model."""

from pathlib import Path

import numpy as np

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import Dataset
from clickscore_training.evaluation.metrics import Estimate
from clickscore_training.evaluation.predict import predict
from clickscore_training.export.restore import RestoredModel
from clickscore_training.gates import checks
from clickscore_training.gates.leakage import leaked_columns
from clickscore_training.trainer.held_out import unlearned_rows
from clickscore_training.trainer.trainer import TrainResult


def hold_reasons(
    learned: TrainResult, dataset: Dataset, log: ClickLog, served: RestoredModel | None, folder: Path, scratch: Path
) -> list[str]:
    schema, valid, logits = dataset.encoder.schema, learned.valid, learned.logits["valid"]
    dataset.clicks_by_key.by_key.add_unused(log)
    reasons = [
        f"'{column}' was computed from this log's clicks, so it gives away the label; "
        "drop it, or give its entity a 'time' and a row for each past value"
        for column in leaked_columns(schema, dataset.clicks_by_key)
    ]
    if log.data.valid and (share := dataset.row_sampler.overlap()):
        reasons.append(f"about {share:.0%} of the rows of data.valid are in data.train too, so its figures mean little")
    reasons += checks.worse_than_constant(valid, logits, learned.training_rate)
    reasons += checks.miscalibrated(valid, logits)
    if served:
        rates = served.manifest.metrics.click_rate, learned.metrics.click_rate
        before, now = (Estimate(rate.mean, rate.error) for rate in rates)
        jumps = [
            reason
            for rate in (
                now,
                valid.estimate(valid.clicks),
            )  # a break in the latest rows hardly moves a long log
            for reason in checks.click_rate_jumped(rate, before, served.version)
        ]
        reasons += jumps[:1]
        reasons += _worse_than_served(served, learned, log, folder, scratch)
        reasons += checks.new_needs(schema, served.encoder.schema, served.version)
    return reasons


def _worse_than_served(
    served: RestoredModel, learned: TrainResult, log: ClickLog, folder: Path, scratch: Path
) -> list[str]:
    """A version that was refitted on today's validation rows is measured by its weights from before that."""
    baseline, unlearned = served, unlearned_rows(log, served, "valid")
    if unlearned and (earlier := served.before_refit()):
        baseline, unlearned = earlier, unlearned_rows(log, earlier, "valid")
    rows = np.flatnonzero(unlearned.rows) if unlearned else np.arange(len(learned.valid.clicks))
    if not len(rows):
        say(f"not compared with the served version {served.version}, which may have learned from all validation rows")
        return []
    try:
        shard = baseline.encode(log, ["valid"], folder, scratch / "baseline")["valid"]
    except InputError as error:
        say(f"not compared with the served version {served.version}, whose features cannot be read: {error}")
        return []
    outcomes = learned.valid.where(unlearned.rows) if unlearned else learned.valid
    served_logits = predict(baseline.model, shard, rows)
    return list(checks.worse_than_served(outcomes, learned.logits["valid"][rows], served_logits, served.version))
