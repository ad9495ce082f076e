"""FGCNN's feature generation (Liu et al., WWW 2019, arXiv 1904.04447).

The embedded fields are an image with one channel, F positions high and D wide. Each round computes

    maps       = maxpool(tanh(BN(conv(maps))))      along the positions alone
    new fields = tanh(BN(dense(maps)))              the recombination, which sees all positions at once

On one embedding coordinate's (position, channel) values, such a convolution is a banded matrix. So it is one quick
matrix product, batch norm folds into it, and the positions that only context fields reach are computed once for a
slate. Those leading positions are `shared`, and the rest are `varying`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, concat_sides
from clickscore_training.layers.embedding import INIT_STD
from clickscore_training.layers.folding import FoldedWeights, FoldingModule
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.matmul import batched_matmul, matmul
from clickscore_training.layers.mlp import SplitLinear


@dataclass(frozen=True)
class RoundSpec:
    """The sizes of one round of convolution, pooling and recombination."""

    channels: int  # that the convolution gives
    kernel: int  # its height, in positions
    pool: int  # the pooling window's height, and its stride
    new_maps: int  # new fields for each pooled position


def _tanh(values: Tensor) -> Tensor:
    """Compute tanh, through the sigmoid unless exporting: `torch.tanh` is ten times slower on the CPU."""
    return values.tanh() if torch.compiler.is_exporting() else 2 * (2 * values).sigmoid() - 1


def _maximum(left: Tensor, right: Tensor) -> Tensor:
    """Take the elementwise maximum, through ReLU in training: `torch.maximum`'s gradient is several times slower."""
    return left + (right - left).relu() if left.requires_grad else torch.maximum(left, right)


