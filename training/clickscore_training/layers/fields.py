"""Embedded fields: their counts, the tables that they come from, and the interface of networks on them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import PADDING
from clickscore.schema import Side

Ids = Mapping[str, Tensor]


@dataclass(frozen=True)
class Shape:
    context: int
    candidate: int
    dim: int

    @classmethod
    def of(cls, encoder: Encoder, dim: int) -> "Shape":
        return cls(len(encoder.schema.context), len(encoder.schema.candidate), dim)

    @property
    def fields(self) -> int:
        return self.context + self.candidate

    @property
    def flat(self) -> tuple[int, int]:
        return self.context * self.dim, self.candidate * self.dim


class Network(nn.Module):
    """An interaction network."""

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,) logits."""
        raise NotImplementedError


def joined(context: Tensor, candidate: Tensor) -> Tensor:
    """(1 or B, m, ...) and (B, n, ...) -> (B, m + n, ...)."""
    if context.shape[1] == 0:
        return candidate
    return torch.cat([context.expand(candidate.shape[0], *context.shape[1:]), candidate], dim=1)


class Table(nn.Module):
    """One vector for each of the encoder's rows. A list's vectors are summed."""

    def __init__(self, encoder: Encoder, dim: int, spread: float = 0.03) -> None:
        super().__init__()
        self._blocks = [
            (block.side, block.name, block.is_list) for block in encoder.blocks(("context", "candidate", "bias"))
        ]
        self.weight = nn.Parameter(torch.randn(encoder.table_rows, dim) * spread)
        self.weight.data[PADDING] = 0

    def side(self, ids: Ids, side: Side) -> Tensor:
        """-> (1 or B, the side's fields, D), single values first and then lists."""
        parts = []
        for block_side, name, is_list in self._blocks:
            if block_side == side:
                vectors = nn.functional.embedding(ids[name], self.weight, padding_idx=PADDING)
                parts.append(vectors.sum(dim=1, keepdim=True) if is_list else vectors)
        if not parts:
            return self.weight.new_zeros(1, 0, self.weight.shape[1])
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def forward(self, ids: Ids) -> tuple[Tensor, Tensor]:
        return self.side(ids, "context"), self.side(ids, "candidate")


class FirstOrder(Table):
    """One weight for each value, summed over the fields of the given sides."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder, dim=1, spread=0)

    def total(self, ids: Ids, *sides: Side) -> Tensor:
        """-> (B,)."""
        totals = [
            nn.functional.embedding(ids[name], self.weight, padding_idx=PADDING).sum(dim=(1, 2))
            for side, name, _ in self._blocks
            if side in sides
        ]
        return sum(totals[1:], totals[0])
