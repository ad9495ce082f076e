"""Polynomials of degree 3 and 4, with each term counted about once."""

from functools import cached_property

import torch
from torch import Tensor, nn

from clickscore_training.layers.cin.monomials import Monomials


class _PolynomialForm(nn.Module):
    """Put the variables in one group fewer than the degree, and two of any term's variables share a group.

    So every term has a factor among the monomials that stay within a group.
    """

    factors: Tensor

    def __init__(self, monomials: Monomials, degree: int) -> None:
        super().__init__()
        self._monomials, self._groups = [monomials], degree - 1  # in a list, so that it is not registered twice
        is_within = (monomials.first - monomials.second) % self._groups == 0
        self.register_buffer("factors", torch.where(is_within)[0], persistent=False)

    def _factor_first(self, *variables: Tensor) -> Tensor:
        """Each term's variables, (degree, terms), in an order in which the first two share a group."""
        terms = torch.stack(torch.broadcast_tensors(*variables), dim=-1).flatten(0, -2)
        by_group = terms.gather(1, (terms % self._groups).argsort(dim=1))
        start = (by_group.diff(dim=1) % self._groups == 0).int().argmax(dim=1, keepdim=True)
        return by_group.gather(1, (start + torch.arange(len(variables), device=terms.device)) % len(variables)).T


class QuarticForm(_PolynomialForm):
    """q' C q for monomials q, as q[factors]' W q with about a third as many rows in W as in C."""

    def __init__(self, monomials: Monomials) -> None:
        super().__init__(monomials, degree=4)

    @cached_property
    def _places(self) -> Tensor:
        """Of each entry of C in W, both flattened."""
        (own,) = self._monomials
        a, b, c, d = self._factor_first(own.first[:, None], own.second[:, None], own.first, own.second)
        return torch.searchsorted(self.factors, own.index[a, b]) * own.count + own.index[c, d]

    def weights(self, form: Tensor) -> Tensor:
        empty = form.new_zeros(len(self.factors) * len(form))
        return empty.index_add(0, self._places.to(form.device), form.flatten()).view(-1, len(form))


class CubicForm(_PolynomialForm):
    """q' C x for the monomials q of x, as q[factors]' W x with about half as many rows in W as in C."""

    def __init__(self, monomials: Monomials) -> None:
        super().__init__(monomials, degree=3)

    def weights(self, forms: Tensor) -> Tensor:
        """(monomials, variables, forms) -> (factors, variables, forms)."""
        (own,) = self._monomials
        a, b, c = self._factor_first(own.first[:, None], own.second[:, None], torch.arange(own.size).to(own.first))
        return torch.zeros_like(forms).index_put((own.index[a, b], c), forms.flatten(0, 1), accumulate=True)[
            self.factors
        ]

    def forward(self, values: Tensor, monomials: Tensor, weights: Tensor) -> Tensor:
        """(variables, N), (monomials, N) and (factors, variables x forms) -> (N, forms)."""
        linear = monomials.index_select(0, self.factors).T @ weights
        return (values.T[:, None] @ linear.view(-1, len(values), weights.shape[1] // len(values))).flatten(1)
