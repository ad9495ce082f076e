"""What one column is, judged from its values and its name."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import BadValue, InputError
from clickscore.schema import Feature
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import read_hashes
from clickscore.values.scalars import NULL_WORDS, PLAIN_NUMBER, cell_text, key_text, mapping, number, read_numbers
from clickscore.values.times import NO_TIME, SECOND, Times, packed_formats, read_times, time_of
from clickscore_training.data.list_members import why_not_names
from clickscore_training.init import hints
from clickscore_training.init.samples import TableSample, are_few, odd_cells, or_none

_FEW_VALUES = 16
_SEPARATORS = "|^;, "
_PRINTED_LIST = re.compile(r"\[.*\]|\{.*\}|\((.*,.*)?\)|array\(.*\)", re.DOTALL)
_MEMBER = re.compile(r"[\w .:&'/+-]*")
_YEARS_1990_TO_2100 = 631_152_000 * SECOND, 4_102_444_800 * SECOND


class ColumnProfile:
    """A few odd cells do not change what it is: reading the whole log names them afterwards."""

    def __init__(self, sample: TableSample, name: str, time_format: str | None = None) -> None:
        self.time_format, self._is_partial = time_format, name in sample.partial
        self.name, self._chunk, self._is_numeric = name, sample.chunk, name in sample.numeric
        texts, codes = self._chunk.convert(name, lambda value: (cell_text(value) or "").strip())
        distinct, inverse = np.unique(np.array(texts, object), return_inverse=True)
        self._texts: list[str] = [text for text in distinct if text and text not in NULL_WORDS]
        self.codes, self.distinct = inverse[codes], len(distinct)
        self._counts: dict[str, int] = dict(zip(distinct, np.bincount(self.codes).tolist(), strict=True))

    def _is_common(self, test: Callable[[str], object]) -> bool:
        """Whether more cells pass a test than a few odd ones."""
        cells = sum(map(self._counts.__getitem__, self._texts))
        return not are_few(sum(map(self._counts.__getitem__, filter(test, self._texts))), cells)

    @cached_property
    def is_rising(self) -> bool:
        values = self.numbers if self._is_numeric else np.where(self.times == NO_TIME, np.nan, self.times)
        steps = np.diff(values[~np.isnan(values)])
        return are_few(int((steps < 0).sum()), int((steps != 0).sum()))

    @property
    def is_unique(self) -> bool:
        return self.distinct == len(self.codes) and len(self._texts) == self.distinct

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return read_hashes(self._chunk, self.name, key_text)

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        with suppress(InputError):
            return read_numbers(self._chunk, self.name)
        return self._chunk.floats(self.name, or_none(number))

    @cached_property
    def times(self) -> Times:
        """NO_TIME for a cell that is not one; for all, if many are not."""
        with suppress(InputError):
            read_times(
                self._chunk.only([self.name]).take(np.arange(min(len(self.codes), 20))),
                self.name,
                self.time_format,
                False,
            )
            return read_times(self._chunk, self.name, self.time_format, required=False)
        rule = partial(time_of, time_format=self.time_format)
        if not are_few(odd_cells(self._chunk, self.name, rule), self._chunk.columns[self.name].count()):
            return np.full(len(self.codes), NO_TIME)
        moments, codes = self._chunk.convert(self.name, or_none(rule))
        return np.array([NO_TIME if moment is None else moment for moment in moments], np.int64)[codes]

    @cached_property
    def is_time(self) -> bool:
        """Numbers count only under a name that says so, or if they rise through the file."""
        if self.time_format:
            return True
        if hints.suggests(self.name, hints.ID) or self.distinct == 1:
            return False
        is_said = not self._is_numeric or hints.suggests(self.name, hints.TIME)
        if not is_said and not self.is_rising:
            return False
        return bool((self.times != NO_TIME).any())

    @property
    def is_every_rows_time(self) -> bool:
        is_plausible = (
            (_YEARS_1990_TO_2100[0] < self.times) & (self.times < _YEARS_1990_TO_2100[1]) if self.is_time else None
        )
        return is_plausible is not None and are_few(int((~is_plausible).sum()), len(self.codes))

    def likely_time_format(self) -> str | None:
        """For a column that is named as a time, and whose digits are one only under a format."""
        if self._is_numeric and not self.is_time and hints.suggests(self.name, hints.TIME | {"hour", "minute"}):
            texts = self._texts[:: max(1, len(self._texts) // 50)]
            counts = Counter(pattern for text in texts for pattern in packed_formats(text))
            return next(
                (pattern for pattern, count in counts.most_common(1) if are_few(len(texts) - count, len(texts))), None
            )
        return None

    @cached_property
    def map_entries(self) -> dict[str | None, Any]:
        """Of its first cells; empty unless those are maps."""
        if self._is_common(lambda text: not text.startswith("{")):
            return {}
        maps = [or_none(mapping)(text) for text in self._texts[:200] if text.startswith("{")]
        return {key: value for own in maps if own for key, value in own.items()}

    @cached_property
    def feature(self) -> dict[str, Any]:
        optional = {"optional": True} if self._is_partial else {}
        if separator := self._separator():
            return {"type": "list", "separator": separator} | optional
        return {"type": "number" if self._is_quantity() else "category"} | optional

    def _separator(self) -> str | None:
        if self._texts and not self.map_entries and not self._is_common(lambda text: not _PRINTED_LIST.fullmatch(text)):
            return ","
        is_named = hints.suggests(self.name, hints.LIST)
        for separator in _SEPARATORS if is_named or not self._is_numeric else ():
            is_member = (PLAIN_NUMBER if separator == " " and not is_named else _MEMBER).fullmatch
            split = [text.split(separator) for text in self._texts if separator in text]
            if not self._is_common(methodcaller("count", separator)):
                continue
            if len(split) > 0.05 * len(self._texts) and are_few(
                sum(not all(map(is_member, own)) for own in split), len(split)
            ):
                return separator
        return None

    def _is_quantity(self) -> bool:
        if not self._is_numeric or hints.suggests(self.name, hints.ID) or self._is_common(re.compile(r"0\d").match):
            return False
        values, counts = np.unique(self.numbers[~np.isnan(self.numbers)], return_counts=True)
        is_whole = values % 1 == 0
        if not len(values) or not are_few(int(counts[~is_whole].sum()), int(counts.sum())):
            return bool(len(values))
        values, counts = values[is_whole], counts[is_whole]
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
        if self.map_entries:
            return "nested, or a map: flatten it, or see `from` in docs/configuration.md"
        if self.feature["type"] == "category" and self.distinct > 0.95 * len(self.codes) > 20:
            return "different in (nearly) every row, like a row id"
        if self.feature["type"] == "number":
            return None
        rule = CURRENT.rule(Feature(**self.feature))
        values = list(map(or_none(rule), self._texts))
        if not are_few(values.count(None), len(values)):
            try:
                rule(self._texts[values.index(None)])
            except BadValue as error:
                return str(error)
        return why_not_names(filter(None, values)) if self.feature["type"] == "list" else None

    def first_position(self) -> int | str:
        """The lowest number, or the commonest text."""
        if self._is_numeric and self._texts:
            return int(np.nanmin(self.numbers))
        return str(self._chunk.columns[self.name].drop_nulls().mode().sort()[0])

    def groups(self) -> NDArray[np.intp]:
        """Each row's value; for a number its twentieth; and for a time, whether it has one."""
        if self.is_time:
            return np.where(self.times == NO_TIME, 0, 1)
        if self.feature["type"] != "number":
            return self.codes
        ordered = np.sort(self.numbers)
        return np.searchsorted(np.unique(ordered[:: max(1, len(ordered) // 20)]), self.numbers)
