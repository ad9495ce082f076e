"""Vectors as a model takes them: standardised, and kept once however many rows have them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clickscore.values.chunks import Indices
from clickscore.values.vectors import Floats32

# Standardised values are clipped to this, so stored weights depend on it. More keeps extreme values apart; less bounds
# what one wild vector can do to a score.
_MAX_DEVIATIONS = 8
# Of the sample, at each end of a coordinate. More keeps wild vectors out of the scale; less suits sparse coordinates.
_TRIMMED_SHARE = 0.01


class Scaling(NamedTuple):
    """The centre and the spread of each of a vector's coordinates. With them, its units do not affect training."""

    center: NDArray[np.float64]
    spread: NDArray[np.float64]  # above 0

    @classmethod
    def fit(cls, sample: Floats32) -> Self:
        """Take the mean and the standard deviation of a (vectors, size) sample, with its extremes clipped.

        A coordinate that is constant in the sample takes the others' median spread.
        """
        if not len(sample):
            return cls(np.zeros(sample.shape[1]), np.ones(sample.shape[1]))
        values = sample.astype(np.float64)
        low = np.quantile(values, _TRIMMED_SHARE, axis=0, method="higher")
        high = np.quantile(values, 1 - _TRIMMED_SHARE, axis=0, method="lower")
        varies = low < high
        clipped = values.clip(low, high)
        spread = clipped.std(axis=0)
        usual = np.median(spread[varies]) if varies.any() else np.abs(values).max() or 1
        return cls(clipped.mean(axis=0), np.where(varies, spread, usual))

    def apply(self, vectors: Floats32) -> Floats32:
        """Standardise one vector, or each row of a matrix."""
        deviations = vectors - self.center
        deviations /= self.spread
        np.minimum(deviations, _MAX_DEVIATIONS, out=deviations)
        return np.maximum(deviations, -_MAX_DEVIATIONS, out=deviations).astype(np.float32)


@dataclass(frozen=True)
class Vectors:
    """A vector for each row, as an index into `distinct`."""

    distinct: Floats32  # (vectors, size)
    codes: Indices

    def __getitem__(self, indices: Indices | slice) -> Floats32:
        """Return some rows as a matrix: (num_rows, size)."""
        return self.distinct[self.codes[indices]]


def stack_vectors(packed: Sequence[bytes]) -> Floats32:
    """Stack vectors' bytes into a read-only (vectors, size) matrix."""
    return np.frombuffer(b"".join(packed), np.float32).reshape(len(packed), -1)
