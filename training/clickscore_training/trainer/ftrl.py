"""FTRL-Proximal (McMahan et al., KDD 2013, algorithm 1), which PyTorch lacks."""

from typing import Any

import torch


class FTRL(torch.optim.Optimizer):
    """`l1` and `l2` stand beside the summed loss, and gradients are means over `batch_size` rows."""

    def __init__(self, groups: list[dict[str, Any]], l1: float, l2: float, batch_size: int) -> None:
        super().__init__(groups, {"lr": 0.1})
        self._l1, self._l2, self._batch_size = l1, l2, batch_size

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state, gradient = self.state[weight], weight.grad * self._batch_size
                squares, stiffness = state.get("squares", 0) + gradient**2, state.get("stiffness", 0)
                stiffer = (1 + squares.sqrt()) / group["lr"]
                z = (
                    state.get("z", -self._l2 * weight - self._l1 * weight.sign())
                    + gradient
                    - (stiffer - stiffness) * weight
                )
                weight.copy_(-torch.nn.functional.softshrink(z, self._l1) / (stiffer + self._l2))
                state.update(squares=squares, stiffness=stiffer, z=z)
