"""FGCNN's feature generation: convolve along the fields, pool, and recombine into new fields.

A convolution along the fields is a banded matrix on one embedding coordinate's (field, channel)
values. In that form it is one quick matrix product, batch norm folds into it, and the positions
that only context fields reach are worked out once for a slate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, joined
from clickscore_training.layers.embedding import INIT_STD
from clickscore_training.layers.folding import Folded, Folding
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.matmul import batched_matmul, matmul
from clickscore_training.layers.mlp import SplitLinear


@dataclass(frozen=True)
class Round:
    channels: int
    kernel: int
    pool: int
    new_maps: int


def _tanh(values: Tensor) -> Tensor:
    """PyTorch's own is ten times slower on the CPU."""
    return values.tanh() if torch.compiler.is_exporting() else 2 * (2 * values).sigmoid() - 1


def _larger(one: Tensor, other: Tensor) -> Tensor:
    """The gradient of PyTorch's own is several times slower."""
    return one + (other - one).relu() if one.requires_grad else torch.maximum(one, other)


class PooledConvolution(Folding):
    """maxpool(tanh(BN(conv))), on a shared and a varying part: (1 or B, D, positions x channels) each."""

    taps: Tensor

    def __init__(self, shared: int, height: int, before: int, maps: int, settings: Round) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.xavier_normal_(torch.empty(maps, before, settings.kernel)))
        self.norm = nn.BatchNorm1d(maps)
        # taps[k, i, o]: output o reads input i through tap k. An even kernel takes its extra padding at the end.
        reach = torch.arange(height)[:, None] - torch.arange(height) + (settings.kernel - 1) // 2
        self.register_buffer("taps", (reach == torch.arange(settings.kernel)[:, None, None]).float(), persistent=False)
        self.height, self.pool = math.ceil(height / settings.pool), settings.pool
        self.shared = max(0, shared - settings.kernel // 2) // settings.pool
        self._shared_inputs, self._shared_outputs = shared * before, self.shared * maps

    def folds(self) -> dict[str, Callable[[], Folded]]:
        return {"band": self._fold}

    def _fold(self, inputs: Tensor | None = None) -> Folded:
        band = torch.einsum("kio,mck->icom", self.taps, self.kernel).flatten(0, 1)  # (inputs, positions, maps)
        mean, variance = (
            (self.norm.running_mean, self.norm.running_var) if inputs is None else self._measure(band, inputs)
        )
        assert mean is not None and variance is not None
        scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
        folded = {"bias": (self.norm.bias - mean * scale).repeat(self.height)}
        for member in range(self.pool):  # a last window that is short repeats its last position
            positions = (torch.arange(self.height) * self.pool + member).clamp(max=band.shape[1] - 1)
            weights = (band[:, positions] * scale).flatten(1)
            shared, varying = weights[: self._shared_inputs], weights[self._shared_inputs :]
            folded |= {f"shared {member}": shared, f"varying {member}": varying[:, self._shared_outputs :]}
        return folded

    def _measure(self, band: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Batch norm's statistics of the outputs, from the inputs' mean and covariance."""
        with torch.autocast(inputs.device.type, enabled=False):
            band, inputs = band.to(self.kernel.dtype), inputs.to(self.kernel.dtype)
            centred = inputs - (centre := inputs.mean(dim=0))
            covariance = matmul(centred.T, centred) / len(inputs)
            means = torch.einsum("i,iom->om", centre, band)
            variances = ((covariance @ band.flatten(1)).view_as(band) * band).sum(dim=0)
            measured = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        self.norm.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        share = self.norm.momentum or 1 / float(self.norm.num_batches_tracked)  # type: ignore[arg-type]
        for running, now in zip((self.norm.running_mean, self.norm.running_var), measured, strict=True):
            running.lerp_(now.detach(), share)  # type: ignore[union-attr]
        return measured

    def forward(self, shared: Tensor, varying: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            weights = self._fold(torch.cat([shared.expand(len(varying), -1, -1), varying], dim=2).flatten(0, 1))
        else:
            weights = self.folded("band")
        of_shared, of_varying = [], []
        for member in range(self.pool):
            own = batched_matmul(varying, weights[f"varying {member}"])
            if self._shared_inputs:
                reached = batched_matmul(shared, weights[f"shared {member}"])
                of_shared.append(reached[..., : self._shared_outputs])
                own = own + reached[..., self._shared_outputs :]
            of_varying.append(own)
        # Adding the bias and tanh both keep the order, so they can follow the pooling.
        bias = weights["bias"]
        varying = _tanh(reduce(_larger, of_varying) + bias[self._shared_outputs :])
        if not self._shared_outputs:
            return varying.new_zeros(1, varying.shape[1], 0), varying
        return _tanh(reduce(_larger, of_shared) + bias[: self._shared_outputs]), varying


class Mixing(nn.Module):
    """tanh(BN(dense)) on a shared and a varying part."""

    def __init__(self, widths: tuple[int, int], outputs: int) -> None:
        super().__init__()
        self.dense, self.norm = SplitLinear(widths, outputs, bias=False), nn.BatchNorm1d(outputs)
        nn.init.constant_(self.norm.weight, INIT_STD)  # at unit size, new fields would drown the raw ones

    def forward(self, shared: Tensor | None, varying: Tensor) -> Tensor:
        return _tanh(self.norm(self.dense(shared, varying)))


def new_fields(fields: int, rounds: Sequence[Round]) -> list[int]:
    """How many each round makes."""
    return [each.new_maps * height for each, height in zip(rounds, _heights(fields, rounds)[1:], strict=True)]


def _heights(fields: int, rounds: Sequence[Round]) -> list[int]:
    """The number of positions before the first round, and after each."""
    return list(accumulate(rounds, lambda height, each: math.ceil(height / each.pool), initial=fields))


class FeatureGeneration(nn.Module):
    def __init__(self, shape: FieldShape, rounds: Sequence[Round], recombines: bool = True) -> None:
        super().__init__()
        self.convolutions, self.recombinations = nn.ModuleList(), nn.ModuleList()
        self.new_fields, shared, height, before = 0, shape.context, shape.fields, 1
        for each in rounds:
            maps = each.channels if recombines else each.new_maps
            self.convolutions.append(convolution := PooledConvolution(shared, height, before, maps, each))
            shared, height, before = convolution.shared, convolution.height, maps
            if recombines:
                widths = FieldShape(shared * maps, (height - shared) * maps, shape.dim).flat
                self.recombinations.append(Mixing(widths, each.new_maps * height * shape.dim))
            self.new_fields += each.new_maps * height

    @staticmethod
    def footprint(shape: FieldShape, rounds: Sequence[Round], recombines: bool) -> Footprint:
        footprint, before = Footprint(), 1
        for each, (height, pooled) in zip(rounds, pairwise(_heights(shape.fields, rounds)), strict=True):
            maps = each.channels if recombines else each.new_maps
            inputs, outputs = height * before, height * maps
            # The taps, the band with its folded copies and their gradients, and the inputs' covariance.
            buffers = each.kernel * height**2 + 8 * inputs * outputs + 2 * inputs**2
            footprint += Footprint(buffers=buffers, activations=shape.dim * (3 * inputs + 2 * outputs))
            if recombines:
                footprint += Footprint.of_dense(pooled * maps * shape.dim, each.new_maps * pooled * shape.dim)
            before = maps
        return footprint

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B, new fields, D)."""
        shared, varying, generated = context.mT, candidate.mT, []
        for level, convolve in enumerate(self.convolutions):
            shared, varying = convolve(shared, varying)  # the next round reads these, not the recombined fields
            if self.recombinations:
                generated.append(self.recombinations[level](shared, varying).unflatten(1, (-1, candidate.shape[2])))
            else:
                generated.append(joined(shared.mT, varying.mT))
        return torch.cat(generated, dim=1)


class DenseGeneration(nn.Module):
    """The paper's ablation: as many new fields, each round's from one dense layer."""

    def __init__(self, shape: FieldShape, rounds: Sequence[Round]) -> None:
        super().__init__()
        self.layers, self.new_fields = nn.ModuleList(), 0
        widths = shape.flat
        for count in new_fields(shape.fields, rounds):
            self.layers.append(Mixing(widths, count * shape.dim))
            self.new_fields, widths = self.new_fields + count, (0, count * shape.dim)

    @staticmethod
    def footprint(shape: FieldShape, rounds: Sequence[Round]) -> Footprint:
        return Footprint.of_dense(shape.width, *(count * shape.dim for count in new_fields(shape.fields, rounds)))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        generated = [candidate]
        for layer in self.layers:
            generated.append(layer(context, generated[-1]))
        return torch.cat(generated[1:], dim=1).view(-1, self.new_fields, candidate.shape[2])
