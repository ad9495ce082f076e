"""xDeepFM's Compressed Interaction Network, rearranged exactly so that it costs a tenth or less.

Take one embedding coordinate: x holds the F fields' values there, and u = (1, x). With no activation
the network is a polynomial in x, and its logit is the sum of that polynomial over the coordinates.

Fold. Only weighted sums of the layers' outputs are used, so the last two layers collapse into one
quadratic form Q_i(u) for each map i of the layer before them: logit = sum_i X_i Q_i(u). At depths 1
to 3 that X_i is itself a quadratic form P_i(u): 1, x_i, or the first layer's map.

Split. With the context c fixed, each form is f0(c) + f1(c).a + f2.q in the candidate's values a and
their products q. The products of two forms then group by degree in a: degree 4 does not depend on c,
degree 3 is linear in c, and the rest is a small matrix built once for the slate.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.fields import Shape, joined, total
from clickscore_training.layers.folding import Folded, Folding
from clickscore_training.layers.monomials import Monomials, QuarticForm
from clickscore_training.layers.products import product


def _with_one(values: Tensor, dim: int) -> Tensor:
    return nn.functional.pad(values, (0, 0) * (values.dim() - 1 - dim) + (1, 0), value=1.0)


def _next_maps(kernel: Tensor, maps: Tensor, fields: Tensor) -> Tensor:
    """One layer by the definition: (H', H, F), (H, N) and (F, N) -> (H', N)."""
    return product(kernel.flatten(1), (maps[:, None] * fields[None]).flatten(0, 1))


class Kernels(nn.Module):
    def __init__(self, shape: Shape, maps: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.depth = shape, len(maps)
        self.kernels = nn.ParameterList(
            nn.init.xavier_normal_(torch.empty(size, before * shape.fields)).view(size, before, shape.fields)
            for before, size in pairwise([shape.fields, *maps])
        )
        self.outputs = nn.ParameterList(nn.init.xavier_normal_(torch.empty(1, sum(maps)))[0].split(list(maps)))


class ActivatedCIN(Kernels):
    """With an activation nothing folds, so this is the definition."""

    def __init__(self, shape: Shape, maps: Sequence[int], activation: nn.Module) -> None:
        super().__init__(shape, maps)
        self.activation = activation

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        maps = x = joined(context, candidate).transpose(0, 1).flatten(1)
        pooled = []
        for kernel, output in zip(self.kernels, self.outputs, strict=True):
            maps = self.activation(_next_maps(kernel, maps, x))
            pooled.append(output @ maps)
        return total(pooled).view(-1, self.shape.dim).sum(dim=1)


class CIN(Kernels, Folding):
    def __init__(self, shape: Shape, maps: Sequence[int]) -> None:
        super().__init__(shape, maps)
        self.of_all = Monomials(1 + shape.fields)
        self.of_context = Monomials(1 + shape.context)
        self.of_candidate = Monomials(shape.candidate)
        self.quartic = QuarticForm(self.of_candidate)
        # The degree-4 term takes a square matrix over q, which pays only while q is short.
        short = self.depth < 3 or self.of_candidate.count**2 < 3 * self.of_all.count * maps[0]
        self.splits = shape.context > 0 and self.depth <= 3 and short

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,)."""
        if self.splits and context.shape[0] == 1:
            return self._slate(context[0], candidate)
        return self._rows(joined(context, candidate))

    def folds(self) -> dict[str, Callable[[], Folded]]:
        return {"rows": self._fold_rows} | ({"slate": self._fold_slate} if self.splits else {})

    def _right_forms(self) -> Tensor:
        """Q: (H, 1 + F, 1 + F)."""
        last = torch.einsum("h,hij->ij", self.outputs[-1], self.kernels[-1])
        if self.depth == 1:
            return nn.functional.pad(last, (1, 0, 1, 0))[None]
        last_two = torch.cat([self.outputs[-2][:, None], last], dim=1)
        forms = nn.functional.pad(torch.einsum("hij,hl->ijl", self.kernels[-2], last_two), (0, 0, 1, 0))
        if self.depth > 2:
            forms[:, 0, 0] += self.outputs[-3]
        return forms

    def _left_forms(self) -> Tensor:
        """P: (H, 1 + F, 1 + F), at depths 1 to 3."""
        if self.depth >= 3:
            return nn.functional.pad(self.kernels[0], (1, 0, 1, 0))
        unit = torch.eye(1 + self.shape.fields).to(self.kernels[0])
        return unit[0, :, None] * (unit[:1] if self.depth == 1 else unit[1:])[:, None, :]

    def _fold_rows(self) -> Folded:
        forms = [self._right_forms(), self._left_forms()] if self.depth >= 3 else [self._right_forms()]
        return {"forms": self.of_all.weights(torch.cat(forms))}

    def _rows(self, fields: Tensor) -> Tensor:
        x = fields.transpose(0, 1).flatten(1)  # (F, B D): a gather along the first axis copies whole rows
        terms = product(self.folded("rows")["forms"], self.of_all(_with_one(x, 0), 0))
        if self.depth == 2:
            terms = terms * x
        pooled = []
        if self.depth >= 3:
            terms, maps = terms.split([len(self.kernels[-3]), len(self.kernels[0])])
            for layer in range(1, self.depth - 2):
                pooled.append(self.outputs[layer - 1] @ maps)
                maps = _next_maps(self.kernels[layer], maps, x)
            terms = terms * maps
        return sum(pooled, terms.sum(dim=0)).view(-1, self.shape.dim).sum(dim=1)

    def _fold_slate(self) -> Folded:
        shared = 1 + self.shape.context
        forms = torch.stack([self._left_forms(), self._right_forms()])  # (2, H, 1 + F, 1 + F)
        f0 = self.of_context.weights(forms[..., :shared, :shared].flatten(0, 1))  # (2 H, context monomials)
        f1 = forms[..., :shared, shared:] + forms[..., shared:, :shared].mT  # (2, H, 1 + Fc, Fa)
        f2 = self.of_candidate.weights(forms[..., shared:, shared:].flatten(0, 1)).unflatten(0, (2, -1))
        folded = {
            "f0": f0.T,
            "left": f1[0].permute(1, 2, 0).flatten(1),  # (1 + Fc, Fa H)
            "right": f1[1].permute(1, 2, 0).flatten(1),
            "square": f2.flip(0).flatten(0, 1),  # (2 H, q)
            "cubic": torch.einsum("shca,shq->caq", f1, f2.flip(0)).flatten(1),  # (1 + Fc, Fa q)
        }
        return folded | ({"quartic": self.quartic.weights(f2[0].T @ f2[1])} if self.depth == 3 else {})

    def _slate(self, context: Tensor, candidate: Tensor) -> Tensor:
        weights, dim, count = self.folded("slate"), self.shape.dim, self.shape.candidate
        u = _with_one(context, 0)  # (1 + Fc, D)
        f0 = self.of_context(u, 0).T @ weights["f0"]  # (D, 2 H)
        left, right = (
            torch.cat([constant, u.T @ weights[name]], dim=1).view(dim, 1 + count, -1)  # (D, 1 + Fa, H)
            for constant, name in zip(f0.chunk(2, dim=1), ("left", "right"), strict=True)
        )
        of_v = left @ right.mT  # (D, 1 + Fa, 1 + Fa)
        of_q = torch.cat([f0 @ weights["square"], u.T @ weights["cubic"]], dim=1).view(dim, 1 + count, -1)

        # (D, Fa, B), by a plain transpose and a gather of whole rows: ONNX Runtime is slow to permute three axes.
        by_coordinate = torch.arange(count * dim, device=u.device).view(count, dim).T
        a = nn.functional.embedding(by_coordinate, candidate.flatten(1).T)
        v, q = _with_one(a, 1), self.of_candidate(a, 1)
        terms = [v * (of_v @ v + of_q @ q)]
        if self.depth == 3:
            terms.append(q.index_select(1, self.quartic.factors) * (weights["quartic"] @ q))
        return total([each.flatten(0, 1).sum(dim=0) for each in terms])
