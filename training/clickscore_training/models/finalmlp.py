"""FinalMLP (Mao et al., AAAI 2023, arXiv 2304.00902): two gated MLPs, joined by a bilinear form."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import MLP, Dense
from clickscore_training.models.base import DeepConfig, NonEmptyWidths

_CONTEXT, _CANDIDATE = 0, 1  # the sides, as indices


class GatedStream(nn.Module):
    """One stream: MLP(x_0 * 2 * gate(one side)). The gate has one hidden layer, and ends in a sigmoid."""

    def __init__(self, shape: FieldShape, gate_side: int, gate_width: int, mlp: MLP) -> None:
        super().__init__()
        self._gate_side = gate_side
        self._context_width = shape.side_widths[_CONTEXT]
        self.mlp = mlp
        self.gate = nn.Sequential(
            Dense(shape.side_widths[gate_side], gate_width), nn.ReLU(), Dense(gate_width, shape.width), nn.Sigmoid()
        )

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B, the MLP's last width)."""
        sides = context.flatten(1), candidate.flatten(1)
        split = self._context_width
        gates = 2 * self.gate(sides[self._gate_side])
        gated_context = sides[_CONTEXT] * gates[:, :split] if split else None
        output: Tensor = self.mlp(gated_context, sides[_CANDIDATE] * gates[:, split:])
        return output


class FinalMLP(InteractionNetwork):
    """Two gated streams, whose outputs `first` and `second` are each cut into `heads` chunks and joined.

        logit = linear[0](first) + linear[1](second) + sum_h <first[h], bilinear[h] second[h]>

    The first stream's gate reads the context, if there is one, so it runs once for a slate. The second's reads the
    candidate.
    """

    def __init__(self, shape: FieldShape, config: "FinalMLPConfig") -> None:
        super().__init__()
        widths = config.mlp[-1], config.second_mlp[-1]
        first_side = _CONTEXT if shape.num_context else _CANDIDATE
        self.streams = nn.ModuleList(
            GatedStream(shape, side, config.gate, config.build_mlp(shape.side_widths, head=False, hidden=hidden))
            for side, hidden in ((first_side, config.mlp), (_CANDIDATE, config.second_mlp))
        )
        self.linear = nn.ModuleList(Dense(width, 1, bias=False) for width in widths)
        sizes = [width // config.heads for width in widths]
        self.bilinear = nn.Parameter(torch.randn(config.heads, *sizes) / (widths[0] * sizes[1]) ** 0.5)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        first, second = (stream(context, candidate) for stream in self.streams)
        by_head = first.unflatten(1, self.bilinear.shape[:2]).transpose(0, 1) @ self.bilinear
        crossed = (by_head.transpose(0, 1).flatten(1) * second).sum(dim=1)
        logits: Tensor = (self.linear[0](first) + self.linear[1](second))[:, 0] + crossed
        return logits


class FinalMLPConfig(DeepConfig):
    """FinalMLP. `mlp` and `second_mlp` are the two streams' hidden widths."""

    second_mlp: NonEmptyWidths = (128,)
    gate: PositiveInt = 64  # each gate's hidden width
    heads: PositiveInt = 4  # more heads make the bilinear form smaller

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.mlp[-1] % self.heads or self.second_mlp[-1] % self.heads:
            raise ValueError(f"the last widths of mlp and second_mlp must be multiples of heads ({self.heads})")
        return self

    def build_network(self, shape: FieldShape) -> nn.Module:
        return FinalMLP(shape, self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        first, second = (
            Footprint.of_dense(gate_input or shape.width, self.gate, shape.width, *hidden)
            for gate_input, hidden in zip(shape.side_widths, (self.mlp, self.second_mlp), strict=True)
        )
        return first + second