class PooledConvolution(FoldingModule):
    """maxpool(tanh(BN(conv(maps)))), as matrix products.

    It reads `in_height` positions, of which the first `in_shared` depend on the context alone. `out_height` and
    `out_shared` say the same of its output.
    """

    # taps[k, i, o] is 1 where the convolution's output o reads input i through the kernel's entry k.
    taps: Tensor

    def __init__(self, in_shared: int, in_height: int, in_channels: int, out_channels: int, spec: RoundSpec) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.xavier_normal_(torch.empty(out_channels, in_channels, spec.kernel)))
        self.norm = nn.BatchNorm1d(out_channels)
        # An even kernel takes its extra padding at the end.
        entry = torch.arange(in_height)[:, None] - torch.arange(in_height) + (spec.kernel - 1) // 2
        self.register_buffer("taps", (entry == torch.arange(spec.kernel)[:, None, None]).float(), persistent=False)
        self.pool = spec.pool
        self.out_height = math.ceil(in_height / spec.pool)
        self.out_shared = max(0, in_shared - spec.kernel // 2) // spec.pool
        self._shared_inputs = in_shared * in_channels
        self._shared_outputs = self.out_shared * out_channels

    def folds(self) -> dict[str, Callable[[], FoldedWeights]]:
        return {"band": self._fold}

    def _fold(self, inputs: Tensor | None = None) -> FoldedWeights:
        """Build the banded matrix with batch norm folded in, cut into a part for each offset in a pooling window.

        Batch norm uses the statistics of `inputs`, (N, positions * channels), or without them its running ones.
        """
        band = torch.einsum("kio,mck->icom", self.taps, self.kernel).flatten(0, 1)  # (inputs, positions, out_channels)
        mean, variance = (
            (self.norm.running_mean, self.norm.running_var) if inputs is None else self._batch_statistics(band, inputs)
        )
        assert mean is not None and variance is not None
        scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
        fold = {"bias": (self.norm.bias - mean * scale).repeat(self.out_height)}
        for offset in range(self.pool):  # a last window that is short repeats its last position
            positions = (torch.arange(self.out_height) * self.pool + offset).clamp(max=band.shape[1] - 1)
            weights = (band[:, positions] * scale).flatten(1)
            shared, varying = weights[: self._shared_inputs], weights[self._shared_inputs :]
            fold |= {f"shared {offset}": shared, f"varying {offset}": varying[:, self._shared_outputs :]}
        return fold

    def _batch_statistics(self, band: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each output channel's mean and variance, and update batch norm's running ones.

        The convolution is linear, so they follow from the inputs' mean and covariance, without running it.
        """
        with torch.autocast(inputs.device.type, enabled=False):
            band, inputs = band.to(self.kernel.dtype), inputs.to(self.kernel.dtype)
            input_mean = inputs.mean(dim=0)
            centred = inputs - input_mean
            covariance = matmul(centred.T, centred) / len(inputs)
            means = torch.einsum("i,iom->om", input_mean, band)  # (positions, out_channels)
            variances = ((covariance @ band.flatten(1)).view_as(band) * band).sum(dim=0)
            statistics = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        self.norm.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        momentum = self.norm.momentum or 1 / float(self.norm.num_batches_tracked)  # type: ignore[arg-type]
        for running, current in zip((self.norm.running_mean, self.norm.running_var), statistics, strict=True):
            running.lerp_(current.detach(), momentum)  # type: ignore[union-attr]
        return statistics

    def forward(self, shared: Tensor, varying: Tensor) -> tuple[Tensor, Tensor]:
        """(1 or B, D, shared positions * channels) and (B, D, other positions * channels) -> the output, likewise."""
        if self.training:
            weights = self._fold(torch.cat([shared.expand(len(varying), -1, -1), varying], dim=2).flatten(0, 1))
        else:
            weights = self.get_fold("band")
        shared_by_offset, varying_by_offset = [], []
        for offset in range(self.pool):
            outputs = batched_matmul(varying, weights[f"varying {offset}"])
            if self._shared_inputs:
                from_shared = batched_matmul(shared, weights[f"shared {offset}"])
                shared_by_offset.append(from_shared[..., : self._shared_outputs])
                outputs = outputs + from_shared[..., self._shared_outputs :]
            varying_by_offset.append(outputs)
        # Adding the bias and tanh both keep the order of values, so they can follow the pooling.
        bias = weights["bias"]
        varying = _tanh(reduce(_maximum, varying_by_offset) + bias[self._shared_outputs :])
        if not self._shared_outputs:
            return varying.new_zeros(1, varying.shape[1], 0), varying
        return _tanh(reduce(_maximum, shared_by_offset) + bias[: self._shared_outputs]), varying


class Recombination(nn.Module):
    """tanh(BN(dense([shared | varying]))): the layer that gives a round's new fields."""

    def __init__(self, widths: tuple[int, int], out_features: int) -> None:
        super().__init__()
        self.dense = SplitLinear(widths, out_features, bias=False)
        self.norm = nn.BatchNorm1d(out_features)
        nn.init.constant_(self.norm.weight, INIT_STD)  # at unit size, new fields would drown the raw ones

    def forward(self, shared: Tensor | None, varying: Tensor) -> Tensor:
        """(1 or B, ...) and (B, ...), each flattened -> (B, out_features)."""
        return _tanh(self.norm(self.dense(shared, varying)))


def new_field_counts(num_fields: int, rounds: Sequence[RoundSpec]) -> list[int]:
    """The number of new fields that each round makes."""
    return [spec.new_maps * height for spec, height in zip(rounds, _heights(num_fields, rounds)[1:], strict=True)]


def _heights(num_fields: int, rounds: Sequence[RoundSpec]) -> list[int]:
    """The number of positions before the first round, and after each."""
    return list(accumulate(rounds, lambda height, spec: math.ceil(height / spec.pool), initial=num_fields))


class FeatureGeneration(nn.Module):
    """The paper's generator: rounds of `PooledConvolution`, each with a `Recombination`.

    Without `recombines`, an ablation, a convolution has `new_maps` channels, and its pooled maps are the new fields.
    """

    def __init__(self, shape: FieldShape, rounds: Sequence[RoundSpec], recombines: bool = True) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        self.recombinations = nn.ModuleList()
        self.num_new_fields = sum(new_field_counts(shape.num_fields, rounds))
        num_shared, height, in_channels = shape.num_context, shape.num_fields, 1
        for spec in rounds:
            channels = spec.channels if recombines else spec.new_maps
            convolution = PooledConvolution(num_shared, height, in_channels, channels, spec)
            self.convolutions.append(convolution)
            num_shared, height, in_channels = convolution.out_shared, convolution.out_height, channels
            if recombines:
                widths = FieldShape(num_shared * channels, (height - num_shared) * channels, shape.dim).side_widths
                self.recombinations.append(Recombination(widths, spec.new_maps * height * shape.dim))

    @staticmethod
    def footprint(shape: FieldShape, rounds: Sequence[RoundSpec], recombines: bool) -> Footprint:
        footprint = Footprint()
        in_channels = 1
        for spec, (height, out_height) in zip(rounds, pairwise(_heights(shape.num_fields, rounds)), strict=True):
            channels = spec.channels if recombines else spec.new_maps
            inputs, outputs = height * in_channels, height * channels
            # The taps, the band with its folded copies and their gradients, and the inputs' covariance.
            buffers = spec.kernel * height**2 + 8 * inputs * outputs + 2 * inputs**2
            footprint += Footprint(buffers=buffers, activations=shape.dim * (3 * inputs + 2 * outputs))
            if recombines:
                map_size = out_height * shape.dim
                footprint += Footprint.of_dense(channels * map_size, spec.new_maps * map_size)
            in_channels = channels
        return footprint

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B, num_new_fields, D)."""
        shared, varying = context.mT, candidate.mT
        generated = []
        for index, convolve in enumerate(self.convolutions):
            shared, varying = convolve(shared, varying)  # the next round reads these, not the recombined fields
            if self.recombinations:
                generated.append(self.recombinations[index](shared, varying).unflatten(1, (-1, candidate.shape[2])))
            else:
                generated.append(concat_sides(shared.mT, varying.mT))
        return torch.cat(generated, dim=1)


class DenseGeneration(nn.Module):
    """The paper's ablation with no convolution: as many new fields, each round's from a dense layer on the last's."""

    def __init__(self, shape: FieldShape, rounds: Sequence[RoundSpec]) -> None:
        super().__init__()
        counts = new_field_counts(shape.num_fields, rounds)
        self.num_new_fields = sum(counts)
        self.layers = nn.ModuleList()
        widths = shape.side_widths
        for count in counts:
            self.layers.append(Recombination(widths, count * shape.dim))
            widths = 0, count * shape.dim  # only the first layer reads the context

    @staticmethod
    def footprint(shape: FieldShape, rounds: Sequence[RoundSpec]) -> Footprint:
        counts = new_field_counts(shape.num_fields, rounds)
        return Footprint.of_dense(shape.width, *(count * shape.dim for count in counts))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B, num_new_fields, D)."""
        generated = [candidate]
        for layer in self.layers:
            generated.append(layer(context, generated[-1]))
        return torch.cat(generated[1:], dim=1).view(-1, self.num_new_fields, candidate.shape[2])
