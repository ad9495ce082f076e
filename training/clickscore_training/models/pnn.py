"""Product-based networks (Qu et al., ICDM 2016, arXiv 1611.00144): an MLP on fields and their products."""

import torch
from torch import Tensor

from clickscore_training.layers.fields import Network, Shape
from clickscore_training.layers.pairs import InnerProducts
from clickscore_training.models.base import DeepSettings


class ProductNetwork(Network):
    def __init__(self, shape: Shape, products: InnerProducts, settings: DeepSettings) -> None:
        super().__init__()
        self.products = products
        self.mlp = settings.build_mlp((shape.flat[0] + products.widths[0], shape.flat[1] + products.widths[1]))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        within, across = self.products(context, candidate)
        logits: Tensor = self.mlp(
            torch.cat([context.flatten(1), within], dim=1), torch.cat([candidate.flatten(1), across], dim=1)
        )
        return logits


class IPNN(DeepSettings):
    def network(self, shape: Shape) -> Network:
        return ProductNetwork(shape, InnerProducts(shape), self)
