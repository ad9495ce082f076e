"""Which of the CIN's exact forms suits a shape, from its sizes alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from clickscore_training.layers.base import FieldShape
from clickscore_training.layers.cin.monomials import monomial_count
from clickscore_training.layers.footprint import Footprint

# Up to this many products for each coordinate (179 fields), forming them all is the quicker way, for 1.3 MB a row.
_FEW_PRODUCTS = 1 << 14
# Values that one fold may hold (512 MB). More would let wider shapes be served by the quicker forms.
_MOST_FOLDED_VALUES = 1 << 27
_VALUES_PER_QUARTIC_TERM = 40  # to find the term's place, in int64


@dataclass(frozen=True)
class CINCosts:
    """Each count of values or multiplications is for one embedding coordinate of one row."""

    shape: FieldShape
    maps: Sequence[int]
    is_activated: bool = False

    @property
    def is_factored(self) -> bool:
        """Whether rows take the factored form: where the products of all fields would hold more."""
        cubic_is_large = self._folds_a_cubic and self._form_values > _MOST_FOLDED_VALUES
        return cubic_is_large or self._products > max(_FEW_PRODUCTS, self._factored_values[0])

    @property
    def quartic_fits(self) -> bool:
        return _VALUES_PER_QUARTIC_TERM * self._products**2 <= _MOST_FOLDED_VALUES

    @property
    def forms(self) -> int:
        """How many products of two quadratic forms the logit is the sum of, or 0 if it is no such sum."""
        return 0 if self.is_activated else {1: 1, 2: self.shape.fields, 3: self.maps[0]}.get(len(self.maps), 0)

    @property
    def splits(self) -> bool:
        """Whether a slate takes the split forms."""
        if not (self.shape.context and self.forms and self._split_values <= _MOST_FOLDED_VALUES):
            return False
        if len(self.maps) < 3:
            return True
        # The degree-4 term takes a square matrix over the candidate's monomials, which pays only while they are few.
        count = self.shape.candidate
        otherwise = count * (count + self.maps[1]) if self.is_factored else self._products
        return monomial_count(count) ** 2 < 3 * otherwise * self.maps[0]

    @property
    def footprint(self) -> Footprint:
        fields, sizes = self.shape.fields, list(pairwise([self.shape.fields, *self.maps]))
        if self.is_factored:
            held = 2 * sum(self._factored_values)
        elif self.is_activated:
            held = 3 * sum(before * fields for before, _ in sizes)
        else:
            held = 2 * self._products + 6 * max(self.maps) + 3 * sum(before * fields for before, _ in sizes[1:-2])
        return Footprint(
            weights=sum(before * size * fields for before, size in sizes),
            buffers=self._split_values * self.splits + self._form_values * (not self.is_factored),
            activations=self.shape.dim * (held + 4 * fields),
        )

    @property
    def _folds_a_cubic(self) -> bool:
        return len(self.maps) == 2 and not self.is_activated

    @property
    def _products(self) -> int:
        return self.shape.fields**2 if self.is_activated else monomial_count(1 + self.shape.fields)

    @property
    def _factored_values(self) -> list[int]:
        """Of each layer. With no activation, the last has one map."""
        maps = self.maps if self.is_activated else [*self.maps[:-1], 1]
        return [before * size for before, size in pairwise([self.shape.fields, *maps])]

    @property
    def _form_values(self) -> int:
        """The forms on both sides of each product, and the copies that folding makes."""
        return 2 * 4 * self.forms * (1 + self.shape.fields) ** 2

    @property
    def _split_values(self) -> int:
        monomials = monomial_count(self.shape.candidate)
        cubic = 5 * monomials * self.shape.candidate * (1 + self.shape.context)  # with its copies
        return self._form_values + cubic + _VALUES_PER_QUARTIC_TERM * monomials**2
