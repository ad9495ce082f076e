"""Embedded fields: their counts, and the interface of the networks on them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema


@dataclass(frozen=True)
class FieldShape:
    context: int
    candidate: int
    dim: int

    @classmethod
    def of(cls, encoder: Encoder, dim: int) -> "FieldShape":
        return cls.of_schema(encoder.schema, dim)

    @classmethod
    def of_schema(cls, schema: Schema, dim: int) -> "FieldShape":
        return cls(len(schema.context), len(schema.candidate), dim)

    @property
    def fields(self) -> int:
        return self.context + self.candidate

    @property
    def pairs(self) -> int:
        return self.fields * (self.fields - 1) // 2

    @property
    def width(self) -> int:
        """Of all the fields' vectors, end to end."""
        return self.fields * self.dim

    @property
    def flat(self) -> tuple[int, int]:
        return self.context * self.dim, self.candidate * self.dim


class InteractionNetwork(nn.Module):
    """An interaction network."""

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,) logits."""
        raise NotImplementedError


def joined(context: Tensor, candidate: Tensor) -> Tensor:
    """(1 or B, m, ...) and (B, n, ...) -> (B, m + n, ...)."""
    if context.shape[1] == 0:
        return candidate
    return torch.cat([context.expand(candidate.shape[0], *context.shape[1:]), candidate], dim=1)


def total(parts: list[Tensor]) -> Tensor:
    """Their sum, with no zero to start from in a graph."""
    return sum(parts[1:], parts[0])


def field_sum(context: Tensor, candidate: Tensor) -> Tensor:
    """(1 or B, m, ...) and (B, n, ...) -> (B, ...)."""
    return total([side.sum(dim=1) for side in (context, candidate) if side.shape[1]])
