"""Linear layers, and the multi-layer perceptron that is built from them."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.matmul import matmul
from clickscore_training.layers.towers import Tower

# Batch norm's initial scale. More lets the network learn sooner, but from the usual 1 it memorises rare ids within
# its first epoch.
_BATCH_NORM_INIT_SCALE = 0.1


class Dense(nn.Module):
    """A linear layer, W x + b. Unlike `nn.Linear`, it uses the quicker `matmul` and Xavier initialisation."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(out_features, in_features)))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, values: Tensor) -> Tensor:
        """(B, in_features) -> (B, out_features)."""
        return matmul(values, self.weight.T, self.bias)


class SplitLinear(nn.Module):
    """A linear layer on [context | candidate] that multiplies a shared context only once.

        W [context | candidate] + b = (W_context context + b) + W_candidate candidate

    `widths` are the two sides' input widths. The last term depends on the candidate alone, so it may be a tower.
    """

    def __init__(self, widths: tuple[int, int], out_features: int, bias: bool = True) -> None:
        super().__init__()
        context_width, candidate_width = widths
        init_std = math.sqrt(2 / (sum(widths) + out_features))  # Xavier's, for the whole matrix
        self.context = nn.Parameter(torch.randn(out_features, context_width) * init_std) if context_width else None
        self.candidate = nn.Parameter(torch.randn(out_features, candidate_width) * init_std)
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None
        self.tower = Tower(out_features, out_features * candidate_width)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, ...) and (B, ...), each flattened -> (B, out_features). A context of no width is not read."""
        shared = self.bias if self.context is None else matmul(context.flatten(1), self.context.T, self.bias)
        if self.tower.enabled:
            varying: Tensor = self.tower(matmul(candidate.flatten(1), self.candidate.T))
            return varying if shared is None else varying + shared
        return matmul(candidate.flatten(1), self.candidate.T, shared)


class MLP(nn.Module):
    """A multi-layer perceptron on [context | candidate], whose first layer is a `SplitLinear`.

    Each hidden layer is linear, batch norm if asked for, the activation, and dropout. With `head`, a last linear
    layer gives one logit.
    """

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
        for width, next_width in pairwise([*hidden, 1]):
            if batch_norm:
                norm = nn.BatchNorm1d(width)
                nn.init.constant_(norm.weight, _BATCH_NORM_INIT_SCALE)
                self.rest.append(norm)
            self.rest.append(activation())
            if dropout:
                self.rest.append(nn.Dropout(dropout))
            self.rest.append(Dense(width, next_width))
        if head:
            self.rest.append(nn.Flatten(0))
        else:
            self.rest.pop(-1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, ...) and (B, ...), each flattened -> (B,) logits, or without a head (B, hidden[-1])."""
        output: Tensor = self.rest(self.first(context, candidate))
        return output
