"""A model's metrics on held-out rows, for the population before non-clicks were sampled down."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore.runtime.session import probabilities
from clickscore.values.hashing import NO_HASH, Hashes
from clickscore_training.data.shards import Labels

Floats = NDArray[np.float64]

_MAX_SHIFT = 20.0  # in logits, far beyond any real miscalibration; each doubling costs one bisection
_BISECTIONS = 40  # each halves a calibrating shift's error, and takes a pass over the rows


@dataclass(frozen=True)
class Estimate:
    """A mean and its standard error."""

    mean: float
    error: float


@dataclass(frozen=True)
class Outcomes:
    """Some rows' labels and weights, to measure logits against. A weight is how many impressions a row stands for.

    To measure conversions, the rows are clicks, and `clicks` says which of them converted.
    """

    clicks: NDArray[np.bool_]
    weights: Floats

    @classmethod
    def of(cls, labels: Labels, negative_rate: float) -> "Outcomes":
        """Builds outcomes from a shard's labels, weighting up the non-clicks that were kept at `negative_rate`."""
        weights = np.array(labels.weights * np.where(labels.clicks, 1, 1 / negative_rate), np.float64)
        return cls(np.array(labels.clicks), weights)

    def where(self, mask: NDArray[np.bool_]) -> "Outcomes":
        """Returns the outcomes of the rows that the mask selects."""
        return replace(self, clicks=self.clicks[mask], weights=self.weights[mask])

    def estimate(self, values: NDArray[Any]) -> Estimate:
        """Returns the weighted mean of one value for each row, with its standard error."""
        shares = self.weights / self.weights.sum()
        mean = float(shares @ values)
        return Estimate(mean, float(np.linalg.norm(shares * (values - mean))))

    def losses(self, logits: Floats | float) -> Floats:
        """Returns each row's log loss, unweighted."""
        losses: Floats = np.logaddexp(0, np.where(self.clicks, -logits, logits))
        return losses

    def measure(self, logits: Floats) -> dict[str, float | None]:
        """Returns the fields of an `Accuracy`, or only the counts if no row has a weight.

        None stands for a metric that these rows cannot give, such as the AUC of one class.
        """
        counts: dict[str, float | None] = {"rows": len(logits), "clicks": int(self.clicks.sum())}
        if not self.weights.any():
            return counts
        click_rate = self.estimate(self.clicks).mean
        both_classes = self.weights[self.clicks].any() and self.weights[~self.clicks].any()
        return {
            "auc": float(roc_auc_score(self.clicks, logits, sample_weight=self.weights)) if both_classes else None,
            "log_loss": self.estimate(self.losses(logits)).mean,
            "predicted_over_observed": self.estimate(probabilities(logits)).mean / click_rate if click_rate else None,
            "click_rate": click_rate,
        } | counts

    def calibrating_shift(self, logits: Floats) -> float:
        """Returns what to add to every logit so that predicted clicks equal observed ones, by bisection."""
        observed = self.estimate(self.clicks).mean
        if not 0 < observed < 1:
            return 0.0
        low, high = -_MAX_SHIFT, _MAX_SHIFT
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if self.estimate(probabilities(logits + middle)).mean < observed:
                low = middle
            else:
                high = middle
        return low


def auc_error(auc: float, clicks: int, non_clicks: int) -> float:
    """Returns an AUC's standard error over samples of rows (Hanley and McNeil, Radiology 1982)."""
    excess = (clicks - 1) * (auc / (2 - auc) - auc**2) + (non_clicks - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    return float(np.sqrt((auc * (1 - auc) + excess) / (clicks * non_clicks)))


def per_user_auc(outcomes: Outcomes, logits: Floats, users: Hashes) -> float | None:
    """Returns the mean of each user's AUC (GAUC), weighted by impressions, over users with both outcomes."""
    rows = pl.DataFrame(
        {
            "user": users,
            "logit": logits,
            "clicks": outcomes.weights * outcomes.clicks,
            "non_clicks": outcomes.weights * ~outcomes.clicks,
        }
    )
    clicks, non_clicks = pl.col("clicks"), pl.col("non_clicks")
    # A click wins against each non-click that scored lower, and half wins against each that tied.
    ties = rows.filter(pl.col("user") != NO_HASH).group_by("user", "logit").sum().sort("user", "logit")
    by_user = (
        ties.group_by("user")
        .agg(clicks.sum(), non_clicks.sum(), won=(clicks * (non_clicks.cum_sum() - non_clicks / 2)).sum())
        .filter(clicks * non_clicks > 0)
    )
    if by_user.is_empty():
        return None
    auc = pl.col("won") / (clicks * non_clicks)
    impressions = clicks + non_clicks
    return float(by_user.select(auc.dot(impressions) / impressions.sum()).item())
