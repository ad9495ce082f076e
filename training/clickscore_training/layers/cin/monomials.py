"""Monomials of degree 2, which turn a quadratic form into a dot product.

Let q hold values[i] * values[j] for each unordered pair, squares included. For any square matrix `form`:

    values' form values = weights . q

A pair's weight is form[i, j] + form[j, i], and a square's is form[i, i]. That halves the multiplications, and many
forms of the same values become one matrix product with q.
"""

from typing import Any

import torch
from torch import Tensor, nn


def prepend_one(values: Tensor, dim: int) -> Tensor:
    """Put a 1 in front of the values along `dim`."""
    return nn.functional.pad(values, (0, 0) * (values.dim() - 1 - dim) + (1, 0), value=1.0)


def monomial_count(size: int) -> int:
    """The number of unordered pairs of `size` variables, squares included."""
    return size * (size + 1) // 2


class Monomials(nn.Module):
    """Computes the `count` monomials of `size` variables.

    Their order is (i, (i + shift) mod size) for shift = 0, 1, ..., so that whole slices multiply, with no gather.
    """

    # Each monomial's two variables: (count,).
    first: Tensor
    second: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.count = monomial_count(size)
        order = torch.arange(self.count)
        self.register_buffer("first", order % size, persistent=False)
        self.register_buffer("second", (order + order // size) % size, persistent=False)

    @property
    def index(self) -> Tensor:
        """The index of each pair's monomial: (size, size), symmetric."""
        index = self.first.new_empty(self.size, self.size)
        order = torch.arange(self.count).to(self.first)
        index[self.first, self.second] = index[self.second, self.first] = order
        return index

    def forward(self, values: Tensor, dim: int) -> Tensor:
        """Replace the `size` variables along `dim` by their `count` monomials."""
        if dim == 0 and not torch.compiler.is_exporting():
            products: Tensor = _ShiftedProducts.apply(values, self.count)  # type: ignore[no-untyped-call]
            return products
        return values.index_select(dim, self.first) * values.index_select(dim, self.second)

    def weights(self, forms: Tensor) -> Tensor:
        """Turn quadratic forms into weights of the monomials: (H, size, size) -> (H, count)."""
        both_orders = (forms + forms.mT).flatten(1).index_select(1, self.first * self.size + self.second)
        return both_orders * torch.where(self.first == self.second, 0.5, 1.0)


class _ShiftedProducts(torch.autograd.Function):
    """The monomials along axis 0, from shifted views. Ten times quicker than two gathers and their gradients."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, count: int) -> Tensor:
        size = len(values)
        twice = torch.cat([values, values])  # so that a shift wraps around
        ctx.save_for_backward(twice)
        shifted = twice[: size + size // 2].unfold(0, size, 1).movedim(-1, 1)  # (shifts, size, ...)
        return torch.mul(shifted, values, out=values.new_empty(shifted.shape)).flatten(0, 1)[:count]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (twice,) = ctx.saved_tensors
        size = len(twice) // 2
        grad_twice = torch.zeros_like(twice)
        for shift, grad in enumerate(grad_output.split(size)):
            first, second = slice(len(grad)), slice(shift, shift + len(grad))
            grad_twice[first].addcmul_(grad, twice[second])
            grad_twice[second].addcmul_(grad, twice[first])
        return grad_twice[:size] + grad_twice[size:], None
