"""FGCNN's feature generation: convolve along the fields, pool, and recombine into new fields."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from clickscore_training.layers.fields import Shape
from clickscore_training.layers.mlp import Dense


class FeatureGeneration(nn.Module):
    def __init__(
        self,
        shape: Shape,
        channels: Sequence[int],
        kernels: Sequence[int],
        pools: Sequence[int],
        new_maps: Sequence[int],
    ) -> None:
        super().__init__()
        self.convolutions, self.recombinations = nn.ModuleList(), nn.ModuleList()
        self.new_fields, height, before = 0, shape.fields, 1
        for maps, kernel, pool, new in zip(channels, kernels, pools, new_maps, strict=True):
            height = math.ceil(height / pool)
            self.convolutions.append(_convolution(before, maps, kernel, pool))
            self.recombinations.append(
                nn.Sequential(
                    nn.Flatten(),
                    Dense(maps * height * shape.dim, new * height * shape.dim, bias=False),  # batch norm adds one
                    nn.BatchNorm1d(new * height * shape.dim),
                    nn.Tanh(),
                    nn.Unflatten(1, (new * height, shape.dim)),
                )
            )
            self.new_fields, before = self.new_fields + new * height, maps

    def forward(self, fields: Tensor) -> Tensor:
        """(B, F, D) -> (B, new fields, D)."""
        # Channels last: PyTorch pools and convolves several times faster in that layout.
        maps, generated = fields[..., None].permute(0, 3, 1, 2), []
        for convolve, recombine in zip(self.convolutions, self.recombinations, strict=True):
            maps = convolve(maps)  # the next round reads these maps, not the recombined fields
            generated.append(recombine(maps))
        return torch.cat(generated, dim=1)


def _convolution(before: int, maps: int, kernel: int, pool: int) -> nn.Module:
    """tanh rises, so pooling before it gives the same values for a fraction of the work."""
    convolution = nn.Conv2d(before, maps, (kernel, 1), padding=((kernel - 1) // 2, 0), bias=False)
    nn.init.xavier_normal_(convolution.weight)
    return nn.Sequential(
        nn.Identity() if kernel % 2 else nn.ZeroPad2d((0, 0, 0, 1)),
        convolution,
        nn.BatchNorm2d(maps),
        nn.MaxPool2d((pool, 1), ceil_mode=True),
        nn.Tanh(),
    )
