"""Deep & Cross networks: DCN and DCNv2."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, concat_sides
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense, SplitLinear
from clickscore_training.models.base import DeepConfig, LogitSum


class VectorCrossNet(InteractionNetwork):
    """DCN's cross network: x_{l+1} = x_0 * <x_l, w_l> + b_l + x_l, then a linear output.

    No x_l is ever formed. Each is multiple_l * x_0 + offset_l, where offset_l is the sum of the biases before it:

        product_l      = <x_l, w_l> = multiple_l * <x_0, w_l> + <offset_l, w_l>
        multiple_{l+1} = multiple_l + product_l

    So a row needs only its products with the w_l. The output's weights act as a last w_l, whose product is the logit.
    """

    def __init__(self, shape: FieldShape, num_layers: int) -> None:
        super().__init__()
        self.vectors = SplitLinear(shape.side_widths, num_layers + 1, bias=False)  # each w_l, then the output's weights
        self.biases = nn.Parameter(torch.zeros(num_layers, shape.width))
        self._context_width = shape.side_widths[0]

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        x0_products = self.vectors(context, candidate).unbind(dim=1)  # <x_0, w_l>, each (B,)
        offsets = self.biases.cumsum(dim=0)  # from offset_1 on
        offset_products = self.vectors(offsets[:, : self._context_width], offsets[:, self._context_width :])
        multiple = 1
        product = x0_products[0]
        for layer in range(len(self.biases)):
            multiple = multiple + product
            product = multiple * x0_products[layer + 1] + offset_products[layer, layer + 1]
        logits: Tensor = product
        return logits


class DCNConfig(DeepConfig):
    """DCN (Wang et al., ADKDD 2017): logit = `VectorCrossNet` + MLP(x_0)."""

    cross_layers: PositiveInt = 3

    def build_network(self, shape: FieldShape) -> nn.Module:
        return LogitSum(crosses=VectorCrossNet(shape, self.cross_layers), mlp=self.build_mlp(shape.side_widths))


class MatrixCrossNet(InteractionNetwork):
    """DCNv2's cross network: x_{l+1} = x_0 * (W_l x_l + b_l) + x_l, and then `top`, which gives the logit.

    `first` and `later` hold the W_l. With a `rank`, they project down to it, and `widening` projects back.
    """

    def __init__(self, shape: FieldShape, num_layers: int, rank: int | None, top: nn.Module) -> None:
        super().__init__()
        width = shape.width
        self.first = SplitLinear(shape.side_widths, rank or width, bias=not rank)
        self.later = nn.ModuleList(Dense(width, rank or width, bias=not rank) for _ in range(num_layers - 1))
        self.widening = nn.ModuleList(Dense(rank, width) if rank else nn.Identity() for _ in range(num_layers))
        self.top = top

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        x = x_0 = concat_sides(context, candidate).flatten(1)
        for layer, widen in enumerate(self.widening):
            x = x_0 * widen(self.later[layer - 1](x) if layer else self.first(context, candidate)) + x
        logits: Tensor = self.top(None, x)
        return logits.flatten()


class DCNv2Config(DeepConfig):
    """DCNv2 (Wang et al., WWW 2021): logit = `MatrixCrossNet` + MLP(x_0), or if `stacked`, an MLP on the last x_l."""

    size_keys = "dim or rank"

    cross_layers: PositiveInt = 2
    rank: PositiveInt | None = None  # of each W_l; None is full rank
    stacked: bool = False  # the MLP on top of the crosses, not beside them

    def build_network(self, shape: FieldShape) -> nn.Module:
        output_widths = 0, shape.width
        if self.stacked:
            return MatrixCrossNet(shape, self.cross_layers, self.rank, self.build_mlp(output_widths))
        crosses = MatrixCrossNet(shape, self.cross_layers, self.rank, SplitLinear(output_widths, 1, bias=False))
        return LogitSum(crosses=crosses, mlp=self.build_mlp(shape.side_widths))

    def network_footprint(self, shape: FieldShape) -> Footprint:
        layer_widths = [self.rank, shape.width] if self.rank else [shape.width]
        return Footprint.of_dense(shape.width, *layer_widths * self.cross_layers) + self.mlp_footprint(shape.width)
