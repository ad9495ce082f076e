"""Product-based networks (Qu et al., TOIS 2018, arXiv 1807.00311): an MLP on the fields and their products."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, field_sum
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.pairwise import InnerProducts, Pairs
from clickscore_training.models.base import DeepConfig


class OuterProduct(nn.Module):
    """s s^T, where s is the sum of the fields, stands for all pairs' outer products."""

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.widths = 0, shape.dim**2

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        summed = field_sum(context, candidate)
        return context.new_zeros(context.shape[0], 0), (summed[:, :, None] * summed[:, None]).flatten(1)


class PairNetworks(nn.Module):
    """A small network of its own for each pair, on [e_a | e_b | e_a * e_b]."""

    def __init__(self, shape: FieldShape, hidden: int, outputs: int) -> None:
        super().__init__()
        self.pairs = Pairs(shape)
        count, within = self.pairs.count, InnerProducts(shape).widths[0]
        self.inner = nn.Parameter(torch.randn(count, 3 * shape.dim, hidden) * (2 / (3 * shape.dim + hidden)) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(count, 1, hidden))
        self.outer = nn.Parameter(torch.randn(count, hidden, outputs) * (2 / (hidden + outputs)) ** 0.5)
        self.widths = within * outputs, (count - within) * outputs

    def forward(self, context: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [context.new_zeros(context.shape[0], 0)]
        for group, (first, second) in zip(self.pairs.groups, self.pairs(context, candidate), strict=True):
            inputs = torch.cat([first, second, first * second], dim=2).transpose(0, 1)  # (pairs, 1 or B, 3 D)
            hidden = (inputs @ self.inner[group] + self.bias[group]).relu()
            outputs.append((hidden @ self.outer[group]).transpose(0, 1).flatten(1))
        return outputs[-2], outputs[-1]


class ProductNetwork(InteractionNetwork):
    def __init__(
        self, shape: FieldShape, products: InnerProducts | OuterProduct | PairNetworks, settings: DeepConfig
    ) -> None:
        super().__init__()
        self.products = products
        self.mlp = settings.build_mlp((shape.flat[0] + products.widths[0], shape.flat[1] + products.widths[1]))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        sides = [
            torch.cat([fields.flatten(1), products], dim=1) if products.shape[1] else fields
            for fields, products in zip((context, candidate), self.products(context, candidate), strict=True)
        ]
        logits: Tensor = self.mlp(*sides)
        return logits


class IPNNConfig(DeepConfig):
    def network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, InnerProducts(shape), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return InnerProducts.footprint(shape) + self.mlp_footprint(shape.width + shape.pairs)


class OPNNConfig(DeepConfig):
    def network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, OuterProduct(shape), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.width + shape.dim**2)


class PINConfig(DeepConfig):
    least_fields = 2

    pair_hidden: PositiveInt = 8
    pair_outputs: PositiveInt = 1

    def network(self, shape: FieldShape) -> nn.Module:
        return ProductNetwork(shape, PairNetworks(shape, self.pair_hidden, self.pair_outputs), self)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        one = Footprint.of_dense(3 * shape.dim, self.pair_hidden, self.pair_outputs)
        networks = Footprint(shape.pairs * one.weights, activations=shape.pairs * one.activations)
        return Pairs.footprint(shape) + networks + self.mlp_footprint(shape.width + shape.pairs * self.pair_outputs)
