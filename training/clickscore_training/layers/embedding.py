"""Weights that are looked up by id."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.schema import Side
from clickscore_training.layers.base import FieldShape, total
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.towers import Tower

IdTensors = Mapping[str, Tensor]

INIT_STD = 0.03  # of new embeddings

_MULTIPLICATIONS_A_LOOKUP_COSTS = 500
_BYTES_PER_MEMBER = 64  # the indices that looking up a member and its gradient hold


def list_lengths(block: IdArray) -> NDArray[np.intp]:
    """The real members of each row."""
    lengths: NDArray[np.intp] = np.count_nonzero(block != PADDING, axis=1)
    return lengths


class EmbeddingBase(nn.Embedding):
    """The base of all tables, which the optimiser treats apart. Row 0 is padding, and stays zero."""

    def __init__(self, rows: int, dim: int, spread: float) -> None:
        super().__init__(rows, dim, padding_idx=PADDING, _weight=torch.randn(rows, dim) * spread)
        self.weight.data[PADDING] = 0

    def rows(self, ids: Tensor) -> Tensor:
        return super().forward(ids)

    def member_bytes(self) -> int:
        """A training step's memory for each member of a list. A sparse gradient has a row for each."""
        return _BYTES_PER_MEMBER + 2 * self.sparse * self.embedding_dim * self.weight.element_size()

    def list_bytes(self, inputs: Inputs) -> float:
        """A training step's memory for the lists of these rows."""
        raise NotImplementedError

    def block_rows(self, ids: Tensor, is_list: bool) -> Tensor:
        """(B, fields) -> (B, fields, D), or a padded list -> its sum, (B, 1, D). Only a graph looks up the padding."""
        if is_list and torch.compiler.is_exporting():
            return self.rows(ids).sum(dim=1, keepdim=True)
        if is_list:
            lengths = (is_member := ids != PADDING).sum(dim=1)
            starts = (lengths.cumsum(0) - lengths).to(ids.dtype)
            sums = nn.functional.embedding_bag(ids[is_member], self.weight, starts, mode="sum", sparse=self.sparse)
            return sums[:, None]
        # With no padding to allow for, a CPU works out the gradient several times faster.
        if self.sparse or not self.weight.is_cpu or not torch.is_grad_enabled():
            return self.rows(ids)
        return self.weight.index_select(0, ids.flatten().long()).view(*ids.shape, -1)


class FieldEmbedding(EmbeddingBase):
    """One vector for each of the encoder's rows. A list's vectors are summed."""

    def __init__(self, encoder: Encoder, dim: int, spread: float = INIT_STD) -> None:
        super().__init__(encoder.num_embeddings, dim, spread)
        self._blocks = [(block.side, block.name, block.is_list) for block in encoder.input_specs()]

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        return Footprint(activations=3 * shape.width)

    def list_bytes(self, inputs: Inputs) -> float:
        members = sum(int(list_lengths(inputs[name]).sum()) for _, name, is_list in self._blocks if is_list)
        return members * self.member_bytes()

    def side(self, ids: IdTensors, side: Side) -> Tensor:
        """-> (1 or B, the side's fields, D), single values first and then lists."""
        parts = [self.block_rows(ids[name], is_list) for own, name, is_list in self._blocks if own == side]
        if not parts:
            return self.weight.new_zeros(1, 0, self.weight.shape[1])
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def forward(self, ids: IdTensors) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.side(ids, "context"), self.side(ids, "candidate")


class FirstOrder(FieldEmbedding):
    """One weight for each value, summed over the fields of the given sides.

    A list that shares another field's rows is left out: an ad in a user's history is not the ad on offer.
    """

    def __init__(self, encoder: Encoder, sides: tuple[Side, ...] = ("context", "candidate")) -> None:
        super().__init__(encoder, dim=1, spread=0)
        self._summed = [
            (block.side, block.name, block.is_list)
            for block in encoder.input_specs(sides)
            if not block.fields[0].feature.shares
        ]
        self.tower = Tower(1, _MULTIPLICATIONS_A_LOOKUP_COSTS * len(encoder.schema.candidate))

    def forward(self, ids: IdTensors) -> Tensor:  # type: ignore[override]
        """-> (B,)."""
        sums: dict[Side, list[Tensor]] = {}
        for side, name, is_list in self._summed:
            sums.setdefault(side, []).append(self.block_rows(ids[name], is_list).sum(dim=(1, 2)))
        return total([self.tower(total(own)) if side == "candidate" else total(own) for side, own in sums.items()])
