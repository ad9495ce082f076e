"""Dense layers."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.matmul import matmul
from clickscore_training.layers.towers import Tower

_NORM_SCALE = 0.1  # from the usual 1, the network memorises rare ids within its first epoch


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(outputs, inputs)))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        """(B, inputs) -> (B, outputs)."""
        return matmul(values, self.weight.T, self.bias)


class SplitLinear(nn.Module):
    """A linear layer on [context | candidate] that multiplies a shared context only once."""

    def __init__(self, widths: tuple[int, int], outputs: int, bias: bool = True) -> None:
        super().__init__()
        spread = math.sqrt(2 / (sum(widths) + outputs))
        self.context = nn.Parameter(torch.randn(outputs, widths[0]) * spread) if widths[0] else None
        self.candidate = nn.Parameter(torch.randn(outputs, widths[1]) * spread)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.tower = Tower(outputs, outputs * widths[1])

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, ...) and (B, ...), each flattened -> (B, outputs). A context of no width is not read."""
        shared = self.bias if self.context is None else matmul(context.flatten(1), self.context.T, self.bias)
        if self.tower.is_on:
            own: Tensor = self.tower(matmul(candidate.flatten(1), self.candidate.T))
            return own if shared is None else own + shared
        return matmul(candidate.flatten(1), self.candidate.T, shared)


class MLP(nn.Module):
    """Hidden layers on [context | candidate], then one output unless `head` is off."""

    def __init__(
        self,
        widths: tuple[int, int],
        hidden: Sequence[int],
        batch_norm: bool = False,
        dropout: float = 0,
        activation: Callable[[], nn.Module] = nn.ReLU,
        head: bool = True,
    ) -> None:
        super().__init__()
        sizes = [*hidden, 1] if head else list(hidden)
        self.first = SplitLinear(widths, sizes[0])
        self.rest = nn.Sequential()
        for width, following in pairwise([*hidden, 1]):
            if batch_norm:
                self.rest.append(norm := nn.BatchNorm1d(width))
                nn.init.constant_(norm.weight, _NORM_SCALE)
            self.rest.append(activation())
            if dropout:
                self.rest.append(nn.Dropout(dropout))
            self.rest.append(Dense(width, following))
        if head:
            self.rest.append(nn.Flatten(0))
        else:
            self.rest.pop(-1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """-> (B,), or without a head (B, the last hidden width)."""
        output: Tensor = self.rest(self.first(context, candidate))
        return output
