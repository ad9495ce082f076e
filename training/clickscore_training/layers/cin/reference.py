"""Step 1: the CIN as the paper writes it. Every other file here computes the same number more cheaply.

In one embedding coordinate, for the layers k = 1 ... L:

    maps_0    = x                                                        (F,)
    maps_k[h] = sum_ij kernel_k[h, i, j] * maps_{k-1}[i] * x[j]          (H_k,)
    logit     = sum_k output_k . maps_k

The paper pools each feature map over the D coordinates before it applies the output weights. That is the same as
summing this logit over the coordinates. The layers have no biases.

Layer k takes H_k * H_{k-1} * F multiplications a coordinate, and holds H_{k-1} * F products.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from clickscore_training.layers.base import sum_tensors


def reference_cin(kernels: Iterable[Tensor], outputs: Iterable[Tensor], x: Tensor) -> Tensor:
    """Compute the CIN's logits with one outer product and one 1 x 1 convolution a layer: (B, F, D) -> (B,).

    No model calls this. The tests check the fast paths against it, and the benchmarks export it as the usual
    implementation, so it should stay unoptimised.
    """
    maps = x  # (B, H_0, D)
    logits = []
    for kernel, output in zip(kernels, outputs, strict=True):
        products = (maps[:, :, None] * x[:, None]).flatten(1, 2)  # (B, H_{k-1} * F, D)
        maps = nn.functional.conv1d(products, kernel.flatten(1)[..., None])  # (B, H_k, D)
        logits.append(maps.sum(dim=2) @ output)
    return sum_tensors(logits)
