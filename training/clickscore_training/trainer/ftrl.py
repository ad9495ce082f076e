"""FTRL-Proximal (McMahan et al., KDD 2013, algorithm 1), which PyTorch lacks."""

from typing import Any

import torch


class FTRL(torch.optim.Optimizer):
    """The FTRL-Proximal optimizer, with the paper's beta at 1 and the group's `lr` as its alpha.

    `l1` and `l2` are relative to the summed loss, while gradients are means over `batch_size` rows. `z` starts from the
    current weights, so a warm start keeps them. Call `step` under `torch.no_grad()`.
    """

    def __init__(self, groups: list[dict[str, Any]], l1: float, l2: float, batch_size: int) -> None:
        super().__init__(groups, {"lr": 0.1})
        self._l1, self._l2, self._batch_size = l1, l2, batch_size

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                gradient = weight.grad * self._batch_size
                squares = state.get("squares", 0) + gradient**2  # the paper's n
                inverse_lr = (1 + squares.sqrt()) / group["lr"]
                sigma = inverse_lr - state.get("stiffness", 0)
                z = state.get("z", -self._l2 * weight - self._l1 * weight.sign()) + gradient - sigma * weight
                weight.copy_(-torch.nn.functional.softshrink(z, self._l1) / (inverse_lr + self._l2))
                # Checkpoints store these keys.
                state.update(squares=squares, stiffness=inverse_lr, z=z)
