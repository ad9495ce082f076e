"""Learned scales on embedded fields, for a second network on the same embeddings."""

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape


class FieldScales(nn.Module):
    """Multiplies each coordinate of each field by a weight of its own, which starts at 1.

    An FM's pair term has no weights but the embeddings. Without these, two that share them would give the same logit.
    """

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.context = nn.Parameter(torch.ones(shape.num_context, shape.dim)) if shape.num_context else None
        self.candidate = nn.Parameter(torch.ones(shape.num_candidate, shape.dim))

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """(1 or B, Fc, D) and (B, Fa, D) -> the same shapes."""
        return context if self.context is None else context * self.context, candidate * self.candidate
