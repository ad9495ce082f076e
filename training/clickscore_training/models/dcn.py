"""Cross networks beside an MLP: DCN (Wang et al., ADKDD 2017) and DCNv2 (Wang et al., WWW 2021)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, joined
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense, SplitLinear
from clickscore_training.models.base import DeepConfig, Sum


class VectorCrosses(InteractionNetwork):
    """x_{l+1} = x_0 <x_l, w_l> + b_l + x_l, and a linear output.

    Each x_l is a multiple of x_0 plus the sum of the biases so far, so a row needs only its products with the w_l.
    """

    def __init__(self, shape: FieldShape, layers: int) -> None:
        super().__init__()
        self.vectors = SplitLinear(shape.flat, layers + 1, bias=False)  # each w_l, then the output's weights
        self.biases = nn.Parameter(torch.zeros(layers, sum(shape.flat)))
        self._split = shape.flat[0]

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        of_row = self.vectors(context, candidate).unbind(dim=1)
        offsets = self.biases.cumsum(dim=0)
        of_offsets = self.vectors(offsets[:, : self._split], offsets[:, self._split :])
        multiple, product = 1, of_row[0]
        for layer in range(len(self.biases)):
            multiple = multiple + product
            product = multiple * of_row[layer + 1] + of_offsets[layer, layer + 1]
        logits: Tensor = product
        return logits


class DCNConfig(DeepConfig):
    cross_layers: PositiveInt = 3

    def network(self, shape: FieldShape) -> nn.Module:
        return Sum(crosses=VectorCrosses(shape, self.cross_layers), mlp=self.build_mlp(shape.flat))


class MatrixCrosses(InteractionNetwork):
    """x_{l+1} = x_0 * (W_l x_l + b_l) + x_l, with W_l full or of low rank, and then `top`."""

    def __init__(self, shape: FieldShape, layers: int, rank: int | None, top: nn.Module) -> None:
        super().__init__()
        width = sum(shape.flat)
        self.first = SplitLinear(shape.flat, rank or width, bias=not rank)
        self.later = nn.ModuleList(Dense(width, rank or width, bias=not rank) for _ in range(layers - 1))
        self.widening = nn.ModuleList(Dense(rank, width) if rank else nn.Identity() for _ in range(layers))
        self.top = top

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        x = start = joined(context, candidate).flatten(1)
        for layer, widen in enumerate(self.widening):
            x = start * widen(self.later[layer - 1](x) if layer else self.first(context, candidate)) + x
        logits: Tensor = self.top(None, x)
        return logits.flatten()


class DCNv2Config(DeepConfig):
    size_settings = "dim or rank"

    cross_layers: PositiveInt = 2
    rank: PositiveInt | None = None
    stacked: bool = False  # the MLP on top of the crosses, not beside them

    def network(self, shape: FieldShape) -> nn.Module:
        crossed = 0, sum(shape.flat)
        if self.stacked:
            return MatrixCrosses(shape, self.cross_layers, self.rank, self.build_mlp(crossed))
        crosses = MatrixCrosses(shape, self.cross_layers, self.rank, SplitLinear(crossed, 1, bias=False))
        return Sum(crosses=crosses, mlp=self.build_mlp(shape.flat))

    def network_footprint(self, shape: FieldShape) -> Footprint:
        layer = [self.rank, shape.width] if self.rank else [shape.width]
        return Footprint.of_dense(shape.width, *layer * self.cross_layers) + self.mlp_footprint(shape.width)
