"""The sum of products of quadratic forms, sum_i P_i(u) Q_i(u), for one context and many candidates.

In one embedding coordinate, u is (1, c, a): c holds the context fields' values and a the candidate's. Each form is
f0(c) + f1(c).a + f2.q, where q is the monomials of a. So the products group by their degree in a:

- Degrees 0 to 2 are v' M v, with v = (1, a) and a small matrix M that is built once for the slate.
- Degree 3 is linear in (1, c), and degree 4 does not depend on c. In a tower, their factors are kept for each ad.
"""

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, total
from clickscore_training.layers.cin.high_terms import CubicForm, QuarticForm
from clickscore_training.layers.cin.monomials import Monomials, with_one
from clickscore_training.layers.folding import Folded
from clickscore_training.layers.towers import Tower

_MULTIPLICATIONS_A_MONOMIAL_COSTS = 40


class _Side(nn.Module):
    def __init__(self, variables: int) -> None:
        super().__init__()
        self.monomials = Monomials(variables)
        self.cubic, self.quartic = CubicForm(self.monomials), QuarticForm(self.monomials)

    def forward(self, values: Tensor, monomials: Tensor, quartic: Tensor, cubic: Tensor) -> Tensor:
        """(variables, N) and (monomials, N) -> (N, 1 + forms): the quartic form, then the cubic ones."""
        highest = (monomials.T @ quartic.T) * monomials.index_select(0, self.quartic.factors).T
        return torch.cat([highest.sum(dim=1, keepdim=True), self.cubic(values, monomials, cubic)], dim=1)


