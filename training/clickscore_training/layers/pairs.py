"""Products of every two fields."""

import torch
from torch import Tensor, nn

from clickscore_training.layers.fields import Shape, joined


class InnerProducts(nn.Module):
    """<e_a, e_b> for all a < b: first the pairs within the context, then those with a candidate field."""

    within: Tensor
    across: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        later, earlier = torch.tril_indices(shape.fields, shape.fields, -1)
        shared = later < shape.context
        self.register_buffer("within", (later * shape.context + earlier)[shared], persistent=False)
        self.register_buffer("across", ((later - shape.context) * shape.fields + earlier)[~shared], persistent=False)
        self.widths = len(self.within), len(self.across)

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """-> (1 or B, pairs within the context) and (B, the other pairs)."""
        return (
            _chosen_products(context, context, self.within),
            _chosen_products(candidate, joined(context, candidate), self.across),
        )


def _chosen_products(left: Tensor, right: Tensor, chosen: Tensor) -> Tensor:
    if not len(chosen):
        return left.new_zeros(left.shape[0], 0)
    return (left @ right.mT).flatten(1).index_select(1, chosen)
