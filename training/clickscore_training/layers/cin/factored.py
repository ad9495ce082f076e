"""Step 6: the CIN for many fields, without forming the product of every two of them.

Take the paper's sum over the fields j first:

    inner[h, i] = kernel_k[h, i] . x                        (H_k, H_{k-1})
    maps_k[h]   = sum_i maps_{k-1}[i] * inner[h, i]         (H_k,)

The first layer then holds H_1 * F values a coordinate, where the monomials or the paper's outer product hold about
F^2, so this saves memory where there are more fields than maps. An activation can still follow each layer. Without one,
the last kernel is replaced by the fold's `last`, so that layer has a single map.

In a slate, x = (shared, varying), with the S context fields in `shared`. `inner` is linear in x, so its shared part
is computed once:

    inner[h, i] = kernel_k[h, i, :S] . shared + kernel_k[h, i, S:] . varying

In the first layer, maps_0 is x too, so the sum over i also splits. With K = kernel_1[h]:

    within    = K[:S, :S]                                   (S, S)
    across    = K[S:, :S] + K[:S, S:]'                      (F - S, S)
    maps_1[h] = shared' within shared + varying' (across shared + K[S:, S:] varying)

The first term is computed once. The second is an ordinary layer whose maps_0 is `varying` alone.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clickscore_training.layers.base import concat_sides
from clickscore_training.layers.folding import FoldedWeights
from clickscore_training.layers.matmul import batched_matmul


def factored_weights(kernels: Sequence[Tensor], num_shared: int) -> FoldedWeights:
    """Lay out the kernels for `factored_maps`, each part as (its fields, H_k * H_{k-1}).

    `num_shared` is S: the number of context fields for a slate, or 0 for rows that each have a context.
    """
    first = kernels[0]
    weights = {}
    if num_shared:
        weights["within"] = first[:, :num_shared, :num_shared]
        across = first[:, num_shared:, :num_shared] + first[:, :num_shared, num_shared:].mT
        first = torch.cat([across, first[:, num_shared:, num_shared:]], dim=2)
    for layer, kernel in enumerate([first, *kernels[1:]]):
        if num_shared:
            weights[f"shared {layer}"] = kernel[..., :num_shared]
            kernel = kernel[..., num_shared:]
        weights[f"varying {layer}"] = kernel
    return {name: kernel.flatten(0, 1).T for name, kernel in weights.items()}


def factored_maps(
    weights: FoldedWeights,
    depth: int,
    context: Tensor,
    candidate: Tensor,
    activation: Callable[[Tensor], Tensor] | None,
) -> list[Tensor]:
    """Compute every layer's feature maps: (1 or B, Fc, D) and (B, Fa, D) -> a (B, D, H_k) tensor for each layer."""
    has_shared = "within" in weights
    shared = context.mT
    varying = (candidate if has_shared else concat_sides(context, candidate)).mT
    layer_maps = [varying]
    for layer in range(depth):
        inner = batched_matmul(varying, weights[f"varying {layer}"])
        if has_shared:
            inner = inner + batched_matmul(shared, weights[f"shared {layer}"])
        maps = _contract(inner, layer_maps[-1])
        if has_shared and layer == 0:
            maps = maps + _contract(batched_matmul(shared, weights["within"]), shared)
        layer_maps.append(activation(maps) if activation else maps)
    return layer_maps[1:]


def _contract(inner: Tensor, previous_maps: Tensor) -> Tensor:
    """Take the sum over i: (B, D, H_k * H_{k-1}) and (B, D, H_{k-1}) -> (B, D, H_k)."""
    maps: Tensor = previous_maps[:, :, None] @ inner.unflatten(2, (-1, previous_maps.shape[2])).mT
    return maps[:, :, 0]