class SplitForms(nn.Module):
    def __init__(self, shape: FieldShape, products: int, is_quartic: bool) -> None:
        super().__init__()
        self.shape, self._is_quartic = shape, is_quartic
        self.context, self.candidate = _Side(1 + shape.context), _Side(shape.candidate)
        u, v = 1 + shape.context, 1 + shape.candidate
        of_u, of_a = self.context.monomials.count, self.candidate.monomials.count
        # M is a polynomial in c. With many products, it has fewer terms than the forms have weights.
        expanded = of_u * (len(self.context.quartic.factors) + v * v) + len(self.context.cubic.factors) * u * v
        self._expands = expanded < 2 * products * (of_u + u * v + v * v)
        for_each_monomial = _MULTIPLICATIONS_A_MONOMIAL_COSTS + v + is_quartic * len(self.candidate.quartic.factors)
        self.tower = Tower(shape.dim * (1 + u), shape.dim * of_a * for_each_monomial)

    def weights(self, forms: Tensor) -> Folded:
        """From P and Q: (2, H, 1 + F, 1 + F)."""
        shared = 1 + self.shape.context
        f0 = self.context.monomials.weights(forms[..., :shared, :shared].flatten(0, 1)).unflatten(0, (2, -1))
        f1 = forms[..., :shared, shared:] + forms[..., shared:, :shared].mT  # (2, H, 1 + Fc, Fa)
        f2 = forms[..., shared:, shared:]
        of_q = self.candidate.monomials.weights(f2.flatten(0, 1)).unflatten(0, (2, -1))
        cubic = torch.einsum("shca,shq->qac", f1, of_q.flip(0))
        return (self._expanded if self._expands else self._factored)(f0, f1, f2) | {
            "cubic in a slate": nn.functional.pad(cubic.permute(2, 1, 0), (0, 0, 1, 0)).flatten(1),
            "cubic": self.candidate.cubic.weights(cubic).flatten(1),
            "quartic": self.candidate.quartic.weights(of_q[0].T @ of_q[1]),
        }

    def _factored(self, f0: Tensor, f1: Tensor, f2: Tensor) -> Folded:
        return {
            "f0": f0.flatten(0, 1).T,  # (context monomials, 2 H)
            "left": f1[0].permute(1, 2, 0).flatten(1),  # (1 + Fc, Fa H)
            "right": f1[1].permute(1, 2, 0).flatten(1),
            "square": nn.functional.pad(f2.flip(0), (1, 0, 1, 0)).flatten(0, 1).flatten(1),  # (2 H, M)
        }

    def _expanded(self, f0: Tensor, f1: Tensor, f2: Tensor) -> Folded:
        crossed = self.context.monomials.weights(torch.einsum("hca,hdb->abcd", f1[0], f1[1]).flatten(0, 1))
        square = torch.einsum("shm,shab->mab", f0, f2.flip(0)) + crossed.T.unflatten(1, f2.shape[2:])
        return {
            "constant": self.context.quartic.weights(f0[0].T @ f0[1]),
            "linear": self.context.cubic.weights(torch.einsum("shm,shca->mca", f0, f1.flip(0))).flatten(1),
            "square": nn.functional.pad(square, (1, 0)).flatten(1),  # (context monomials, M but its first row)
        }

    def _matrices(self, weights: Folded, u: Tensor) -> Tensor:
        """(1 + Fc, D) -> each coordinate's M: (D, 1 + Fa, 1 + Fa)."""
        monomials, size = self.context.monomials(u, 0), (self.shape.dim, 1 + self.shape.candidate, -1)
        if self._expands:
            first_row: Tensor = self.context(u, monomials, weights["constant"], weights["linear"])
            return torch.cat([first_row, monomials.T @ weights["square"]], dim=1).view(size)
        f0 = monomials.T @ weights["f0"]  # (D, 2 H)
        left, right = (
            torch.cat([constant, u.T @ weights[name]], dim=1).view(size)  # (D, 1 + Fa, H)
            for constant, name in zip(f0.chunk(2, dim=1), ("left", "right"), strict=True)
        )
        return torch.add(left @ right.mT, (f0 @ weights["square"]).view(size))

    def forward(self, weights: Folded, context: Tensor, candidate: Tensor) -> Tensor:
        """(Fc, D) and (B, Fa, D) -> (B,)."""
        u = with_one(context, 0)
        return (self._by_towers if self.tower.is_on else self._at_once)(weights, u, candidate)

    def _at_once(self, weights: Folded, u: Tensor, candidate: Tensor) -> Tensor:
        dim, count = self.shape.dim, self.shape.candidate
        # (D, Fa, B), by a plain transpose and a gather of whole rows: ONNX Runtime is slow to permute three axes.
        by_coordinate = torch.arange(count * dim, device=u.device).view(count, dim).T
        a = nn.functional.embedding(by_coordinate, candidate.flatten(1).T)
        v, q = with_one(a, 1), self.candidate.monomials(a, 1)
        cubic = (u.T @ weights["cubic in a slate"]).view(dim, 1 + count, -1)
        terms = [v * (self._matrices(weights, u) @ v + cubic @ q)]
        if self._is_quartic:
            terms.append(q.index_select(1, self.candidate.quartic.factors) * (weights["quartic"] @ q))
        return total(list(map(_summed, terms)))

    def _by_towers(self, weights: Folded, u: Tensor, candidate: Tensor) -> Tensor:
        dim, count = self.shape.dim, self.shape.candidate
        a = candidate.transpose(0, 1).flatten(1)  # (Fa, B D)
        high = self.candidate(a, self.candidate.monomials(a, 0), weights["quartic"], weights["cubic"])
        of_high: Tensor = with_one(u, 0).T.reshape(1, -1) @ self.tower(high.view(-1, dim * (1 + len(u)))).T
        v = self.tower(with_one(candidate.mT, 2).flatten(1)).T.reshape(dim, 1 + count, -1)
        return _summed(v * (self._matrices(weights, u) @ v)) + of_high.flatten()


def _summed(terms: Tensor) -> Tensor:
    """(D, n, B) -> (B,). ONNX Runtime is twice as quick with a product as with a sum."""
    rows = terms.flatten(0, 1)
    return (rows.new_ones(1, len(rows)) @ rows).flatten()
