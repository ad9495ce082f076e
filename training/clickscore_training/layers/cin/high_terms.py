"""Step 5: polynomials of degree 3 and 4, with fewer repeated terms.

Let q be the monomials of some `values`. The earlier steps give polynomials as matrices of `coefficients`:

    degree 4:  q' coefficients q                coefficients is (monomials, monomials)
    degree 3:  q' coefficients values           coefficients is (monomials, variables)

These repeat themselves. The product of four variables i, j, k, m appears as (ij)(km), (ik)(jm) and (im)(jk), each in
both orders, and the product of three appears three times.

Put variable i in group i mod (degree - 1). A term has more variables than there are groups, so two of its variables
share a group. Hence every term has a factor among the monomials that stay within a group, which are `factors`. Add
each coefficient to an entry of `weights` that stands for the same term and begins with such a factor:

    degree 4:  q[factors]' weights q            about a third as many multiplications
    degree 3:  q[factors]' weights values       about half as many
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from clickscore_training.layers.cin.monomials import Monomials


class _PolynomialForm(nn.Module):
    """The grouping of variables that both degrees use."""

    factors: Tensor  # the indices of the monomials whose two variables share a group, in rising order

    def __init__(self, monomials: Monomials, degree: int) -> None:
        super().__init__()
        self._monomials = [monomials]  # in a list, so that it is not registered as a submodule twice
        self._num_groups = degree - 1
        is_within_group = (monomials.first - monomials.second) % self._num_groups == 0
        self.register_buffer("factors", torch.where(is_within_group)[0], persistent=False)

    def _put_factor_first(self, *variables: Tensor) -> Tensor:
        """Reorder each term's variables so that the first two share a group.

        Takes `degree` tensors of variable indices, which broadcast to one entry a term. Returns (degree, terms).
        """
        degree = len(variables)
        terms = torch.stack(torch.broadcast_tensors(*variables), dim=-1).flatten(0, -2)
        by_group = terms.gather(1, (terms % self._num_groups).argsort(dim=1))
        pair_start = (by_group.diff(dim=1) % self._num_groups == 0).int().argmax(dim=1, keepdim=True)
        return by_group.gather(1, (pair_start + torch.arange(degree, device=terms.device)) % degree).T


class QuarticForm(_PolynomialForm):
    """Rewrites q' coefficients q as q[factors]' weights q. Callers take that product, in the layout that suits them."""

    def __init__(self, monomials: Monomials) -> None:
        super().__init__(monomials, degree=4)

    @cached_property
    def _destinations(self) -> Tensor:
        """For each entry of `coefficients`, the entry of `weights` that it is added to. Both are flattened."""
        (monomials,) = self._monomials
        first, second = monomials.first, monomials.second
        i, j, k, m = self._put_factor_first(first[:, None], second[:, None], first, second)
        return torch.searchsorted(self.factors, monomials.index[i, j]) * monomials.count + monomials.index[k, m]

    def weights(self, coefficients: Tensor) -> Tensor:
        """Merge the coefficients: (monomials, monomials) -> (factors, monomials)."""
        zeros = coefficients.new_zeros(len(self.factors) * len(coefficients))
        merged = zeros.index_add(0, self._destinations.to(coefficients.device), coefficients.flatten())
        return merged.view(-1, len(coefficients))


class CubicForm(_PolynomialForm):
    """Evaluates q' coefficients values as q[factors]' weights values, for several polynomials at once."""

    def __init__(self, monomials: Monomials) -> None:
        super().__init__(monomials, degree=3)

    def weights(self, coefficients: Tensor) -> Tensor:
        """Merge the coefficients: (monomials, variables, polynomials) -> (factors, variables, polynomials)."""
        (monomials,) = self._monomials
        variables = torch.arange(monomials.size).to(monomials.first)
        i, j, k = self._put_factor_first(monomials.first[:, None], monomials.second[:, None], variables)
        zeros = torch.zeros_like(coefficients)
        merged = zeros.index_put((monomials.index[i, j], k), coefficients.flatten(0, 1), accumulate=True)
        return merged[self.factors]

    def forward(self, values: Tensor, q: Tensor, weights: Tensor) -> Tensor:
        """(variables, N), (monomials, N) and (factors, variables * polynomials) -> (N, polynomials)."""
        linear = q.index_select(0, self.factors).T @ weights
        return (values.T[:, None] @ linear.view(-1, len(values), weights.shape[1] // len(values))).flatten(1)
