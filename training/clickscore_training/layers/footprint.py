"""An estimate of the memory that training a layer takes, from its sizes alone."""

from dataclasses import dataclass
from itertools import pairwise

_BYTES_PER_VALUE = 4
# The weight, its gradient, Adam's two moments, the moving average, the best epoch's, and copies for a refit or export.
_COPIES_OF_A_WEIGHT = 9


@dataclass(frozen=True)
class Footprint:
    """Counts of float32 values. An int64 counts as two."""

    weights: int = 0
    buffers: int = 0  # what else does not grow with the batch: indices, and tensors folded from the weights
    activations: int = 0  # for each row of a training step, with their gradients

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.weights + other.weights, self.buffers + other.buffers, self.activations + other.activations
        )

    @classmethod
    def of_dense(cls, *widths: int) -> "Footprint":
        """Of dense layers from each width to the next."""
        weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
        return cls(weights, activations=2 * widths[0] + 4 * sum(widths[1:]))

    @property
    def fixed_bytes(self) -> int:
        return _BYTES_PER_VALUE * (_COPIES_OF_A_WEIGHT * self.weights + self.buffers)

    @property
    def row_bytes(self) -> int:
        return _BYTES_PER_VALUE * self.activations
