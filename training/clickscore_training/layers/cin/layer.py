"""xDeepFM's Compressed Interaction Network, rearranged exactly so that it costs a tenth or less.

Take one embedding coordinate: x holds the F fields' values there, and u = (1, x). With no activation
the network is a polynomial in x, and its logit is the sum of that polynomial over the coordinates.

Fold. Only weighted sums of the layers' outputs are used, so the last two layers collapse into one
quadratic form Q_i(u) for each map i of the layer before them: logit = sum_i X_i Q_i(u). At depths 1
to 3 that X_i is itself a quadratic form P_i(u): 1, x_i, or the first layer's map.

For a slate, those products are split further: see `split_forms`. These forms grow with the square of the fields or
faster, so many fields take the form in `factored_cin`. `cin_costs` chooses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, joined, total
from clickscore_training.layers.cin.costs import CINCosts
from clickscore_training.layers.cin.factored import factored_maps, factored_weights
from clickscore_training.layers.cin.high_terms import QuarticForm
from clickscore_training.layers.cin.monomials import Monomials, with_one
from clickscore_training.layers.cin.slate import SplitForms
from clickscore_training.layers.folding import Folded, Folding
from clickscore_training.layers.matmul import matmul


def _next_maps(kernel: Tensor, maps: Tensor, fields: Tensor) -> Tensor:
    """One layer by the definition: (H', H, F), (H, N) and (F, N) -> (H', N)."""
    return matmul(kernel.flatten(1), (maps[:, None] * fields[None]).flatten(0, 1))


def _symmetric_cubic(u: Tensor, forms: Tensor) -> Tensor:
    """u * forms. The cubic's gradient in u is three times the forms, so none needs to flow back through them."""
    return (u.detach() + 3 * (u - u.detach()) if u.requires_grad else u) * forms


class Kernels(Folding):
    """A CIN's weights, and its factored form."""

    def __init__(self, shape: FieldShape, maps: Sequence[int], activation: nn.Module | None) -> None:
        super().__init__()
        self.shape, self.depth, self.activation = shape, len(maps), activation
        self.costs = CINCosts(shape, maps, is_activated=activation is not None)
        self.is_factored = self.costs.is_factored
        self.kernels = nn.ParameterList(
            nn.init.xavier_normal_(torch.empty(size, before * shape.fields)).view(size, before, shape.fields)
            for before, size in pairwise([shape.fields, *maps])
        )
        self.outputs = nn.ParameterList(nn.init.xavier_normal_(torch.empty(1, sum(maps)))[0].split(list(maps)))

    def folds(self) -> dict[str, Callable[[], Folded]]:
        shared = {"rows": 0, "slate": self.shape.context} if self.shape.context else {"rows": 0}
        return {name: partial(self._fold_factored, count) for name, count in shared.items() if self.is_factored}

    def _last_map(self) -> Tensor:
        """With no activation, the kernel of the last layer's weighted sum: (H, F)."""
        summed: Tensor = self.outputs[-1] @ self.kernels[-1].flatten(1)
        return summed.view_as(self.kernels[-1][0])

    def _fold_factored(self, shared: int) -> Folded:
        *earlier, last = self.kernels
        return factored_weights([*earlier, last if self.activation else self._last_map()[None]], shared)

    def _factored(self, context: Tensor, candidate: Tensor) -> Tensor:
        weights = self.folded("slate" if self.shape.context and context.shape[0] == 1 else "rows")
        layers = factored_maps(weights, self.depth, context, candidate, self.activation)
        last = layers[-1] @ self.outputs[-1] if self.activation else layers[-1][..., 0]
        return total([*(layers[at] @ self.outputs[at] for at in range(self.depth - 1)), last]).sum(dim=1)


class ActivatedCIN(Kernels):
    """With an activation no layers collapse, so for few fields this is the definition."""

    activation: nn.Module

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        if self.is_factored:
            return self._factored(context, candidate)
        maps = x = joined(context, candidate).transpose(0, 1).flatten(1)
        pooled = []
        for kernel, output in zip(self.kernels, self.outputs, strict=True):
            maps = self.activation(_next_maps(kernel, maps, x))
            pooled.append(output @ maps)
        return total(pooled).view(-1, self.shape.dim).sum(dim=1)


class CIN(Kernels):
    def __init__(self, shape: FieldShape, maps: Sequence[int]) -> None:
        super().__init__(shape, maps, activation=None)
        self.split = SplitForms(shape, self.costs.forms, self.depth == 3) if self.costs.splits else None
        if not self.is_factored:
            self.of_all = Monomials(1 + shape.fields)
            # With many maps, the whole quartic has fewer terms than the forms have weights.
            quartic = QuarticForm(self.of_all) if self.depth == 3 and self.costs.quartic_fits else None
            self.quartic = quartic if quartic and len(quartic.factors) < 1.5 * maps[0] else None

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,)."""
        if self.split and context.shape[0] == 1:
            logits: Tensor = self.split(self.folded("slate"), context[0], candidate)
            return logits
        return self._factored(context, candidate) if self.is_factored else self._rows(joined(context, candidate))

    def folds(self) -> dict[str, Callable[[], Folded]]:
        folds = super().folds() if self.is_factored else {"rows": self._fold_rows}
        return folds | {"slate": self._fold_slate} if self.split else folds

    def _right_forms(self) -> Tensor:
        """Q: (H, 1 + F, 1 + F)."""
        last = self._last_map()
        if self.depth == 1:
            return nn.functional.pad(last, (1, 0, 1, 0))[None]
        kernel, last_two = self.kernels[-2], torch.cat([self.outputs[-2][:, None], last], dim=1)
        forms = nn.functional.pad(matmul(kernel.flatten(1).T, last_two).unflatten(0, kernel.shape[1:]), (0, 0, 1, 0))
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
        forms = self._right_forms()
        if self.depth == 2:  # as a symmetric cubic in u
            forms = nn.functional.pad(forms, (0, 0, 0, 0, 1, 0))
            forms = (forms + forms.permute(1, 2, 0) + forms.permute(2, 0, 1)) / 3
        weights = self.of_all.weights(torch.cat([forms, self._left_forms()]) if self.depth >= 3 else forms)
        if self.quartic:
            right, left = weights.chunk(2)
            weights = self.quartic.weights(matmul(left.T, right))
        return {"forms": weights}

    def _rows(self, fields: Tensor) -> Tensor:
        x = fields.transpose(0, 1).flatten(1)  # (F, B D): a gather along the first axis copies whole rows
        u, forms = with_one(x, 0), self.folded("rows")["forms"]
        monomials = self.of_all(u.detach() if self.depth == 2 else u, 0)
        terms, pooled = matmul(forms, monomials), []
        if self.depth == 2:
            terms = _symmetric_cubic(u, terms)
        elif self.quartic:
            terms = terms * monomials.index_select(0, self.quartic.factors)
        elif self.depth >= 3:
            terms, maps = terms.split([len(self.kernels[-3]), len(self.kernels[0])])
            for layer in range(1, self.depth - 2):
                pooled.append(self.outputs[layer - 1] @ maps)
                maps = _next_maps(self.kernels[layer], maps, x)
            terms = terms * maps
        return sum(pooled, terms.sum(dim=0)).view(-1, self.shape.dim).sum(dim=1)

    def _fold_slate(self) -> Folded:
        return self.split.weights(torch.stack([self._left_forms(), self._right_forms()])) if self.split else {}
