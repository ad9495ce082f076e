"""Runs the gates on a model's conversion output."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.runtime.outputs import CONVERSION_LOGIT
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.conversion_split import MIN_TO_VALIDATE, rarer_outcome_count
from clickscore_training.data.preprocess import Dataset
from clickscore_training.evaluation.predict import predict_outputs
from clickscore_training.export.restore import RestoredModel
from clickscore_training.gates import checks
from clickscore_training.gates.checks import CONVERSIONS
from clickscore_training.gates.leakage import leaked_columns
from clickscore_training.trainer.held_out import Mask, conversions_learned_until, unlearned_rows
from clickscore_training.trainer.trainer import TrainResult


def conversion_reasons(
    result: TrainResult,
    dataset: Dataset,
    log: ClickLog,
    served: RestoredModel | None,
    leak_clicks: Collection[str],
    folder: Path,
    scratch: Path,
) -> Iterator[str]:
    """Yield the reasons to hold a version for its conversions, or for lacking them. Arguments are `hold_reasons`'.

    `leak_clicks` are the features that it is held for already.
    """
    clicks, logits, rate = result.valid_clicks, result.conversion_logits, result.metrics.conversion_rate
    served_rate = served.manifest.metrics.conversion_rate if served else None
    if clicks is None or rate is None or dataset.conversion_stats is None:
        if served and served_rate:
            yield f"it has no conversions, which the served version {served.version} returns; set data.conversion"
        return
    for column in leaked_columns(dataset.encoder.schema, dataset.conversion_stats):
        if column not in leak_clicks:
            yield (
                f"'{column}' was computed from this log's conversions, so it gives them away; "
                "drop it, or give its entity a 'time' and a row for each past value"
            )
    if rarer_outcome_count(clicks.labels) < MIN_TO_VALIDATE:
        yield (
            f"its conversion output cannot be checked: {clicks.outcomes.clicks.sum():,} of the {len(clicks):,} "
            f"held-out clicks converted, and it takes {MIN_TO_VALIDATE} that did and {MIN_TO_VALIDATE} that did not; "
            "check the conversion feed and data.conversion_delay, or use a longer log"
        )
        return
    yield from checks.worse_than_constant(clicks.outcomes, logits, rate.mean, CONVERSIONS)
    yield from checks.miscalibrated(clicks.outcomes, logits, CONVERSIONS)
    if served and served_rate:
        yield from checks.rate_jumped(rate, clicks.outcomes, served_rate, served.version, CONVERSIONS)
        yield from _worse_than_served(served, result, dataset, log, folder, scratch)


def _worse_than_served(
    served: RestoredModel, result: TrainResult, dataset: Dataset, log: ClickLog, folder: Path, scratch: Path
) -> Iterator[str]:
    """Compare the two on the held-out clicks whose conversions the served version did not learn, as for clicks."""
    assert result.valid_clicks is not None and dataset.conversion_split
    clicks = result.valid_clicks

    def unlearned_by(version: RestoredModel) -> Mask:
        is_new = clicks.labels.times > conversions_learned_until(log, version)
        is_mature = dataset.shards["valid"].labels.is_mature_click
        if is_mature.any() and not is_new.all():  # the validation rows' clicks come last, and may be new without times
            rows = unlearned_rows(log, version, "valid")
            is_new[-is_mature.sum() :] |= rows.rows[is_mature] if rows else True
        return is_new

    baseline, is_new = served, unlearned_by(served)
    if not is_new.all() and (earlier := served.before_refit()):
        baseline, is_new = earlier, unlearned_by(earlier)
    not_compared = f"conversions were not compared with the served version {served.version}"
    if not is_new.any():
        say(f"{not_compared}, which may have learned from all held-out clicks")
        return
    try:
        shards = baseline.encode(
            log, ["train", "valid"], folder, scratch / "conversion baseline", dataset.conversion_split.is_held_out
        )
    except InputError as error:
        say(f"{not_compared}, whose features cannot be read: {error}")
        return
    parts = [predict_outputs(baseline.model, shard, [CONVERSION_LOGIT])[CONVERSION_LOGIT] for shard in shards.values()]
    yield from checks.worse_than_served(
        clicks.outcomes.where(is_new),
        result.conversion_logits[is_new],
        np.concatenate(parts)[is_new],
        served.version,
        CONVERSIONS,
    )
