"""CCPM, the Convolutional Click Prediction Model (Liu et al., CIKM 2015)."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, concat_sides
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense
from clickscore_training.models.base import NetworkConfig, NonEmptyWidths

# The positions that the last pooling keeps, as in the paper. More passes more on to the output layer, and widens it.
_FINAL_TOP_K = 3


class CCPM(InteractionNetwork):
    """Layers of maps = tanh(k-max pooling(conv(maps))) along the fields, then a linear output.

    Layer l of L keeps the k = (1 - (l / L)^(L - l)) * F largest values, and at least `_FINAL_TOP_K`. They stay in
    order of size, not of position, so that a near tie cannot make the score jump.
    """

    def __init__(self, shape: FieldShape, channels: Sequence[int], kernel: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, (kernel, 1)) for in_channels, out_channels in pairwise([1, *channels])
        )
        depth = len(channels)
        final_k = min(_FINAL_TOP_K, shape.num_fields)
        self.top_k = [
            max(final_k, int((1 - (layer / depth) ** (depth - layer)) * shape.num_fields))
            for layer in range(1, depth + 1)
        ]
        self._padding = 0, 0, (kernel - 1) // 2, kernel // 2
        self.head = Dense(channels[-1] * final_k * shape.dim, 1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        maps = concat_sides(context, candidate)[:, None]  # (B, channels, positions, D)
        for convolve, k in zip(self.layers, self.top_k, strict=True):
            convolved = convolve(nn.functional.pad(maps, self._padding))
            maps = convolved.mT.contiguous().topk(min(k, maps.shape[2])).values.tanh().mT
        logits: Tensor = self.head(maps.flatten(1))[:, 0]
        return logits


class CCPMConfig(NetworkConfig):
    """CCPM, with one convolution for each of `channels`. Each spans `kernel` fields."""

    size_keys = "dim or channels"

    channels: NonEmptyWidths = (8, 8)
    kernel: PositiveInt = 5

    def build_network(self, shape: FieldShape) -> nn.Module:
        return CCPM(shape, self.channels, self.kernel)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Footprint(activations=6 * shape.width * sum(self.channels))
