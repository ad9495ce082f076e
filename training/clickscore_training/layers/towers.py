"""Values that depend on a candidate alone, so that a server can keep them from one request to the next."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

MARK = "Tower"

_MULTIPLICATIONS_A_KEPT_VALUE_COSTS = 48
LEAST_SAVING = 1 << 15  # multiplications for each candidate, by all of a model's towers


class Tower(nn.Module):
    """Leaves a mark in an exported graph while `is_on`. Its layer then also takes the form that suits a tower.

    `width` values are kept for a candidate, and working them out in a slate takes `multiplications`.
    """

    def __init__(self, width: int, multiplications: int) -> None:
        super().__init__()
        self.saving = multiplications - width * _MULTIPLICATIONS_A_KEPT_VALUE_COSTS
        self.is_on = False

    def forward(self, values: Tensor) -> Tensor:
        """(B, ...), unchanged."""
        if not (self.is_on and torch.compiler.is_exporting()):
            return values
        return torch.onnx.ops.symbolic(
            f"clickscore::{MARK}", [values], {"saving": self.saving}, dtype=values.dtype, shape=values.shape, version=1
        )


def towers_pay(model: nn.Module) -> bool:
    return sum(tower.saving for tower in _paying(model)) >= LEAST_SAVING


def _paying(model: nn.Module) -> list[Tower]:
    return [each for each in model.modules() if isinstance(each, Tower) and each.saving > 0]


@contextmanager
def with_towers(model: nn.Module) -> Iterator[None]:
    for tower in (towers := _paying(model)):
        tower.is_on = True
    try:
        yield
    finally:
        for tower in towers:
            tower.is_on = False
