"""Steps 3 and 4: the folded CIN for a slate, which is one context with many candidates.

Step 3, the split. The fold gave logit = sum_h (u' left[h] u) * (u' right[h] u), and u = (c, a). Cut each form into
blocks by side. With forms = (left, right), so that s is 0 or 1:

    u' forms[s, h] u = f0[s, h] . qc + c' f1[s, h] a + a' f2[s, h] a

    f0  (2, H, monomials of c)      f1  (2, H, 1 + Fc, Fa)      f2  (2, H, Fa, Fa)

f1 is the sum of both off-diagonal blocks: the one with c's rows, and the transpose of the other.

Given the context, a form is a polynomial in a alone. For each h:

    u' left[h] u  = l0 + l1 . a + a' l2 a       l0 = f0[0, h] . qc      l1 = c' f1[0, h]      l2 = f2[0, h]
    u' right[h] u = r0 + r1 . a + a' r2 a       r0 = f0[1, h] . qc      r1 = c' f1[1, h]      r2 = f2[1, h]

Multiply the two, sum over h, and group by the degree in a:

    degree 0:  sum_h l0 r0
    degree 1:  sum_h (l0 r1 + r0 l1) . a
    degree 2:  sum_h a' (outer(l1, r1) + l0 r2 + r0 l2) a
    degree 3:  sum_h ((l1 . a) (a' r2 a) + (r1 . a) (a' l2 a))
    degree 4:  sum_h (a' l2 a) (a' r2 a)

Degrees 0 to 2 are one quadratic form in v = (1, a). Degree 3 is linear in c, and degree 4 does not involve c:

    logit = v' matrix v + sum_mjk cubic[m, j, k] * qa[m] * a[j] * c[k] + qa' quartic qa

    matrix   (1 + Fa, 1 + Fa)                   depends on the context, and is built once for the slate
    cubic    (monomials of a, Fa, 1 + Fc)       depends on the weights alone; it meets c once for the slate
    quartic  (monomials of a, monomials of a)   depends on the weights alone; it is zero below depth 3

`cubic` is degree 3 with c taken out of l1 and r1, and `quartic` is sum_h outer(l2, r2), both over the monomials of a.
So a candidate's cost depends on Fa, and no longer on Fc or H.

Step 4, the towers. Degrees 3 and 4 are most of that cost, and they are at most linear in c. Sum over a first:

    high  = (qa' quartic qa, sum_mj cubic[m, j] * qa[m] * a[j])       (2 + Fc,)
    logit = v' matrix v + (1, c) . high                               this 1 meets the quartic; c has its own

`high` and v depend on the candidate alone, so a server caches them for each ad (see `layers.towers`). Degrees 3 and 4
then cost one dot product. Computing `high` costs more than step 3 does, so this pays only when ads repeat.
"""

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, sum_tensors
from clickscore_training.layers.cin.high_terms import CubicForm, QuarticForm
from clickscore_training.layers.cin.monomials import Monomials, prepend_one
from clickscore_training.layers.folding import FoldedWeights
from clickscore_training.layers.towers import Tower

# The time to form one monomial in a graph, counted in multiplications of a matrix product. More gives smaller CINs
# a tower; less leaves them on the slate graph, which needs no cache.
_MULTIPLICATIONS_PER_MONOMIAL = 40


class _HighTerms(nn.Module):
    """Evaluates one polynomial of degree 4 and several of degree 3 in one side's values.

    In a, those are step 4's `high`. In c, they are the first row of `matrix`: l0 r0, and l0 r1 + r0 l1.
    """

    def __init__(self, num_variables: int) -> None:
        super().__init__()
        self.monomials = Monomials(num_variables)
        self.cubic = CubicForm(self.monomials)
        self.quartic = QuarticForm(self.monomials)

    def forward(self, values: Tensor, q: Tensor, quartic_weights: Tensor, cubic_weights: Tensor) -> Tensor:
        """(variables, N) and their monomials (monomials, N) -> (N, 1 + cubics): the quartic, then the cubics."""
        quartic_terms = (q.T @ quartic_weights.T) * q.index_select(0, self.quartic.factors).T
        return torch.cat([quartic_terms.sum(dim=1, keepdim=True), self.cubic(values, q, cubic_weights)], dim=1)


