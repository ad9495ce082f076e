"""Measures of a model on held-out rows, for the population before non-clicks were sampled down."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore.runtime.session import probabilities
from clickscore_training.data.shards import Labels

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error


@dataclass(frozen=True)
class Outcomes:
    """A row's weight is how many impressions it stands for."""

    clicks: NDArray[np.bool_]
    weights: Floats

    @classmethod
    def of(cls, labels: Labels, negative_rate: float) -> "Outcomes":
        weights = np.array(labels.weights * np.where(labels.clicks, 1, 1 / negative_rate), np.float64)
        return cls(np.array(labels.clicks), weights)

    def where(self, rows: NDArray[np.bool_]) -> "Outcomes":
        return replace(self, clicks=self.clicks[rows], weights=self.weights[rows])

    def estimate(self, values: NDArray[Any]) -> Estimate:
        shares = self.weights / self.weights.sum()
        mean = float(shares @ values)
        return Estimate(mean, float(np.linalg.norm(shares * (values - mean))))

    def losses(self, logits: Floats | float) -> Floats:
        losses: Floats = np.logaddexp(0, np.where(self.clicks, -logits, logits))
        return losses

    def measure(self, logits: Floats) -> dict[str, float | None]:
        """None stands for a figure that these rows cannot give, such as the AUC of one class."""
        counts: dict[str, float | None] = {"rows": len(logits), "clicks": int(self.clicks.sum())}
        if not self.weights.any():
            return counts
        rate = self.estimate(self.clicks).mean
        both_classes = self.weights[self.clicks].any() and self.weights[~self.clicks].any()
        return {
            "auc": float(roc_auc_score(self.clicks, logits, sample_weight=self.weights)) if both_classes else None,
            "log_loss": self.estimate(self.losses(logits)).mean,
            "predicted_over_observed": self.estimate(probabilities(logits)).mean / rate if rate else None,
            "click_rate": rate,
        } | counts

    def calibrating_shift(self, logits: Floats) -> float:
        """What to add to every logit so that predicted clicks equal observed ones."""
        low, high, observed = -20.0, 20.0, self.estimate(self.clicks).mean
        if not 0 < observed < 1:
            return 0.0
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self.estimate(probabilities(logits + middle)).mean < observed else (low, middle)
            )
        return low
