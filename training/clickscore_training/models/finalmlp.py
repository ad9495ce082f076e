"""FinalMLP (Mao et al., AAAI 2023, arXiv 2304.00902): two gated MLPs, joined by a bilinear form."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import MLP, Dense
from clickscore_training.models.base import DeepConfig, SomeWidths


class GatedStream(nn.Module):
    """An MLP on x_0 * 2 sigmoid(g(one side))."""

    def __init__(self, shape: FieldShape, gated_by: int, gate: int, mlp: MLP) -> None:
        super().__init__()
        self._gated_by, self._widths, self.mlp = gated_by, shape.flat, mlp
        self.gate = nn.Sequential(
            Dense(shape.flat[gated_by], gate), nn.ReLU(), Dense(gate, sum(shape.flat)), nn.Sigmoid()
        )

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        sides, split = (context.flatten(1), candidate.flatten(1)), self._widths[0]
        gates = 2 * self.gate(sides[self._gated_by])
        output: Tensor = self.mlp(sides[0] * gates[:, :split] if split else None, sides[1] * gates[:, split:])
        return output


class TwoStreams(InteractionNetwork):
    """The first stream's gate reads the context, so it runs once for a slate; the second's reads the candidate."""

    def __init__(self, shape: FieldShape, settings: "FinalMLPConfig") -> None:
        super().__init__()
        widths = settings.mlp[-1], settings.second_mlp[-1]
        self.streams = nn.ModuleList(
            GatedStream(shape, side, settings.gate, settings.build_mlp(shape.flat, head=False, hidden=hidden))
            for side, hidden in ((0 if shape.context else 1, settings.mlp), (1, settings.second_mlp))
        )
        self.linear = nn.ModuleList(Dense(width, 1, bias=False) for width in widths)
        sizes = [width // settings.heads for width in widths]
        self.bilinear = nn.Parameter(torch.randn(settings.heads, *sizes) / (widths[0] * sizes[1]) ** 0.5)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        first, second = (stream(context, candidate) for stream in self.streams)
        by_head = first.unflatten(1, self.bilinear.shape[:2]).transpose(0, 1) @ self.bilinear
        crossed = (by_head.transpose(0, 1).flatten(1) * second).sum(dim=1)
        logits: Tensor = (self.linear[0](first) + self.linear[1](second))[:, 0] + crossed
        return logits


class FinalMLPConfig(DeepConfig):
    second_mlp: SomeWidths = (128,)
    gate: PositiveInt = 64
    heads: PositiveInt = 4

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mlp[-1] % self.heads or self.second_mlp[-1] % self.heads:
            raise ValueError(f"the last widths of mlp and second_mlp must be multiples of heads ({self.heads})")
        return self

    def network(self, shape: FieldShape) -> nn.Module:
        return TwoStreams(shape, self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        first, second = (
            Footprint.of_dense(read or shape.width, self.gate, shape.width, *hidden)
            for read, hidden in zip(shape.flat, (self.mlp, self.second_mlp), strict=True)
        )
        return first + second
