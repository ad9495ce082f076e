"""Products of every two fields, for factorisation machines and product-based networks.

Pairs (i, j) with i < j are ordered by j and then by i. So those within the context come first, and a slate computes
them once.
"""

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, concat_sides, field_sum
from clickscore_training.layers.footprint import Footprint

# The memory, in float32 values, of a pair's int64 index and of the indices that it is computed from.
_VALUES_PER_PAIR_INDEX = 12


class InnerProducts(nn.Module):
    """<e_i, e_j> for all i < j, in two parts whose sizes are `widths`."""

    within: Tensor  # the context's pairs, as indices into the flattened (Fc, Fc) products
    across: Tensor  # the pairs with a candidate field, as indices into the flattened (Fa, F) products

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        j, i = torch.tril_indices(shape.num_fields, shape.num_fields, -1)
        in_context = j < shape.num_context
        self.register_buffer("within", (j * shape.num_context + i)[in_context], persistent=False)
        self.register_buffer("across", ((j - shape.num_context) * shape.num_fields + i)[~in_context], persistent=False)
        self.widths = len(self.within), len(self.across)

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        return Footprint(buffers=_VALUES_PER_PAIR_INDEX * shape.num_pairs, activations=2 * shape.num_fields**2)

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """(1 or B, Fc, D) and (B, Fa, D) -> (1 or B, pairs within the context) and (B, the other pairs)."""
        return (
            _select_products(context, context, self.within),
            _select_products(candidate, concat_sides(context, candidate), self.across),
        )


def _select_products(left: Tensor, right: Tensor, indices: Tensor) -> Tensor:
    """Pick from all the inner products of (B, m, D) with (B, n, D), flattened: -> (B, len(indices))."""
    if not len(indices):
        return left.new_zeros(left.shape[0], 0)
    is_exporting = torch.compiler.is_exporting()
    products = (left @ (right.mT if is_exporting else right.mT.contiguous())).flatten(1)
    # `gather` is several times quicker than `index_select`, in PyTorch and in ONNX Runtime.
    return products.gather(1, (indices.int() if is_exporting else indices).expand(left.shape[0], -1))


class Pairs(nn.Module):
    """Gathers e_i and e_j for all i < j.

    `groups` holds the slices of the `count` pairs that lie within the context and that do not, less an empty one.
    """

    field_indices: Tensor  # (2, count): each pair's i and j

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        field_indices = torch.tril_indices(shape.num_fields, shape.num_fields, -1).flip(0)
        self.register_buffer("field_indices", field_indices, persistent=False)
        self.count = shape.num_pairs
        self._num_within = shape.num_context * (shape.num_context - 1) // 2
        groups = slice(0, self._num_within), slice(self._num_within, self.count)
        self.groups = [group for group in groups if group.stop > group.start]

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        return Footprint(buffers=_VALUES_PER_PAIR_INDEX * shape.num_pairs, activations=8 * shape.num_pairs * shape.dim)

    def forward(self, context: Tensor, candidate: Tensor) -> list[tuple[Tensor, Tensor]]:
        """(1 or B, Fc, D) and (B, Fa, D) -> for each of `groups`, e_i and e_j as (1 or B, its pairs, D)."""
        sources = [
            context if group.stop <= self._num_within else concat_sides(context, candidate) for group in self.groups
        ]
        return [
            (source.index_select(1, self.field_indices[0, group]), source.index_select(1, self.field_indices[1, group]))
            for source, group in zip(sources, self.groups, strict=True)
        ]


def pair_sum(context: Tensor, candidate: Tensor) -> Tensor:
    """Sum e_i * e_j over all i < j, in time linear in F: (1 or B, Fc, D) and (B, Fa, D) -> (B, D).

    The sum equals ((sum_i e_i)^2 - sum_i e_i^2) / 2 (Rendle, ICDM 2010).
    """
    return (field_sum(context, candidate).square() - field_sum(context.square(), candidate.square())) / 2
