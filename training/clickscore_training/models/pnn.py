"""Product-based networks (Qu et al., TOIS 2018, arXiv 1807.00311): an MLP on the fields and their products."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, field_sum
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.pairwise import InnerProducts, Pairs
from clickscore_training.models.base import DeepConfig


class OuterProduct(nn.Module):
    """The outer product of s = sum_i e_i with itself, which is the sum of all pairs' outer products."""

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.widths = 0, shape.dim**2

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """(1 or B, Fc, D) and (B, Fa, D) -> (1 or B, 0) and (B, D * D)."""
        s = field_sum(context, candidate)
        return context.new_zeros(context.shape[0], 0), (s[:, :, None] * s[:, None]).flatten(1)


class PairNetworks(nn.Module):
    """A small network for each pair i < j, with its own weights: outer(relu(inner([e_i | e_j | e_i * e_j]) + bias))."""

    def __init__(self, shape: FieldShape, hidden: int, outputs: int) -> None:
        super().__init__()
        self.pairs = Pairs(shape)
        count = self.pairs.count
        num_within = InnerProducts(shape).widths[0]  # the pairs within the context
        self.inner = nn.Parameter(torch.randn(count, 3 * shape.dim, hidden) * (2 / (3 * shape.dim + hidden)) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(count, 1, hidden))
        self.outer = nn.Parameter(torch.randn(count, hidden, outputs) * (2 / (hidden + outputs)) ** 0.5)
        self.widths = num_within * outputs, (count - num_within) * outputs

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        """(1 or B, Fc, D) and (B, Fa, D) -> (1 or B, widths[0]) and (B, widths[1])."""
        outputs = [context.new_zeros(context.shape[0], 0)]  # the context's part, if it has no pairs
        for group, (first, second) in zip(self.pairs.groups, self.pairs(context, candidate), strict=True):
            inputs = torch.cat([first, second, first * second], dim=2).transpose(0, 1)  # (pairs, 1 or B, 3 D)
            hidden = (inputs @ self.inner[group] + self.bias[group]).relu()
            outputs.append((hidden @ self.outer[group]).transpose(0, 1).flatten(1))
        return outputs[-2], outputs[-1]


class ProductNetwork(InteractionNetwork):
    """An MLP on [context | its products | candidate | the other products].

    `products` returns those two parts, and gives their sizes as `widths`.
    """

    def __init__(
        self, shape: FieldShape, products: InnerProducts | OuterProduct | PairNetworks, config: DeepConfig
    ) -> None:
        super().__init__()
        self.products = products
        context_width, candidate_width = shape.side_widths
        self.mlp = config.build_mlp((context_width + products.widths[0], candidate_width + products.widths[1]))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        sides = [
            torch.cat([fields.flatten(1), products], dim=1) if products.shape[1] else fields
            for fields, products in zip((context, candidate), self.products(context, candidate), strict=True)
        ]
        logits: Tensor = self.mlp(*sides)
        return logits


class IPNNConfig(DeepConfig):
    """Inner-product network: logit = MLP([x_0 | <e_i, e_j> for all i < j])."""

    def build_network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, InnerProducts(shape), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return InnerProducts.footprint(shape) + self.mlp_footprint(shape.width + shape.num_pairs)


class OPNNConfig(DeepConfig):
    """Outer-product network: logit = MLP([x_0 | `OuterProduct`])."""

    def build_network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, OuterProduct(shape), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.width + shape.dim**2)


class PINConfig(DeepConfig):
    """Product-network in network: logit = MLP([x_0 | `PairNetworks`]). The `pair_` keys size each pair's network."""

    min_fields = 2

    pair_hidden: PositiveInt = 8
    pair_outputs: PositiveInt = 1

    def build_network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, PairNetworks(shape, self.pair_hidden, self.pair_outputs), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        per_pair = Footprint.of_dense(3 * shape.dim, self.pair_hidden, self.pair_outputs)
        networks = Footprint(shape.num_pairs * per_pair.weights, activations=shape.num_pairs * per_pair.activations)
        return Pairs.footprint(shape) + networks + self.mlp_footprint(shape.width + shape.num_pairs * self.pair_outputs)
