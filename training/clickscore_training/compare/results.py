"""The results of a comparison. These classes' field names are the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import ttest_rel

SLATE_SIZE = 100  # candidates in the timed request; more weigh a candidate's cost above the request's fixed cost


@dataclass(frozen=True)
class SeedStats:
    """One metric of one variant, over the seeds."""

    mean: float
    sd: float | None  # the sample standard deviation; None with one seed
    by_seed: list[float]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "SeedStats | None":
        """Summarises a value for each seed. Returns None if any seed has none."""
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            return None
        return cls(float(np.mean(known)), float(np.std(known, ddof=1)) if known[1:] else None, known)


@dataclass(frozen=True)
class VariantResult:
    """One variant's settings, metrics and latency. Metrics without `valid_` are on the reported split."""

    name: str
    settings: dict[str, Any]
    auc: SeedStats | None
    log_loss: SeedStats | None
    user_auc: SeedStats | None
    predicted_over_observed: SeedStats | None
    valid_auc: SeedStats | None
    valid_log_loss: SeedStats | None
    latency_ms: float
    p_value: float | None = None  # of its AUC against the best variant's
    # With `data.conversion`, on the reported split's mature clicks, or on the validation clicks if it has none.
    conversion_auc: SeedStats | None = None
    conversion_log_loss: SeedStats | None = None
    conversion_predicted_over_observed: SeedStats | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `clickscore compare`."""

    name: str
    split: str  # the reported split: test if there is one, or else valid
    rows: int  # in that split
    seeds: int
    auc_error: float | None  # the best AUC's standard error over samples of rows
    best: str
    models: list[VariantResult]  # by rising validation log loss


def paired_p_value(one: SeedStats | None, other: SeedStats | None) -> float | None:
    """Returns the p-value of a two-tailed t-test, paired by seed, or None if the differences do not vary."""
    if not one or not other or not np.ptp(np.subtract(one.by_seed, other.by_seed)):
        return None
    return float(ttest_rel(one.by_seed, other.by_seed).pvalue)
