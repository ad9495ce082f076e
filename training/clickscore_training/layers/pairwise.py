"""Products of every two fields."""

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, field_sum, joined
from clickscore_training.layers.footprint import Footprint

_VALUES_PER_PAIR_INDEX = 12  # in int64, with what it is worked out from


class InnerProducts(nn.Module):
    """<e_a, e_b> for all a < b: first the pairs within the context, then those with a candidate field."""

    within: Tensor
    across: Tensor

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        later, earlier = torch.tril_indices(shape.fields, shape.fields, -1)
        shared = later < shape.context
        self.register_buffer("within", (later * shape.context + earlier)[shared], persistent=False)
        self.register_buffer("across", ((later - shape.context) * shape.fields + earlier)[~shared], persistent=False)
        self.widths = len(self.within), len(self.across)

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        return Footprint(buffers=_VALUES_PER_PAIR_INDEX * shape.pairs, activations=2 * shape.fields**2)

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """-> (1 or B, pairs within the context) and (B, the other pairs)."""
        return (
            _chosen_products(context, context, self.within),
            _chosen_products(candidate, joined(context, candidate), self.across),
        )


def _chosen_products(left: Tensor, right: Tensor, chosen: Tensor) -> Tensor:
    if not len(chosen):
        return left.new_zeros(left.shape[0], 0)
    # `gather` is several times quicker than `index_select`, in PyTorch and in ONNX Runtime.
    is_exporting = torch.compiler.is_exporting()
    products = (left @ (right.mT if is_exporting else right.mT.contiguous())).flatten(1)
    return products.gather(1, (chosen.int() if is_exporting else chosen).expand(left.shape[0], -1))


class Pairs(nn.Module):
    """The two vectors of each pair, in the order and the two groups of InnerProducts."""

    members: Tensor

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.register_buffer("members", torch.tril_indices(shape.fields, shape.fields, -1).flip(0), persistent=False)
        within = shape.context * (shape.context - 1) // 2
        self.count = self.members.shape[1]
        self.groups = [group for group in (slice(0, within), slice(within, self.count)) if group.stop > group.start]
        self._within = within

    @staticmethod
    def footprint(shape: FieldShape) -> Footprint:
        return Footprint(buffers=_VALUES_PER_PAIR_INDEX * shape.pairs, activations=8 * shape.pairs * shape.dim)

    def forward(self, context: Tensor, candidate: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each of `groups`, two (1 or B, its pairs, D) tensors."""
        sources = [context if group.stop <= self._within else joined(context, candidate) for group in self.groups]
        return [
            (source.index_select(1, self.members[0, group]), source.index_select(1, self.members[1, group]))
            for source, group in zip(sources, self.groups, strict=True)
        ]


def pair_sum(context: Tensor, candidate: Tensor) -> Tensor:
    """The sum of e_a * e_b over all a < b, in time linear in the fields: -> (B, D)."""
    return (field_sum(context, candidate).square() - field_sum(context.square(), candidate.square())) / 2
