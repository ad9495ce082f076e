"""What a comparison found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.stats import ttest_rel

from clickscore.values.hashing import NO_HASH, Hashes
from clickscore_training.evaluation.metrics import Floats, Outcomes

SLATE = 100  # candidates in the timed request


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float | None
    by_seed: list[float]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return None
        return cls(float(np.mean(known)), float(np.std(known, ddof=1)) if known[1:] else None, known)


@dataclass(frozen=True)
class Result:
    name: str
    settings: dict[str, Any]
    auc: Spread | None
    log_loss: Spread | None
    user_auc: Spread | None
    predicted_over_observed: Spread | None
    valid_auc: Spread | None
    valid_log_loss: Spread | None
    latency_ms: float
    p_value: float | None = None


@dataclass(frozen=True)
class Comparison:
    name: str
    split: str
    rows: int
    seeds: int
    auc_error: float | None
    best: str
    models: list[Result]


def paired_p_value(one: Spread | None, other: Spread | None) -> float | None:
    """None where the seeds show no spread to test against."""
    if not one or not other or not np.ptp(np.subtract(one.by_seed, other.by_seed)):
        return None
    return float(ttest_rel(one.by_seed, other.by_seed).pvalue)


def auc_error(auc: float, clicks: int, others: int) -> float:
    """The standard error over samples of rows (Hanley and McNeil, Radiology 1982)."""
    excess = (clicks - 1) * (auc / (2 - auc) - auc**2) + (others - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    return float(np.sqrt((auc * (1 - auc) + excess) / (clicks * others)))


def per_user_auc(outcomes: Outcomes, logits: Floats, users: Hashes) -> float | None:
    """The mean of each user's own AUC, weighted by impressions, over users with both outcomes."""
    rows = pl.DataFrame(
        {
            "user": users,
            "logit": logits,
            "on": outcomes.weights * outcomes.clicks,
            "off": outcomes.weights * ~outcomes.clicks,
        }
    )
    on, off = pl.col("on"), pl.col("off")
    ties = rows.filter(pl.col("user") != NO_HASH).group_by("user", "logit").sum().sort("user", "logit")
    each = (
        ties.group_by("user").agg(on.sum(), off.sum(), won=(on * (off.cum_sum() - off / 2)).sum()).filter(on * off > 0)
    )
    mean: float | None = (
        each.select((pl.col("won") / (on * off)).dot(on + off) / (on + off).sum()).item() if len(each) else None
    )
    return mean
