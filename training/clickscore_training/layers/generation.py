"""FGCNN's feature generation: convolve along the fields, pool, and recombine into new fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from clickscore_training.layers.fields import Shape
from clickscore_training.layers.mlp import Dense


@dataclass(frozen=True)
class Round:
    channels: int
    kernel: int
    pool: int
    new_maps: int


class FeatureGeneration(nn.Module):
    """Each round has a step, which feeds the next round, and an output, which gives its new fields."""

    def __init__(self, shape: Shape, rounds: Sequence[Round], convolves: bool = True, recombines: bool = True) -> None:
        super().__init__()
        self.steps, self.outputs = nn.ModuleList(), nn.ModuleList()
        heights = list(accumulate(rounds, lambda height, each: math.ceil(height / each.pool), initial=shape.fields))
        self.new_fields, before = 0, 1
        for each, height_before, height in zip(rounds, heights, heights[1:], strict=False):
            maps = each.channels if convolves and recombines else each.new_maps
            widths = [count * shape.dim for count in (before * height_before, maps * height, each.new_maps * height)]
            self.steps.append(_convolution(before, maps, each) if convolves else _mixing(*widths[:2]))
            mixed = _mixing(*widths[1:]) if convolves and recombines else nn.Flatten()
            self.outputs.append(nn.Sequential(mixed, nn.Unflatten(1, (each.new_maps * height, shape.dim))))
            self.new_fields, before = self.new_fields + each.new_maps * height, maps

    def forward(self, fields: Tensor) -> Tensor:
        """(B, F, D) -> (B, new fields, D)."""
        # Channels last: PyTorch pools and convolves several times faster in that layout.
        maps, generated = fields[..., None].permute(0, 3, 1, 2), []
        for step, output in zip(self.steps, self.outputs, strict=True):
            maps = step(maps)
            generated.append(output(maps))
        return torch.cat(generated, dim=1)


def along_fields(before: int, maps: int, kernel: int, bias: bool) -> nn.Module:
    """A convolution that keeps the height; an even kernel takes its extra padding at the end."""
    convolution = nn.Conv2d(before, maps, (kernel, 1), padding=((kernel - 1) // 2, 0), bias=bias)
    nn.init.xavier_normal_(convolution.weight)
    return nn.Sequential(nn.Identity() if kernel % 2 else nn.ZeroPad2d((0, 0, 0, 1)), convolution)


def _convolution(before: int, maps: int, settings: Round) -> nn.Module:
    """tanh rises, so pooling before it gives the same values for a fraction of the work."""
    return nn.Sequential(
        along_fields(before, maps, settings.kernel, bias=False),  # batch norm adds one
        nn.BatchNorm2d(maps),
        nn.MaxPool2d((settings.pool, 1), ceil_mode=True),
        nn.Tanh(),
    )


def _mixing(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), Dense(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.Tanh())