class SlateCIN(nn.Module):
    """Scores a slate from the fold's H = `num_products` pairs of forms. It has no parameters of its own.

    `matrix` is built in whichever of two ways takes fewer multiplications: from the H products, as the module's
    docstring writes it, or as a polynomial in c whose sum over h was taken in advance.
    """

    def __init__(self, shape: FieldShape, num_products: int, is_quartic: bool) -> None:
        super().__init__()
        self.shape = shape
        self._is_quartic = is_quartic
        c_size, v_size = 1 + shape.num_context, 1 + shape.num_candidate
        self.context = _HighTerms(c_size)
        self.candidate = _HighTerms(shape.num_candidate)
        qc_size, qa_size = self.context.monomials.count, self.candidate.monomials.count

        polynomial_cost = qc_size * (len(self.context.quartic.factors) + v_size**2)
        polynomial_cost += len(self.context.cubic.factors) * c_size * v_size
        products_cost = 2 * num_products * (qc_size + c_size * v_size + v_size**2)
        self._matrix_is_polynomial = polynomial_cost < products_cost

        quartic_cost = len(self.candidate.quartic.factors) if is_quartic else 0
        cost_per_monomial = _MULTIPLICATIONS_PER_MONOMIAL + v_size + quartic_cost
        self.tower = Tower(shape.dim * (1 + c_size), shape.dim * qa_size * cost_per_monomial)

    def fold(self, forms: Tensor) -> FoldedWeights:
        """Compute the weights that `forward` takes, from `left` and `right` stacked as (2, H, 1 + F, 1 + F)."""
        c_size = 1 + self.shape.num_context
        f0 = self.context.monomials.weights(forms[..., :c_size, :c_size].flatten(0, 1)).unflatten(0, (2, -1))
        f1 = forms[..., :c_size, c_size:] + forms[..., c_size:, :c_size].mT
        f2 = forms[..., c_size:, c_size:]
        f2_of_qa = self.candidate.monomials.weights(f2.flatten(0, 1)).unflatten(0, (2, -1))  # f2, as weights of qa
        # Here and below, flip(0) pairs each form's block with a block of the other form in its product.
        cubic = torch.einsum("shca,shq->qac", f1, f2_of_qa.flip(0))
        fold_matrix = self._fold_matrix_polynomial if self._matrix_is_polynomial else self._fold_matrix_products
        return fold_matrix(f0, f1, f2) | {
            "cubic by context": nn.functional.pad(cubic.permute(2, 1, 0), (0, 0, 1, 0)).flatten(1),  # for step 3
            "cubic": self.candidate.cubic.weights(cubic).flatten(1),  # for step 4
            "quartic": self.candidate.quartic.weights(f2_of_qa[0].T @ f2_of_qa[1]),
        }

    def _fold_matrix_products(self, f0: Tensor, f1: Tensor, f2: Tensor) -> FoldedWeights:
        """Lay out the blocks for matrix = sum_h outer((l0, l1), (r0, r1)), plus l0 r2 + r0 l2 in its [1:, 1:]."""
        return {
            "f0": f0.flatten(0, 1).T,  # (monomials of c, 2 * H)
            "left": f1[0].permute(1, 2, 0).flatten(1),  # (1 + Fc, Fa * H)
            "right": f1[1].permute(1, 2, 0).flatten(1),
            "square": nn.functional.pad(f2.flip(0), (1, 0, 1, 0)).flatten(0, 1).flatten(1),  # (2 * H, (1 + Fa)^2)
        }

    def _fold_matrix_polynomial(self, f0: Tensor, f1: Tensor, f2: Tensor) -> FoldedWeights:
        """Sum over h in advance, which leaves each entry of `matrix` a polynomial in c.

        matrix[0, 0] is "constant" in a, and of degree 4 in c. matrix[0, 1:] is "linear", and of degree 3.
        matrix[1:, 1:] is "square", and of degree 2. matrix[1:, 0] is zero.
        """
        l1_r1 = self.context.monomials.weights(torch.einsum("hca,hdb->abcd", f1[0], f1[1]).flatten(0, 1))
        square = torch.einsum("shm,shab->mab", f0, f2.flip(0)) + l1_r1.T.unflatten(1, f2.shape[2:])
        return {
            "constant": self.context.quartic.weights(f0[0].T @ f0[1]),
            "linear": self.context.cubic.weights(torch.einsum("shm,shca->mca", f0, f1.flip(0))).flatten(1),
            "square": nn.functional.pad(square, (1, 0)).flatten(1),  # (monomials of c, Fa * (1 + Fa))
        }

    def _build_matrix(self, weights: FoldedWeights, c: Tensor) -> Tensor:
        """Build each coordinate's `matrix`: (1 + Fc, D) -> (D, 1 + Fa, 1 + Fa)."""
        qc = self.context.monomials(c, 0)
        size = self.shape.dim, 1 + self.shape.num_candidate, -1
        if self._matrix_is_polynomial:
            top: Tensor = self.context(c, qc, weights["constant"], weights["linear"])  # matrix[0]
            return torch.cat([top, qc.T @ weights["square"]], dim=1).view(size)
        l0_r0 = qc.T @ weights["f0"]  # (D, 2 * H)
        left, right = (  # (l0, l1) and (r0, r1), each (D, 1 + Fa, H)
            torch.cat([constant, c.T @ weights[name]], dim=1).view(size)
            for constant, name in zip(l0_r0.chunk(2, dim=1), ("left", "right"), strict=True)
        )
        return torch.add(left @ right.mT, (l0_r0 @ weights["square"]).view(size))

    def forward(self, weights: FoldedWeights, context: Tensor, candidate: Tensor) -> Tensor:
        """The result of `fold`, (Fc, D) and (B, Fa, D) -> (B,) logits."""
        c = prepend_one(context, 0)
        return (self._forward_towers if self.tower.enabled else self._forward_split)(weights, c, candidate)

    def _forward_split(self, weights: FoldedWeights, c: Tensor, candidate: Tensor) -> Tensor:
        """Step 3."""
        dim, num_candidate = self.shape.dim, self.shape.num_candidate
        # a is (D, Fa, B), by a plain transpose and a gather: ONNX Runtime is slow to permute three axes.
        by_coordinate = torch.arange(num_candidate * dim, device=c.device).view(num_candidate, dim).T
        a = nn.functional.embedding(by_coordinate, candidate.flatten(1).T)
        v = prepend_one(a, 1)
        qa = self.candidate.monomials(a, 1)
        # (D, 1 + Fa, monomials of a). It is zero against v's leading 1, so degree 3 can share the product with v.
        cubic = (c.T @ weights["cubic by context"]).view(dim, 1 + num_candidate, -1)
        terms = [v * (self._build_matrix(weights, c) @ v + cubic @ qa)]
        if self._is_quartic:
            terms.append(qa.index_select(1, self.candidate.quartic.factors) * (weights["quartic"] @ qa))
        return sum_tensors(list(map(_sum_terms, terms)))

    def _forward_towers(self, weights: FoldedWeights, c: Tensor, candidate: Tensor) -> Tensor:
        """Step 4."""
        dim, num_candidate = self.shape.dim, self.shape.num_candidate
        a = candidate.transpose(0, 1).flatten(1)  # (Fa, B * D)
        high = self.candidate(a, self.candidate.monomials(a, 0), weights["quartic"], weights["cubic"])
        high_logits: Tensor = prepend_one(c, 0).T.reshape(1, -1) @ self.tower(high.view(-1, dim * (1 + len(c)))).T
        v = self.tower(prepend_one(candidate.mT, 2).flatten(1)).T.reshape(dim, 1 + num_candidate, -1)
        return _sum_terms(v * (self._build_matrix(weights, c) @ v)) + high_logits.flatten()


def _sum_terms(terms: Tensor) -> Tensor:
    """Sum (D, n, B) to (B,), as a product with ones: ONNX Runtime does that twice as quickly as a sum."""
    flat = terms.flatten(0, 1)
    return (flat.new_ones(1, len(flat)) @ flat).flatten()
