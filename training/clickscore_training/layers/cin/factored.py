"""The CIN for many fields, with no product of every two of them.

A map is sum_i X_i (W_i . x), where X is the layer before. Taking the sum in brackets first holds H F values for
each embedding coordinate, where the monomials or the definition's outer product hold about F^2.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clickscore_training.layers.base import joined
from clickscore_training.layers.folding import Folded
from clickscore_training.layers.matmul import batched_matmul


def factored_weights(kernels: Sequence[Tensor], shared: int) -> Folded:
    """From (H', H, F) kernels. The terms within the first `shared` fields are set apart, to be worked out once."""
    first, weights = kernels[0], {}
    if shared:
        weights["within"] = first[:, :shared, :shared]
        across = first[:, shared:, :shared] + first[:, :shared, shared:].mT
        first = torch.cat([across, first[:, shared:, shared:]], dim=2)
    for layer, kernel in enumerate([first, *kernels[1:]]):
        if shared:
            weights[f"shared {layer}"], kernel = kernel[..., :shared], kernel[..., shared:]
        weights[f"varying {layer}"] = kernel
    return {name: kernel.flatten(0, 1).T for name, kernel in weights.items()}  # (fields, H' H)


def factored_maps(
    weights: Folded, depth: int, context: Tensor, candidate: Tensor, activation: Callable[[Tensor], Tensor] | None
) -> list[Tensor]:
    """(1 or B, Fc, D) and (B, Fa, D) -> each layer's maps, (B, D, H)."""
    has_shared = "within" in weights
    shared, varying = context.mT, (candidate if has_shared else joined(context, candidate)).mT
    layers = [varying]
    for layer in range(depth):
        inner = batched_matmul(varying, weights[f"varying {layer}"])
        if has_shared:
            inner = inner + batched_matmul(shared, weights[f"shared {layer}"])
        maps = _contracted(inner, layers[-1])
        if has_shared and not layer:
            maps = maps + _contracted(batched_matmul(shared, weights["within"]), shared)
        layers.append(activation(maps) if activation else maps)
    return layers[1:]


def _contracted(inner: Tensor, before: Tensor) -> Tensor:
    """(B, D, H' H) and (B, D, H) -> (B, D, H')."""
    maps: Tensor = before[:, :, None] @ inner.unflatten(2, (-1, before.shape[2])).mT
    return maps[:, :, 0]
