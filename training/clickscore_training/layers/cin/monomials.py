"""The products v_i v_j of a vector's entries, each unordered pair once."""

from typing import Any

import torch
from torch import Tensor, nn


def with_one(values: Tensor, dim: int) -> Tensor:
    """With a 1 in front, along `dim`."""
    return nn.functional.pad(values, (0, 0) * (values.dim() - 1 - dim) + (1, 0), value=1.0)


def monomial_count(size: int) -> int:
    return size * (size + 1) // 2


class Monomials(nn.Module):
    """In the order (i, i + shift mod size) for shift = 0, 1, ...: whole slices multiply, with no gather."""

    first: Tensor
    second: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.count = size, monomial_count(size)
        order = torch.arange(self.count)
        self.register_buffer("first", order % size, persistent=False)
        self.register_buffer("second", (order + order // size) % size, persistent=False)

    @property
    def index(self) -> Tensor:
        """Where each pair's product stands: (size, size)."""
        index, order = self.first.new_empty(self.size, self.size), torch.arange(self.count).to(self.first)
        index[self.first, self.second] = index[self.second, self.first] = order
        return index

    def forward(self, values: Tensor, dim: int) -> Tensor:
        if dim == 0 and not torch.compiler.is_exporting():
            products: Tensor = _ShiftedProducts.apply(values, self.count)  # type: ignore[no-untyped-call]
            return products
        return values.index_select(dim, self.first) * values.index_select(dim, self.second)

    def weights(self, forms: Tensor) -> Tensor:
        """(H, size, size) quadratic forms -> (H, count) weights."""
        both = (forms + forms.mT).flatten(1).index_select(1, self.first * self.size + self.second)
        return both * torch.where(self.first == self.second, 0.5, 1.0)


class _ShiftedProducts(torch.autograd.Function):
    """Ten times quicker than two gathers and their gradients."""

    @staticmethod
    def forward(saved: Any, values: Tensor, count: int) -> Tensor:
        size = len(values)
        twice = torch.cat([values, values])
        saved.save_for_backward(twice)
        shifted = twice[: size + size // 2].unfold(0, size, 1).movedim(-1, 1)
        return torch.mul(shifted, values, out=values.new_empty(shifted.shape)).flatten(0, 1)[:count]

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (twice,) = saved.saved_tensors
        size, total = len(twice) // 2, torch.zeros_like(twice)
        for shift, part in enumerate(gradient.split(size)):
            own, partner = slice(len(part)), slice(shift, shift + len(part))
            total[own].addcmul_(part, twice[partner])
            total[partner].addcmul_(part, twice[own])
        return total[:size] + total[size:], None
