"""Step 2: the fold, and the CIN modules that models use.

Only a weighted sum of the last layer's maps reaches the logit, so sum its kernel first:

    last = sum_h output_L[h] * kernel_L[h]                                            (H_{L-1}, F)
    output_L . maps_L = sum_h maps_{L-1}[h] * (last[h] . x)

The layer before adds output_{L-1} . maps_{L-1}, which is the same sum with a constant in the brackets:

    last_two[h] = (output_{L-1}[h], last[h])                                          (H_{L-1}, 1 + F)
    the last two layers' logit = sum_h maps_{L-1}[h] * (last_two[h] . u)

Substitute the paper's formula for maps_{L-1}, and take the sum over h, which involves only weights:

    right[i, 1 + j] = sum_h kernel_{L-1}[h, i, j] * last_two[h]                       (H_{L-2}, 1 + F, 1 + F)
    the last two layers' logit = sum_i maps_{L-2}[i] * (u' right[i] u)

The rest of right[i] is zero. From depth 3, right[i, 0, 0] = output_{L-2}[i] takes in a third layer's logit as well.

Up to depth 3, the factor in front is itself a quadratic form in u, so the whole network is H products:

    logit = sum_i (u' left[i] u) * (u' right[i] u)                                    left, right: (H, 1 + F, 1 + F)

    depth 1:  H = 1,    u' left[i] u = 1, and u' right[i] u = x' last x
    depth 2:  H = F,    u' left[i] u = x[i]
    depth 3:  H = H_1,  u' left[i] u = x' kernel_1[i] x = maps_1[i]

A deeper CIN takes maps_1 from H_1 forms in `left`, layers 2 to L - 2 from the paper's formula, and the last two from
H_{L-2} forms in `right`. Its earlier layers' logits are added as the paper does, and steps 3 to 5 do not apply.

All the forms together are one matrix product with the monomials of u. For the paper's 39 fields and three layers of
200 maps, that is 400 x 820 multiplications a coordinate, a tenth of the formula's 3.4 million. The fold is
differentiable, so training uses it too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickscore_training.layers.base import FieldShape, concat_sides, sum_tensors
from clickscore_training.layers.cin.costs import CINCosts
from clickscore_training.layers.cin.factored import factored_maps, factored_weights
from clickscore_training.layers.cin.high_terms import QuarticForm
from clickscore_training.layers.cin.monomials import Monomials, prepend_one
from clickscore_training.layers.cin.slate import SlateCIN
from clickscore_training.layers.folding import FoldedWeights, FoldingModule
from clickscore_training.layers.matmul import matmul

# At depth 3, one `QuarticForm` replaces the 2 * H_1 forms if it has fewer than this many factors for each of the H_1
# maps. At 2 their multiplications would be equal. More saves those in narrower CINs, but the fold itself costs more.
_MAX_QUARTIC_FACTORS_PER_MAP = 1.5


def _next_maps(kernel: Tensor, maps: Tensor, x: Tensor) -> Tensor:
    """Apply one layer of the paper's formula: (H_k, H_{k-1}, F), (H_{k-1}, N) and (F, N) -> (H_k, N).

    Unlike in `reference_cin`, the N = B * D coordinates share the last axis, so a layer is a single `matmul`.
    """
    return matmul(kernel.flatten(1), (maps[:, None] * x[None]).flatten(0, 1))


def _symmetric_cubic_terms(u: Tensor, form_values: Tensor) -> Tensor:
    """Return u * form_values, the terms of a symmetric cubic, where `form_values` came from a detached u.

    The cubic's gradient in u is 3 * form_values. This supplies it, so none has to flow back through the monomials.
    """
    return (u.detach() + 3 * (u - u.detach()) if u.requires_grad else u) * form_values


class CINBase(FoldingModule):
    """A CIN's parameters, and the factored path, which works with or without an activation."""

    def __init__(self, shape: FieldShape, layer_sizes: Sequence[int], activation: nn.Module | None) -> None:
        super().__init__()
        self.shape = shape
        self.depth = len(layer_sizes)
        self.activation = activation
        self.costs = CINCosts(shape, layer_sizes, is_activated=activation is not None)
        self.is_factored = self.costs.is_factored
        num_fields = shape.num_fields
        self.kernels = nn.ParameterList(
            nn.init.xavier_normal_(torch.empty(out_maps, in_maps * num_fields)).view(out_maps, in_maps, num_fields)
            for in_maps, out_maps in pairwise([num_fields, *layer_sizes])
        )
        all_outputs = nn.init.xavier_normal_(torch.empty(1, sum(layer_sizes)))[0]
        self.outputs = nn.ParameterList(all_outputs.split(list(layer_sizes)))

    def folds(self) -> dict[str, Callable[[], FoldedWeights]]:
        if not self.is_factored:
            return {}
        num_shared = {"rows": 0, "slate": self.shape.num_context} if self.shape.num_context else {"rows": 0}
        return {name: partial(self._fold_factored, count) for name, count in num_shared.items()}

    def _fold_last(self) -> Tensor:
        """Compute `last`: (H_{L-1}, F). It stands for the last layer only if there is no activation."""
        last: Tensor = self.outputs[-1] @ self.kernels[-1].flatten(1)
        return last.view_as(self.kernels[-1][0])

    def _fold_factored(self, num_shared: int) -> FoldedWeights:
        *earlier, last = self.kernels
        return factored_weights([*earlier, last if self.activation else self._fold_last()[None]], num_shared)

    def _forward_factored(self, context: Tensor, candidate: Tensor) -> Tensor:
        weights = self.get_fold("slate" if self.shape.num_context and context.shape[0] == 1 else "rows")
        maps = factored_maps(weights, self.depth, context, candidate, self.activation)
        last_logits = maps[-1] @ self.outputs[-1] if self.activation else maps[-1][..., 0]
        earlier_logits = [maps[layer] @ self.outputs[layer] for layer in range(self.depth - 1)]
        return sum_tensors([*earlier_logits, last_logits]).sum(dim=1)


