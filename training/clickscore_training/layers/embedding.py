"""Embedding tables. All fields share one table, in which the encoder gives each a range of ids."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clickscore.encoding.encoder import SERVED_SIDES, Encoder, Inputs
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.schema import Side
from clickscore_training.layers.attention import ListAttention, Members, latest_first
from clickscore_training.layers.base import FieldShape, sum_tensors
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.towers import Tower

# A batch of encoded ids, by the name of its `InputSpec`: (1 or B, fields), or (1 or B, length) for a padded list.
# A vector's floats are among them, as (1 or B, size).
IdTensors = Mapping[str, Tensor]

# The standard deviation of new embeddings. More gives products of embeddings a gradient sooner; less leaves less noise
# in rare ids, which a network would memorise.
INIT_STD = 0.03

# The time of one look-up in a graph, counted in multiplications. More gives smaller models towers; less, fewer.
_MULTIPLICATIONS_PER_LOOKUP = 500
# The memory of the indices that a list member's look-up and its gradient hold.
_INDEX_BYTES_PER_MEMBER = 64


def list_lengths(ids: IdArray) -> NDArray[np.intp]:
    """Count the real members of padded lists: (B, length) -> (B,)."""
    lengths: NDArray[np.intp] = np.count_nonzero(ids != PADDING, axis=1)
    return lengths


class EmbeddingBase(nn.Embedding):
    """The base of all tables, which the optimiser gives their own rate and penalty. Id 0 is padding, and stays zero."""

    def __init__(self, num_embeddings: int, dim: int, init_std: float) -> None:
        super().__init__(num_embeddings, dim, padding_idx=PADDING, _weight=torch.randn(num_embeddings, dim) * init_std)
        self.weight.data[PADDING] = 0

    def lookup(self, ids: Tensor) -> Tensor:
        """Look up ids as `nn.Embedding` does, since subclasses replace `forward`: (...) -> (..., D)."""
        return super().forward(ids)

    def member_bytes(self) -> int:
        """A training step's memory for each member of a list. A sparse gradient holds a vector for each."""
        gradient_bytes = 2 * self.embedding_dim * self.weight.element_size() if self.sparse else 0
        return _INDEX_BYTES_PER_MEMBER + gradient_bytes

    def list_bytes(self, inputs: Inputs) -> float:
        """A training step's memory for the lists and the vectors in this batch."""
        raise NotImplementedError

    def embed_input(self, ids: Tensor, is_list: bool) -> Tensor:
        """Embed one input: (B, fields) -> (B, fields, D), or a padded list (B, length) -> its sum, (B, 1, D).

        Only an exported graph looks up a list's padding.
        """
        if is_list and torch.compiler.is_exporting():
            return self.lookup(ids).sum(dim=1, keepdim=True)
        if is_list:
            is_member = ids != PADDING
            lengths = is_member.sum(dim=1)
            offsets = (lengths.cumsum(0) - lengths).to(ids.dtype)
            sums = nn.functional.embedding_bag(ids[is_member], self.weight, offsets, mode="sum", sparse=self.sparse)
            return sums[:, None]
        if self.sparse or not self.weight.is_cpu or not torch.is_grad_enabled():
            return self.lookup(ids)
        # With no padding to allow for, a CPU computes this gradient several times faster than `nn.Embedding`'s.
        return self.weight.index_select(0, ids.flatten().long()).view(*ids.shape, -1)


class Projection(nn.Module):
    """A linear map from a standardised vector to a field: x W / sqrt(size).

    The divisor makes the field start as an embedding does, and learn at a like rate, whatever the vector's size.
    """

    def __init__(self, size: int, dim: int, init_std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, dim) * init_std)
        self._scale = size**-0.5

    def forward(self, vectors: Tensor) -> Tensor:
        """(1 or B, size) -> (1 or B, 1, D)."""
        projected: Tensor = vectors @ self.weight * self._scale
        return projected[:, None]


class _AttendedList(NamedTuple):
    """Where attention finds one list and its query."""

    input_name: str
    missing: int  # the list's id for a null, and for being empty
    unseen: int
    query_side: Side  # also the name of the input that has its id
    query_index: int  # among that side's fields

    @classmethod
    def of(cls, encoder: Encoder, over: str, query: str) -> "_AttendedList":
        field, (query_spec, query_index) = encoder.fields[over], encoder.locate(query)
        return cls(encoder.locate(over)[0].name, field.missing, field.unseen, query_spec.side, query_index)

    def query_in(self, side: Tensor) -> Tensor:
        """Take the query's column from its side's ids or embedded fields: (1 or B, fields, ...) -> (1 or B, 1, ...)."""
        return side[:, self.query_index : self.query_index + 1]


