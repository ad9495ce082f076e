"""The shape of embedded fields, the interface of networks on them, and helpers for their two sides."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema


@dataclass(frozen=True)
class FieldShape:
    """The sizes of a network's input: Fc, Fa and D."""

    num_context: int
    num_candidate: int
    dim: int

    @classmethod
    def of(cls, encoder: Encoder, dim: int) -> "FieldShape":
        return cls.of_schema(encoder.schema, dim)

    @classmethod
    def of_schema(cls, schema: Schema, dim: int) -> "FieldShape":
        return cls(len(schema.context), len(schema.candidate) + len(schema.attention), dim)

    @property
    def num_fields(self) -> int:
        return self.num_context + self.num_candidate

    @property
    def num_pairs(self) -> int:
        """The number of unordered pairs of different fields."""
        return self.num_fields * (self.num_fields - 1) // 2

    @property
    def width(self) -> int:
        """The width of all the embeddings end to end: F * D."""
        return self.num_fields * self.dim

    @property
    def side_widths(self) -> tuple[int, int]:
        """The context's and the candidate's parts of `width`."""
        return self.num_context * self.dim, self.num_candidate * self.dim


class InteractionNetwork(nn.Module):
    """The interface of a network from embedded fields to logits. Any module with the same `forward` will do."""

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,) logits."""
        raise NotImplementedError


def concat_sides(context: Tensor, candidate: Tensor) -> Tensor:
    """Concatenate the sides, repeating a shared context: (1 or B, m, ...) and (B, n, ...) -> (B, m + n, ...)."""
    if context.shape[1] == 0:
        return candidate
    return torch.cat([context.expand(candidate.shape[0], *context.shape[1:]), candidate], dim=1)


def sum_tensors(parts: list[Tensor]) -> Tensor:
    """Add one or more tensors. Unlike the built-in `sum`, it puts no addition of zero in an exported graph."""
    return sum(parts[1:], parts[0])


def field_sum(context: Tensor, candidate: Tensor) -> Tensor:
    """Sum over the fields of both sides: (1 or B, m, ...) and (B, n, ...) -> (B, ...)."""
    return sum_tensors([side.sum(dim=1) for side in (context, candidate) if side.shape[1]])