class ActivatedCIN(CINBase):
    """A CIN with an activation on each layer's maps.

    It is no polynomial, so nothing folds: it takes the paper's formula, or the factored path for many fields.
    """

    activation: nn.Module

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,) logits."""
        if self.is_factored:
            return self._forward_factored(context, candidate)
        maps = x = concat_sides(context, candidate).transpose(0, 1).flatten(1)  # (F, B * D)
        logits = []
        for kernel, output in zip(self.kernels, self.outputs, strict=True):
            maps = self.activation(_next_maps(kernel, maps, x))
            logits.append(output @ maps)
        return sum_tensors(logits).view(-1, self.shape.dim).sum(dim=1)


class CIN(CINBase):
    """The paper's CIN, which has no activation. It equals `reference_cin`, by the path that `CINCosts` chooses.

    A slate takes `SlateCIN` where that pays. Anything else takes the fold, or the factored path for many fields.
    """

    def __init__(self, shape: FieldShape, layer_sizes: Sequence[int]) -> None:
        super().__init__(shape, layer_sizes, activation=None)
        self.slate = SlateCIN(shape, self.costs.num_products, self.depth == 3) if self.costs.splits_slates else None
        if not self.is_factored:
            self.monomials = Monomials(1 + shape.num_fields)
            # With many maps, the logit as one polynomial of degree 4 has fewer weights than the forms have.
            quartic = QuarticForm(self.monomials) if self.depth == 3 and self.costs.quartic_fits else None
            max_factors = _MAX_QUARTIC_FACTORS_PER_MAP * layer_sizes[0]
            self.quartic = quartic if quartic and len(quartic.factors) < max_factors else None

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, D) and (B, Fa, D) -> (B,) logits."""
        if self.slate and context.shape[0] == 1:
            logits: Tensor = self.slate(self.get_fold("slate"), context[0], candidate)
            return logits
        if self.is_factored:
            return self._forward_factored(context, candidate)
        return self._forward_folded(concat_sides(context, candidate))

    def folds(self) -> dict[str, Callable[[], FoldedWeights]]:
        folds = super().folds() if self.is_factored else {"rows": self._fold_rows}
        return folds | {"slate": self._fold_slate} if self.slate else folds

    def _right_forms(self) -> Tensor:
        """Compute `right`: (H_{L-2}, 1 + F, 1 + F), or a single form at depth 1."""
        last = self._fold_last()
        if self.depth == 1:
            return nn.functional.pad(last, (1, 0, 1, 0))[None]
        kernel = self.kernels[-2]
        last_two = torch.cat([self.outputs[-2][:, None], last], dim=1)
        right = nn.functional.pad(matmul(kernel.flatten(1).T, last_two).unflatten(0, kernel.shape[1:]), (0, 0, 1, 0))
        if self.depth > 2:
            right[:, 0, 0] += self.outputs[-3]
        return right

    def _left_forms(self) -> Tensor:
        """Compute `left`: (H, 1 + F, 1 + F). From depth 3 on, these forms give maps_1."""
        if self.depth >= 3:
            return nn.functional.pad(self.kernels[0], (1, 0, 1, 0))
        identity = torch.eye(1 + self.shape.num_fields).to(self.kernels[0])
        return identity[0, :, None] * (identity[:1] if self.depth == 1 else identity[1:])[:, None, :]

    def _fold_rows(self) -> FoldedWeights:
        """Compute the matrix that `_forward_folded` multiplies with the monomials of u."""
        forms = self._right_forms()
        if self.depth == 2:
            # The logit is the cubic sum_i u[i] * (u' forms[i] u). Averaging over rotations of the axes keeps its value.
            forms = nn.functional.pad(forms, (0, 0, 0, 0, 1, 0))
            forms = (forms + forms.permute(1, 2, 0) + forms.permute(2, 0, 1)) / 3
        weights = self.monomials.weights(torch.cat([forms, self._left_forms()]) if self.depth >= 3 else forms)
        if self.quartic:
            right, left = weights.chunk(2)
            weights = self.quartic.weights(matmul(left.T, right))
        return {"forms": weights}

    def _forward_folded(self, fields: Tensor) -> Tensor:
        """(B, F, D) -> (B,) logits."""
        x = fields.transpose(0, 1).flatten(1)  # (F, B * D): a gather along the first axis copies contiguous memory
        u = prepend_one(x, 0)
        weights = self.get_fold("rows")["forms"]
        monomials = self.monomials(u.detach() if self.depth == 2 else u, 0)
        terms = matmul(weights, monomials)  # at depth 1, already the logit
        earlier_logits = []  # of the layers before the last three
        if self.depth == 2:
            terms = _symmetric_cubic_terms(u, terms)
        elif self.quartic:
            terms = terms * monomials.index_select(0, self.quartic.factors)
        elif self.depth >= 3:
            right, maps = terms.split([len(self.kernels[-3]), len(self.kernels[0])])
            for layer in range(1, self.depth - 2):
                earlier_logits.append(self.outputs[layer - 1] @ maps)
                maps = _next_maps(self.kernels[layer], maps, x)
            terms = right * maps
        return sum(earlier_logits, terms.sum(dim=0)).view(-1, self.shape.dim).sum(dim=1)

    def _fold_slate(self) -> FoldedWeights:
        return self.slate.fold(torch.stack([self._left_forms(), self._right_forms()])) if self.slate else {}
