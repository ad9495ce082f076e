"""Matrix products at the CPU's full speed.

`torch.matmul` calls MKL, which reaches under half of what oneDNN does on AMD processors. The
values are the same float32 products either way.
"""

import platform
from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_LEAST_MULTIPLICATIONS = 1 << 20  # below this the call costs more than it saves


def matmul(left: Tensor, right: Tensor, plus: Tensor | None = None) -> Tensor:
    """left @ right + plus, for two matrices."""
    if (
        _HAS_ONEDNN
        and not torch.compiler.is_exporting()
        and left.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
    ):
        result: Tensor = _Matmul.apply(left, right)  # type: ignore[no-untyped-call]
        return result if plus is None else result.add_(plus)
    return left @ right if plus is None else torch.addmm(plus, left, right)


def batched_matmul(values: Tensor, weights: Tensor) -> Tensor:
    """(B, D, n) and (n, m) -> (B, D, m)."""
    return matmul(values.flatten(0, 1), weights).view(-1, values.shape[1], weights.shape[1])


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    weight = right.T if right.is_contiguous() or right.T.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")
    return result


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, left: Tensor, right: Tensor) -> Tensor:
        saved.save_for_backward(left, right)
        return _onednn(left, right)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = saved.saved_tensors
        of_left = _onednn(gradient, right.T) if saved.needs_input_grad[0] else None
        if not saved.needs_input_grad[1]:
            return of_left, None
        # In the layout of `right` itself, so that accumulating it copies nothing.
        return of_left, _onednn(left.T, gradient) if right.is_contiguous() else _onednn(gradient.T, left).T
