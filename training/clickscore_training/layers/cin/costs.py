"""Chooses the CIN's path for a shape and estimates its memory, from the sizes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from clickscore_training.layers.base import FieldShape
from clickscore_training.layers.cin.monomials import monomial_count
from clickscore_training.layers.footprint import Footprint

# Up to this many products of two fields (179 fields), forming them all is quicker than the factored path. More keeps
# wider models on the folded path; less saves memory, which is 1.3 MB a row here when D is 10.
_MAX_CHEAP_PAIR_PRODUCTS = 1 << 14
# The float32 values that one fold may hold (512 MB). More lets wider shapes take the quicker paths; less saves memory.
_MAX_FOLDED_VALUES = 1 << 27
# A slate is split while its degree-4 matrix is under this many times the work of the unsplit first layer.
# `QuarticForm` multiplies by a third of that matrix. More splits models with more candidate fields, at a loss.
_MAX_QUARTIC_COST_RATIO = 3
# The memory, in float32 values, of the int64 indices from which `QuarticForm` finds one term's place.
_VALUES_PER_QUARTIC_TERM = 40


@dataclass(frozen=True)
class CINCosts:
    """The sizes of a CIN's paths, and the choices that follow from them. It builds no tensors.

    Counts that depend on the input are for one embedding coordinate of one row.
    """

    shape: FieldShape
    layer_sizes: Sequence[int]
    is_activated: bool = False

    @property
    def is_factored(self) -> bool:
        """Whether rows take the factored path, because the other would hold too many values."""
        cubic_is_large = self._folds_to_cubic and self._form_values > _MAX_FOLDED_VALUES
        return cubic_is_large or self._pair_products > max(_MAX_CHEAP_PAIR_PRODUCTS, self._factored_values[0])

    @property
    def quartic_fits(self) -> bool:
        """Whether a `QuarticForm` over all the fields can be folded within the memory limit."""
        return _VALUES_PER_QUARTIC_TERM * self._pair_products**2 <= _MAX_FOLDED_VALUES

    @property
    def num_products(self) -> int:
        """H of the fold: how many products of two quadratic forms sum to the logit, or 0 if it is no such sum."""
        if self.is_activated:
            return 0
        return {1: 1, 2: self.shape.num_fields, 3: self.layer_sizes[0]}.get(len(self.layer_sizes), 0)

    @property
    def splits_slates(self) -> bool:
        """Whether a slate takes `SlateCIN`."""
        if not (self.shape.num_context and self.num_products and self._slate_values <= _MAX_FOLDED_VALUES):
            return False
        if len(self.layer_sizes) < 3:
            return True
        # The degree-4 term takes a square matrix over the candidate's monomials, which pays only while they are few.
        count = self.shape.num_candidate
        unsplit_cost_per_map = count * (count + self.layer_sizes[1]) if self.is_factored else self._pair_products
        return monomial_count(count) ** 2 < _MAX_QUARTIC_COST_RATIO * unsplit_cost_per_map * self.layer_sizes[0]

    @property
    def footprint(self) -> Footprint:
        """The memory of training on the chosen paths. The small factors count copies and gradients."""
        num_fields = self.shape.num_fields
        layers = list(pairwise([num_fields, *self.layer_sizes]))
        outer_products = [in_maps * num_fields for in_maps, _ in layers]
        if self.is_factored:
            activations = 2 * sum(self._factored_values)
        elif self.is_activated:
            activations = 3 * sum(outer_products)
        else:
            activations = 2 * self._pair_products + 6 * max(self.layer_sizes) + 3 * sum(outer_products[1:-2])
        return Footprint(
            weights=sum(in_maps * out_maps * num_fields for in_maps, out_maps in layers),
            buffers=(self._slate_values if self.splits_slates else 0) + (0 if self.is_factored else self._form_values),
            activations=self.shape.dim * (activations + 4 * num_fields),
        )

    @property
    def _folds_to_cubic(self) -> bool:
        return len(self.layer_sizes) == 2 and not self.is_activated

    @property
    def _pair_products(self) -> int:
        """The products of two fields that are formed unless the path is the factored one."""
        return self.shape.num_fields**2 if self.is_activated else monomial_count(1 + self.shape.num_fields)

    @property
    def _factored_values(self) -> list[int]:
        """The size of each layer's `inner` on the factored path. With no activation, the last layer has one map."""
        sizes = self.layer_sizes if self.is_activated else [*self.layer_sizes[:-1], 1]
        return [in_maps * out_maps for in_maps, out_maps in pairwise([self.shape.num_fields, *sizes])]

    @property
    def _form_values(self) -> int:
        """The size of the fold's `left` and `right` forms, with the copies that folding makes."""
        return 2 * 4 * self.num_products * (1 + self.shape.num_fields) ** 2

    @property
    def _slate_values(self) -> int:
        """The size of all that folding for `SlateCIN` holds."""
        monomials = monomial_count(self.shape.num_candidate)
        cubic = 5 * monomials * self.shape.num_candidate * (1 + self.shape.num_context)  # with its copies
        return self._form_values + cubic + _VALUES_PER_QUARTIC_TERM * monomials**2
