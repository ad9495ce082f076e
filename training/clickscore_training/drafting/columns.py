"""What one column is, judged from its values and its name."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.data.hashing import read_hashes
from clickscore.data.times import SECOND, read_times
from clickscore.data.values import canonical_text, cell_text, members, read_numbers
from clickscore.errors import BadValue, InputError
from clickscore_training.drafting import hints
from clickscore_training.drafting.samples import Sample

_FEW_VALUES = 16
_SEPARATORS = "|^;,"
_MEMBER = re.compile(r"[\w .:&'/+-]*")
_YEARS_1990_TO_2100 = 631_152_000 * SECOND, 4_102_444_800 * SECOND


class Column:
    def __init__(self, sample: Sample, name: str) -> None:
        self.name, self._chunk, self._is_numeric = name, sample.chunk, name in sample.numeric
        texts, codes = self._chunk.convert(name, lambda value: (cell_text(value) or "").strip())
        distinct, inverse = np.unique(np.array(texts, object), return_inverse=True)
        self._texts: list[str] = list(filter(None, distinct))
        self.codes, self.distinct = inverse[codes], len(distinct)

    @property
    def is_unique(self) -> bool:
        return self.distinct == len(self.codes) and len(self._texts) == self.distinct

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return read_hashes(self._chunk, self.name)

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        return read_numbers(self._chunk, self.name)

    @cached_property
    def is_time(self) -> bool:
        """Numbers count only under a name that says so, or if they rise through the file."""
        with suppress(InputError):
            times = read_times(self._chunk, self.name)
            is_plausible = _YEARS_1990_TO_2100[0] < times.min() and times.max() < _YEARS_1990_TO_2100[1]
            is_said = not self._is_numeric or hints.suggests(self.name, hints.TIME) or (np.diff(times) >= 0).all()
            return bool(is_plausible and is_said and self.distinct > 1 and not hints.suggests(self.name, hints.ID))
        return False

    @cached_property
    def feature(self) -> dict[str, Any]:
        if separator := self._separator():
            return {"type": "list", "separator": separator}
        return {"type": "number" if self._is_quantity() else "category"}

    def _separator(self) -> str | None:
        if self._texts and all(text.startswith("[") and text.endswith("]") for text in self._texts):
            return ","
        is_named = hints.suggests(self.name, hints.LIST)
        for separator in (_SEPARATORS + " " * is_named) if is_named or not self._is_numeric else ():
            split = [text.split(separator) for text in self._texts if separator in text]
            if len(split) > 0.05 * len(self._texts) and all(_MEMBER.fullmatch(each) for own in split for each in own):
                return separator
        return None

    def _is_quantity(self) -> bool:
        if (
            not self._is_numeric
            or hints.suggests(self.name, hints.ID)
            or any(re.match(r"0\d", text) for text in self._texts)
        ):
            return False
        values, counts = np.unique(self.numbers[~np.isnan(self.numbers)], return_counts=True)
        if not len(values) or (values % 1).any():
            return bool(len(values))
        if hints.suggests(self.name, hints.QUANTITY):
            return len(values) > 2
        if len(values) <= _FEW_VALUES or np.median(np.abs(values)) >= 1e6:
            return False
        # A count's neighbouring values are about as frequent as each other, and small ones are commoner than large.
        above = np.where(np.diff(values, append=np.inf) == 1, np.roll(counts, -1), 0)
        is_smooth = np.abs(counts - above).sum() < 0.5 * counts.sum() + 2 * np.sqrt(counts).sum()
        return bool(is_smooth and counts[values <= values[0] + np.ptp(values) / 2].sum() > 0.75 * counts.sum())

    def why_useless(self) -> str | None:
        if self.distinct == 1:
            return "the same in every row"
        if any(text.startswith("{") for text in self._texts):
            return "a map: see `from` in docs/configuration.md"
        if self.feature["type"] == "category" and self.distinct > 0.95 * len(self.codes) > 20:
            return "different in (nearly) every row, like a row id"
        try:
            for text in self._texts:
                members(text, self.feature["separator"], None) if "separator" in self.feature else canonical_text(text)
        except BadValue as error:
            return str(error)
        return None

    def first_position(self) -> int | str:
        """The lowest number, or the commonest text."""
        if self._is_numeric and self._texts:
            return int(np.nanmin(self.numbers))
        return str(self._chunk.columns[self.name].drop_nulls().mode().sort()[0])

    def groups(self) -> NDArray[np.intp]:
        """Each row's value, or for a number its twentieth."""
        if self.feature["type"] != "number":
            return self.codes
        ordered = np.sort(self.numbers)
        return np.searchsorted(np.unique(ordered[:: max(1, len(ordered) // 20)]), self.numbers)
