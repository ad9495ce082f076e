"""The gates on a model's predictions, its log's rates and its schema.

Each yields its reason to hold the version, or nothing. A measured difference must be both large enough to matter and
too large to be sampling noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from clickscore.bundle.metrics import MeasuredRate
from clickscore.runtime.session import probabilities
from clickscore.schema import Schema
from clickscore.sources import FromRecord
from clickscore_training.evaluation.metrics import Estimate, Floats, Outcomes

# Raising any of these lets worse versions go live. Lowering it holds more good ones, and leaves a stale one serving.
_STANDARD_ERRORS = 3  # by which a difference must exceed noise
_STANDARD_ERRORS_FROM_CONSTANT = 2  # the same against a constant prediction, which any useful model beats
_MAX_MISCALIBRATION = 0.10  # the error in predicted clicks or conversions, as a share of the observed ones
_MAX_LOSS_INCREASE = 0.005  # as a share of the served version's log loss
_MAX_RATE_RATIO = 1.25  # between this log and the served version's, either way


@dataclass(frozen=True)
class Wording:
    """How the gates' reasons speak of one output."""

    subject: str
    event: str
    rows: str  # what it is measured on
    setting: str  # that moves its log's rate if it is wrong


CLICKS = Wording("it", "click", "validation rows", "data.negative_rate")
CONVERSIONS = Wording("its conversion output", "conversion", "held-out clicks", "data.conversion_delay")


def worse_than_constant(
    valid: Outcomes, logits: Floats, training_rate: float, words: Wording = CLICKS
) -> Iterator[str]:
    """Hold a model whose log loss is worse than that of always predicting the training rows' rate."""
    constant = valid.losses(math.log(training_rate / (1 - training_rate)))
    excess = valid.estimate(valid.losses(logits) - constant)
    if excess.mean > _STANDARD_ERRORS_FROM_CONSTANT * excess.error:
        loss = valid.estimate(constant).mean
        yield (
            f"{words.subject} is worse than a constant: validation log loss {loss + excess.mean:.5f} against {loss:.5f}"
        )


def miscalibrated(valid: Outcomes, logits: Floats, words: Wording = CLICKS) -> Iterator[str]:
    """Hold a model whose mean prediction is far from the validation rows' rate."""
    scores = probabilities(logits)
    predicted, observed = valid.estimate(scores).mean, valid.estimate(valid.clicks).mean
    # Few observed clicks understate the noise, so scale it to the clicks that the model expects.
    one_click = float(valid.weights[valid.clicks].mean() if observed else valid.weights.min()) / valid.weights.sum()
    noise = max(valid.estimate(scores - valid.clicks).error, math.sqrt(one_click * predicted * (1 - predicted)))
    if abs(predicted - observed) > max(_MAX_MISCALIBRATION * observed, _STANDARD_ERRORS * noise):
        yield (
            f"{words.subject} is miscalibrated: "
            f"it predicts {predicted:.3%} {words.event}s on {words.rows} that have {observed:.3%}"
        )


def worse_than_served(
    outcomes: Outcomes, logits: Floats, served_logits: Floats, version: int, words: Wording = CLICKS
) -> Iterator[str]:
    """Hold a model whose log loss is worse than the served `version`'s. Neither may have learned from these rows."""
    if not outcomes.weights.any():
        return
    new_losses, served_losses = outcomes.losses(logits), outcomes.losses(served_logits)
    new_loss, served_loss = outcomes.estimate(new_losses).mean, outcomes.estimate(served_losses).mean
    noise = outcomes.estimate(new_losses - served_losses).error  # paired by row, which cancels the rows' own luck
    if new_loss - served_loss > max(_MAX_LOSS_INCREASE * served_loss, _STANDARD_ERRORS * noise):
        yield (
            f"{words.subject} is worse than the served version {version}: "
            f"log loss {new_loss:.5f} against {served_loss:.5f} on {len(new_losses):,} {words.rows}"
        )


def rate_jumped(
    training: MeasuredRate, valid: Outcomes, served: MeasuredRate, version: int, words: Wording = CLICKS
) -> Iterator[str]:
    """Hold a model whose log's rate is far from that of the served `version`'s log, as a broken feed makes it.

    The validation rows are tested too, since a break in the latest rows hardly moves a long log's rate.
    """
    for now in (Estimate(training.mean, training.error), valid.estimate(valid.clicks)):
        low, high = sorted([now.mean, served.mean])
        if high > _MAX_RATE_RATIO * low and high - low > _STANDARD_ERRORS * math.hypot(now.error, served.error):
            yield (
                f"the log's {words.event} rate jumped from {served.mean:.3%} for the served version {version} "
                f"to {now.mean:.3%}; check the {words.event} feed and {words.setting}"
            )
            return


def new_requirements(schema: Schema, served: Schema, version: int) -> Iterator[str]:
    """Hold a model that needs an entity or a column that the served `version` does not.

    Callers and the feature store supply what the served version needs, and perhaps no more.
    """
    met = _requirements(served)
    if added := [need for need in _requirements(schema) if need not in met]:
        yield f"it needs what the served version {version} does not: {', '.join(added)}"


def _requirements(schema: Schema) -> list[str]:
    """What a schema needs from requests and from the store, as phrases that can be compared and shown."""
    needs = [f"entity '{name}' keyed by {entity.key}" for name, entity in schema.entities.items()]
    supplied = schema.request_columns()
    for column, side in schema.column_sides.items():
        is_stored = isinstance(schema.sources[column], FromRecord)
        if is_stored or (column in supplied and not schema.is_optional(column)):
            kind: str = schema.features[column].type if column in schema.features else "category"
            kind += f" of {schema.vectors[column].size}" if column in schema.vectors else ""
            place = "stored" if is_stored else side
            needs.append(f"{place} '{column}'" + ("" if kind == "category" else f" as a {kind}"))
    return needs