class FieldEmbedding(EmbeddingBase):
    """A vector for each of the encoder's ids, which gives each field its e_i. A list's vectors are summed.

    A vector feature's `Projection` is added to the embedding of its id, which is all there is if it is missing. With
    `attends`, each of the schema's attention fields follows the candidate's own.
    """

    def __init__(self, encoder: Encoder, dim: int, init_std: float = INIT_STD, attends: bool = True) -> None:
        super().__init__(encoder.num_embeddings, dim, init_std)
        self._inputs = [(spec.side, spec.name, spec.is_list) for spec in encoder.input_specs()]
        vector_specs = encoder.vector_specs()
        # For each projection: its side, its input's name, and its field's index on that side.
        self._vectors = [(spec.side, spec.name, encoder.locate(field.name)[1]) for spec, field in vector_specs]
        self.projections = nn.ModuleList(Projection(field.size, dim, init_std) for _, field in vector_specs)
        self._attended = [
            [_AttendedList.of(encoder, *names) for names in zip(attention.over, attention.query, strict=True)]
            for attention in encoder.schema.attention.values()
            if attends
        ]
        self.attention = nn.ModuleList(ListAttention(len(lists), dim) for lists in self._attended)

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        """The footprint of the embedded fields. It leaves out the table, whose size depends on the vocabulary."""
        return Footprint(activations=3 * shape.width)

    def list_bytes(self, inputs: Inputs) -> float:
        members = sum(int(list_lengths(inputs[name]).sum()) for _, name, is_list in self._inputs if is_list)
        total = members * self.member_bytes() + sum(inputs[name].nbytes for _, name, _ in self._vectors)
        for attended in self._attended:  # it works on padding too
            lists = [inputs[source.input_name] for source in attended]
            num_places = len(lists) * max(ids.size for ids in lists)
            total += num_places * (self.member_bytes() + ListAttention.member_bytes(self.embedding_dim))
        return total

    def _embed_side(self, ids: IdTensors, side: Side) -> Tensor:
        parts = [
            self.embed_input(ids[name], is_list) for input_side, name, is_list in self._inputs if input_side == side
        ]
        if not parts:
            return self.weight.new_zeros(1, 0, self.weight.shape[1])
        for index, projected in self._project(ids, side):
            parts[0] = parts[0] + nn.functional.pad(projected, (0, 0, index, parts[0].shape[1] - 1 - index))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _project(self, ids: IdTensors, side: Side) -> list[tuple[int, Tensor]]:
        """For each of a side's vectors: its field's index, and its projection."""
        return [
            (index, projection(ids[name]))
            for (vector_side, name, index), projection in zip(self._vectors, self.projections, strict=True)
            if vector_side == side
        ]

    def _members(self, ids: IdTensors, attended: list[_AttendedList]) -> Iterator[Members]:
        """Embed the members of one attention field's lists, aligned by age."""
        for source, member_ids in zip(
            attended, latest_first([ids[source.input_name] for source in attended]), strict=True
        ):
            is_given = (member_ids != PADDING) & (member_ids != source.missing)
            is_known = is_given & (member_ids != source.unseen)
            is_query = is_known & (member_ids == source.query_in(ids[source.query_side]))
            yield Members(self.embed_input(member_ids, is_list=False), is_given, is_known, is_query)

    def forward(self, ids: IdTensors) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Encoded ids -> (1 or B, Fc, D) and (B, Fa, D). Each side has its single values first, then its lists."""
        sides = {side: self._embed_side(ids, side) for side in SERVED_SIDES}
        attention = [
            layer(
                [source.query_in(sides[source.query_side]) for source in attended], list(self._members(ids, attended))
            )
            for attended, layer in zip(self._attended, self.attention, strict=True)
        ]
        candidate = torch.cat([sides["candidate"], *attention], dim=1) if attention else sides["candidate"]
        return sides["context"], candidate


class FirstOrder(FieldEmbedding):
    """A model's linear term: a weight for each id and each of a vector's floats, summed over the given sides.

    A list that shares another field's ids is left out: an ad in a user's history is not the ad on offer.
    """

    def __init__(self, encoder: Encoder, sides: tuple[Side, ...] = ("context", "candidate")) -> None:
        super().__init__(encoder, dim=1, init_std=0, attends=False)
        self._summed_inputs = [
            (spec.side, spec.name, spec.is_list)
            for spec in encoder.input_specs(sides)
            if not spec.fields[0].feature.shares
        ]
        self.tower = Tower(1, _MULTIPLICATIONS_PER_LOOKUP * len(encoder.schema.candidate))

    def forward(self, ids: IdTensors) -> Tensor:  # type: ignore[override]
        """Encoded ids -> (B,) logits."""
        sums: dict[Side, list[Tensor]] = {}
        for side, name, is_list in self._summed_inputs:
            sums.setdefault(side, []).append(self.embed_input(ids[name], is_list).sum(dim=(1, 2)))
        for side, parts in sums.items():
            parts += [projected[:, 0, 0] for _, projected in self._project(ids, side)]
        side_logits = [
            self.tower(sum_tensors(parts)) if side == "candidate" else sum_tensors(parts)
            for side, parts in sums.items()
        ]
        return sum_tensors(side_logits)
