"""Marks for towers: values that depend on a candidate alone, which a server can cache from one request to the next.

A layer offers a value by passing it through a `Tower`. Export traces the model with the towers enabled, and cuts the
graph at the marks that no context input reaches.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# The type of the custom ONNX node that marks a tower's output. Export removes these nodes.
TOWER_OP_TYPE = "Tower"
# The multiplications that all of a model's towers must save for each candidate, or it gets none. Less gives smaller
# models towers; more spares them the cache's memory and look-ups.
MIN_TOWER_SAVING = 1 << 15

# The time to fetch one cached value, counted in multiplications. More caches only values that are costlier to compute;
# less makes each ad's entry wider.
_MULTIPLICATIONS_PER_CACHED_VALUE = 48


class Tower(nn.Module):
    """An identity layer that, while `enabled`, marks its input in an exported graph.

    The layer that owns it reads `enabled` too, and then keeps the candidate's share apart from the context's.
    `width` values would be cached for a candidate, in place of `multiplications` in a slate. `saving` is the net gain.
    """

    def __init__(self, width: int, multiplications: int) -> None:
        super().__init__()
        self.saving = multiplications - width * _MULTIPLICATIONS_PER_CACHED_VALUE
        self.enabled = False

    def forward(self, values: Tensor) -> Tensor:
        """Return the (B, ...) values unchanged."""
        if not (self.enabled and torch.compiler.is_exporting()):
            return values
        return torch.onnx.ops.symbolic(
            f"clickscore::{TOWER_OP_TYPE}",
            [values],
            {"saving": self.saving},
            dtype=values.dtype,
            shape=values.shape,
            version=1,
        )


def has_useful_towers(model: nn.Module) -> bool:
    """Whether a model's towers could save enough to be exported. Export may still find that some read the context."""
    return sum(tower.saving for tower in _useful_towers(model)) >= MIN_TOWER_SAVING


def _useful_towers(model: nn.Module) -> list[Tower]:
    return [layer for layer in model.modules() if isinstance(layer, Tower) and layer.saving > 0]


@contextmanager
def enable_towers(model: nn.Module) -> Iterator[None]:
    """Enable those of a model's towers that save more than they cost."""
    towers = _useful_towers(model)
    for tower in towers:
        tower.enabled = True
    try:
        yield
    finally:
        for tower in towers:
            tower.enabled = False
