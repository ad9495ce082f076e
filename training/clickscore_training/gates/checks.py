"""Reasons to hold a version. Each must be both large enough to matter and too large to be sampling noise."""

import math
from collections.abc import Iterator

from clickscore.runtime.session import probabilities
from clickscore.schema import Schema
from clickscore.sources import FromRecord
from clickscore_training.evaluation.metrics import Estimate, Floats, Outcomes

_STANDARD_ERRORS = 3
_MISCALIBRATION = 0.10
_WORSE_LOSS = 0.005  # of the served version's
_RATE_JUMP = 1.25


def worse_than_constant(valid: Outcomes, logits: Floats, training_rate: float) -> Iterator[str]:
    constant = valid.losses(math.log(training_rate / (1 - training_rate)))
    excess = valid.estimate(valid.losses(logits) - constant)
    if excess.mean > 2 * excess.error:
        loss = valid.estimate(constant).mean
        yield f"it is worse than a constant: validation log loss {loss + excess.mean:.5f} against {loss:.5f}"


def miscalibrated(valid: Outcomes, logits: Floats) -> Iterator[str]:
    scores = probabilities(logits)
    predicted, observed = valid.estimate(scores).mean, valid.estimate(valid.clicks).mean
    # Few observed clicks understate the noise, so scale it to the clicks that the model expects.
    one_click = float(valid.weights[valid.clicks].mean() if observed else valid.weights.min()) / valid.weights.sum()
    noise = max(valid.estimate(scores - valid.clicks).error, math.sqrt(one_click * predicted * (1 - predicted)))
    if abs(predicted - observed) > max(_MISCALIBRATION * observed, _STANDARD_ERRORS * noise):
        yield f"it is miscalibrated: it predicts {predicted:.3%} clicks on validation rows that have {observed:.3%}"


def worse_than_served(outcomes: Outcomes, logits: Floats, served_logits: Floats, version: int) -> Iterator[str]:
    """On rows that neither learned from."""
    if not outcomes.weights.any():
        return
    own, served = outcomes.losses(logits), outcomes.losses(served_logits)
    own_loss, served_loss = outcomes.estimate(own).mean, outcomes.estimate(served).mean
    if own_loss - served_loss > max(
        _WORSE_LOSS * served_loss, _STANDARD_ERRORS * outcomes.estimate(own - served).error
    ):
        yield (
            f"it is worse than the served version {version}: log loss {own_loss:.5f} against {served_loss:.5f} "
            f"on {len(own):,} validation rows"
        )


def click_rate_jumped(now: Estimate, before: Estimate, version: int) -> Iterator[str]:
    low, high = sorted([now.mean, before.mean])
    if high > _RATE_JUMP * low and high - low > _STANDARD_ERRORS * math.hypot(now.error, before.error):
        yield (
            f"the log's click rate jumped from {before.mean:.3%} for the served version {version} to {now.mean:.3%}; "
            "check the click feed and data.negative_rate"
        )


def new_needs(schema: Schema, served: Schema, version: int) -> Iterator[str]:
    """Callers and the store supply what the served version needs, and perhaps no more."""
    had = _needs(served)
    if added := [need for need in _needs(schema) if need not in had]:
        yield f"it needs what the served version {version} does not: {', '.join(added)}"


def _needs(schema: Schema) -> list[str]:
    needs = [f"entity '{name}' keyed by {entity.key}" for name, entity in schema.entities.items()]
    supplied = schema.request_columns()
    for column, side in schema.column_sides.items():
        is_stored = isinstance(schema.sources[column], FromRecord)
        if is_stored or (column in supplied and not schema.is_optional(column)):
            kind = schema.features[column].type if column in schema.features else "category"
            place = "stored" if is_stored else side
            needs.append(f"{place} '{column}'" + ("" if kind == "category" else f" as a {kind}"))
    return needs
