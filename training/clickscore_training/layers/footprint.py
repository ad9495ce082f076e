"""An estimate of the memory that training a layer takes, from its sizes alone."""

from dataclasses import dataclass
from itertools import pairwise

_BYTES_PER_VALUE = 4  # float32
# The weight, its gradient, Adam's two moments, the moving average, the best epoch's, and copies for a refit or export.
_COPIES_PER_WEIGHT = 9


@dataclass(frozen=True)
class Footprint:
    """A layer's training memory, in counts of float32 values. An int64 counts as two.

    Footprints add up to a model's. That refuses a model that is too large before it is built, and sizes micro-batches.
    The small factors in layers' estimates stand for intermediate copies and gradients.
    """

    weights: int = 0
    buffers: int = 0  # what else does not grow with the batch: indices, and tensors folded from the weights
    activations: int = 0  # for each row of a training step, with their gradients

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.weights + other.weights, self.buffers + other.buffers, self.activations + other.activations
        )

    def __mul__(self, copies: int) -> "Footprint":
        return Footprint(copies * self.weights, copies * self.buffers, copies * self.activations)

    @classmethod
    def of_dense(cls, *widths: int) -> "Footprint":
        """The footprint of dense layers from each width to the next."""
        weights = sum(inputs * outputs for inputs, outputs in pairwise(widths))
        return cls(weights, activations=2 * widths[0] + 4 * sum(widths[1:]))

    @property
    def fixed_bytes(self) -> int:
        """The memory that does not depend on the batch size."""
        return _BYTES_PER_VALUE * (_COPIES_PER_WEIGHT * self.weights + self.buffers)

    @property
    def row_bytes(self) -> int:
        """The memory that each row of a batch adds."""
        return _BYTES_PER_VALUE * self.activations
