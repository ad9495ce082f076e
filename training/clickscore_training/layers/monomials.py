"""The products v_i v_j of a vector's entries, each unordered pair once."""

from typing import Any

import torch
from torch import Tensor, nn


class Monomials(nn.Module):
    """In the order (i, i + shift mod size) for shift = 0, 1, ...: whole slices multiply, with no gather."""

    first: Tensor
    second: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = size * (size + 1) // 2
        order = torch.arange(self.count)
        self.register_buffer("first", order % size, persistent=False)
        self.register_buffer("second", (order + order // size) % size, persistent=False)

    def forward(self, values: Tensor, dim: int) -> Tensor:
        if dim == 0 and not torch.compiler.is_exporting():
            products: Tensor = _ShiftedProducts.apply(values, self.count)  # type: ignore[no-untyped-call]
            return products
        return values.index_select(dim, self.first) * values.index_select(dim, self.second)

    def weights(self, forms: Tensor) -> Tensor:
        """(H, size, size) quadratic forms -> (H, count) weights."""
        size = forms.shape[-1]
        both = (forms + forms.mT).flatten(1).index_select(1, self.first * size + self.second)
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


class QuarticForm(nn.Module):
    """q' C q for monomials q, as q[factors]' W q with about a third as many rows in W as in C.

    Put the variables in three groups. Of any four, two share a group, so every term of degree 4 has a
    factor among the monomials that stay within one.
    """

    factors: Tensor

    def __init__(self, monomials: Monomials) -> None:
        super().__init__()
        self._monomials = [monomials]  # in a list, so that it is not registered twice
        self.register_buffer("factors", torch.where((monomials.first - monomials.second) % 3 == 0)[0], persistent=False)

    def weights(self, form: Tensor) -> Tensor:
        first, second = self._monomials[0].first, self._monomials[0].second
        index = first.new_empty(int(first.max()) + 1, int(first.max()) + 1)
        index[first, second] = index[second, first] = torch.arange(len(first), device=first.device)
        four = torch.stack(torch.broadcast_tensors(first[:, None], second[:, None], first, second), dim=-1).flatten(
            0, 1
        )
        by_group = four.gather(1, (four % 3).argsort(dim=1))
        start = (by_group.diff(dim=1) % 3 == 0).int().argmax(dim=1, keepdim=True)
        a, b, c, d = by_group.gather(1, (start + torch.arange(4, device=first.device)) % 4).T
        return torch.zeros_like(form).index_put((index[a, b], index[c, d]), form.flatten(), accumulate=True)[
            self.factors
        ]
