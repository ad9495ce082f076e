"""Matrix products at the CPU's full speed.

`torch.matmul` calls MKL, which reaches under half of what oneDNN does on AMD processors. The
values are the same float32 products either way.
"""

import platform
from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
# Smaller products stay with PyTorch. Less sends oneDNN products whose call costs more than it saves; more forgoes its
# speed on middling ones.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 20


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute left @ right + bias for two matrices, through oneDNN if they are large, float32 and on an x86 CPU."""
    if (
        _HAS_ONEDNN
        and not torch.compiler.is_exporting()
        and left.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _MIN_ONEDNN_MULTIPLICATIONS
    ):
        result: Tensor = _OneDNNMatmul.apply(left, right)  # type: ignore[no-untyped-call]
        return result if bias is None else result.add_(bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


def batched_matmul(values: Tensor, weights: Tensor) -> Tensor:
    """Multiply a batch by one matrix, as a single `matmul`: (B, D, n) and (n, m) -> (B, D, m)."""
    return matmul(values.flatten(0, 1), weights).view(-1, values.shape[1], weights.shape[1])


def _onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() or right.T.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
    return result


class _OneDNNMatmul(torch.autograd.Function):
    """Gives oneDNN's product a gradient, which is computed by oneDNN too."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _onednn_matmul(left, right)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        grad_left = _onednn_matmul(grad_output, right.T) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_left, None
        # In the layout of `right` itself, so that accumulating it copies nothing.
        return grad_left, _onednn_matmul(left.T, grad_output) if right.is_contiguous() else _onednn_matmul(
            grad_output.T, left
        ).T
