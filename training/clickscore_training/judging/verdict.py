"""Run every gate on a trained model."""

from pathlib import Path

import numpy as np

from clickscore.data.times import from_datetime
from clickscore.errors import InputError
from clickscore.progress import say
from clickscore_training.dataset.log import Log
from clickscore_training.dataset.prepare import Dataset
from clickscore_training.fitting.inference import predict
from clickscore_training.judging import gates
from clickscore_training.judging.leaks import leaked_columns
from clickscore_training.judging.metrics import Estimate
from clickscore_training.learning import Learned
from clickscore_training.packing.restore import Restored


def hold_reasons(
    learned: Learned, dataset: Dataset, log: Log, served: Restored | None, folder: Path, scratch: Path
) -> list[str]:
    schema, valid, logits = dataset.encoder.schema, learned.valid, learned.logits["valid"]
    reasons = [
        f"'{column}' was computed from this log's clicks, so it gives away the label; "
        "drop it, or give its entity a 'time' and a row for each past value"
        for column in leaked_columns(schema, dataset.clicks_by_key)
    ]
    reasons += gates.worse_than_constant(valid, logits, learned.training_rate)
    reasons += gates.miscalibrated(valid, logits)
    if served:
        before, now = (Estimate(**metrics["click_rate"]) for metrics in (served.manifest.metrics, learned.metrics))
        jumps = [
            reason
            for rate in (
                now,
                valid.estimate(valid.clicks),
            )  # a break in the latest rows hardly moves a long log
            for reason in gates.click_rate_jumped(rate, before, served.version)
        ]
        reasons += jumps[:1]
        if rival := _rival(served, learned, log, folder, scratch):
            reasons += gates.worse_than_served(valid, logits, rival, served.version)
        reasons += gates.new_needs(schema, served.encoder.schema, served.version)
    return reasons


def _rival(served: Restored, learned: Learned, log: Log, folder: Path, scratch: Path) -> gates.Rival | None:
    try:
        shard = served.encode(log, ["valid"], folder, scratch / "rival")["valid"]
    except InputError as error:
        say(f"not compared with the served version {served.version}, whose features cannot be read: {error}")
        return None
    recorded, until = served.manifest.metrics, served.manifest.trained_until
    same_rows = recorded["valid_rows_digest"] == learned.metrics["valid_rows_digest"]
    fair = np.ones(len(shard), bool)
    if until and log.data.time and not (same_rows and not recorded["refitted"]):
        fair = shard.labels.times > from_datetime(until)
    recorded_loss = recorded["valid"]["log_loss"] if same_rows and recorded["refitted"] else None
    if not fair.any() and recorded_loss is None:
        say(f"not compared with the served version {served.version}, which was trained past all validation rows")
        return None
    return gates.Rival(predict(served.model, shard), fair, recorded_loss)
