"""CCPM (Liu et al., CIKM 2015): convolutions along the fields, each keeping its largest few values."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, InteractionNetwork, joined
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense
from clickscore_training.models.base import NetworkConfig, SomeWidths

_KEPT_AT_THE_END = 3


class Convolutions(InteractionNetwork):
    """Kept values are in order of size, so that a near tie cannot make the score jump."""

    def __init__(self, shape: FieldShape, channels: Sequence[int], kernel: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(before, maps, (kernel, 1)) for before, maps in pairwise([1, *channels]))
        depth, least = len(channels), min(_KEPT_AT_THE_END, shape.fields)
        self.kept = [
            max(least, int((1 - (level / depth) ** (depth - level)) * shape.fields)) for level in range(1, depth + 1)
        ]
        self._padding = 0, 0, (kernel - 1) // 2, kernel // 2
        self.head = Dense(channels[-1] * least * shape.dim, 1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        maps = joined(context, candidate)[:, None]
        for convolve, kept in zip(self.layers, self.kept, strict=True):
            convolved = convolve(nn.functional.pad(maps, self._padding))
            maps = convolved.mT.contiguous().topk(min(kept, maps.shape[2])).values.tanh().mT
        logits: Tensor = self.head(maps.flatten(1))[:, 0]
        return logits


class CCPMConfig(NetworkConfig):
    size_settings = "dim or channels"

    channels: SomeWidths = (8, 8)
    kernel: PositiveInt = 5

    def network(self, shape: FieldShape) -> nn.Module:
        return Convolutions(shape, self.channels, self.kernel)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Footprint(activations=6 * shape.width * sum(self.channels))
