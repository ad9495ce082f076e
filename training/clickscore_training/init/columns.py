"""Infers what one column is, from a sample of its values and from its name.

These are heuristics, and the user reads the result. A wrong guess costs them one edit of the proposed file.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import BadValue, InputError
from clickscore.schema import MAX_VECTOR_SIZE, Feature
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import read_hashes
from clickscore.values.scalars import NULL_WORDS, PLAIN_NUMBER, cell_text, key_text, mapping, number, read_numbers
from clickscore.values.times import NO_TIME, SECOND, Times, packed_formats, read_times, time_of
from clickscore.values.vectors import vector_items
from clickscore_training.data.list_members import holds_measurements, why_not_categorical
from clickscore_training.init import hints
from clickscore_training.init.samples import TableSample, count_invalid, is_negligible, or_none

# How many values are looked at. More is less often misled, and slower.
_FIRST_TIMES = 20  # parsed before the whole column is
_SAMPLED_PACKED_TIMES = 50
_SAMPLED_MAPS = 200
_SAMPLED_VECTORS = 200

# Whole numbers are either codes (a category) or a quantity (a number). These draw the line, where the name does not.
_MAX_CODE_VALUES = 16  # this few distinct values are codes; more takes small counts for codes, and fewer the reverse
_MIN_ID_MAGNITUDE = 1e6  # a median this large means ids; more takes short ids for counts, and less the reverse
_MAX_ROUGHNESS = 0.5  # of a quantity's histogram; more takes codes for counts, and less the reverse
_MIN_LOWER_HALF_SHARE = 0.75  # of a quantity's rows; more takes flat counts for codes, and less the reverse

# The share of distinct values that must hold a separator, in a list. More misses lists that mostly have one member,
# and less splits names that happen to hold it.
_MIN_SEPARATED_SHARE = 0.05
# Distinct values for each row, above which a category is a row id. More proposes near-unique columns, from which
# nothing can be learned, and less drops real ids in a small log.
_MAX_DISTINCT_SHARE = 0.95
_MIN_ROW_ID_VALUES = 20  # a smaller table may well be distinct throughout; more spares larger ones, row ids and all
# The share of a quantized vector's distinct numbers that are negative. More misses lopsided ones, and less takes ids
# that are padded with -1 for one.
_MIN_NEGATIVE_SHARE = 0.25
# Quantile bins for a number in `bins`. More isolates a narrower leaky range, with fewer rows to show it.
_NUMBER_BINS = 20

_SEPARATORS = "|^;, "  # in the order tried
_PRINTED_LIST = re.compile(r"\[.*\]|\{.*\}|\((.*,.*)?\)|array\(.*\)", re.DOTALL)  # as JSON, Python or SQL prints one
_MEMBER = re.compile(r"[\w .:&'/+-]*")  # what a list's member looks like, unlike a piece of a URL or a user agent
_YEAR_1990, _YEAR_2100 = 631_152_000 * SECOND, 4_102_444_800 * SECOND  # the range of plausible times


class ColumnProfile:
    """One column of a sampled table, and what can be inferred about it.

    A few invalid cells change no inference. The dry run over the whole log reports them afterwards.
    """

    def __init__(self, sample: TableSample, name: str, time_format: str | None = None) -> None:
        """A `time_format` comes from the user, and settles that the column is a time."""
        self.name = name
        self.time_format = time_format
        self._chunk = sample.chunk
        self._is_partial = name in sample.partial
        self._is_numeric = name in sample.numeric
        texts, codes = self._chunk.apply_distinct(name, lambda value: (cell_text(value) or "").strip())
        distinct, inverse = np.unique(np.array(texts, object), return_inverse=True)
        self.codes = inverse[codes]  # each row's index into the distinct texts
        self.num_distinct = len(distinct)  # missing values count too
        self._is_filled = np.array([text != "" and text not in NULL_WORDS for text in distinct], bool)
        self._texts: list[str] = distinct[self._is_filled].tolist()  # distinct, not missing
        self._counts: dict[str, int] = dict(zip(distinct, np.bincount(self.codes).tolist(), strict=True))

    def _is_common(self, test: Callable[[str], object]) -> bool:
        """Whether more than a negligible number of the filled cells pass a test."""
        num_cells = sum(map(self._counts.__getitem__, self._texts))
        return not is_negligible(sum(map(self._counts.__getitem__, filter(test, self._texts))), num_cells)

    @cached_property
    def is_ascending(self) -> bool:
        """Whether its numbers or times hardly ever fall from one sampled row to the next."""
        values = self.numbers if self._is_numeric else np.where(self.times == NO_TIME, np.nan, self.times)
        steps = np.diff(values[~np.isnan(values)])
        return is_negligible(int((steps < 0).sum()), int((steps != 0).sum()))

    @property
    def is_unique(self) -> bool:
        """Whether every sampled row has a value, and no two have the same."""
        return self.num_distinct == len(self.codes) and len(self._texts) == self.num_distinct

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        """Each row's value, hashed as a join key."""
        return read_hashes(self._chunk, self.name, key_text)

    @cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Each row's value as a number, or NaN where it is not one."""
        with suppress(InputError):
            return read_numbers(self._chunk, self.name)
        return self._chunk.floats(self.name, or_none(number))

    @cached_property
    def times(self) -> Times:
        """Each row's value as a time, or `NO_TIME` where it is not one. If many are not, all are `NO_TIME`."""
        with suppress(InputError):  # the fast way, for a column of times only
            first = self._chunk.select([self.name]).take(np.arange(min(len(self.codes), _FIRST_TIMES)))
            read_times(first, self.name, self.time_format, required=False)
            return read_times(self._chunk, self.name, self.time_format, required=False)
        parse = partial(time_of, time_format=self.time_format)
        if not is_negligible(count_invalid(self._chunk, self.name, parse), self._chunk.columns[self.name].count()):
            return np.full(len(self.codes), NO_TIME)
        moments, codes = self._chunk.apply_distinct(self.name, or_none(parse))
        return np.array([NO_TIME if moment is None else moment for moment in moments], np.int64)[codes]

    @cached_property
    def is_time(self) -> bool:
        """Whether it holds times. Numbers count only under a name that says so, or if they rise through the file."""
        if self.time_format:
            return True
        if hints.suggests(self.name, hints.ID) or self.num_distinct == 1:
            return False
        is_bare_number = self._is_numeric and not hints.suggests(self.name, hints.TIME)
        if is_bare_number and not self.is_ascending:
            return False
        return bool((self.times != NO_TIME).any())

    @property
    def can_be_row_time(self) -> bool:
        """Whether nearly every row has a plausible time in it, as the time of a log or of a history must."""
        if not self.is_time:
            return False
        is_plausible = (self.times > _YEAR_1990) & (self.times < _YEAR_2100)
        return is_negligible(int((~is_plausible).sum()), len(self.codes))

    def likely_time_format(self) -> str | None:
        """A format such as %y%m%d%H, for a column that is named as a time and whose digits are one only under it."""
        if self._is_numeric and not self.is_time and hints.suggests(self.name, hints.TIME | {"hour", "minute"}):
            texts = self._texts[:: max(1, len(self._texts) // _SAMPLED_PACKED_TIMES)]
            counts = Counter(pattern for text in texts for pattern in packed_formats(text))
            for pattern, count in counts.most_common(1):
                if is_negligible(len(texts) - count, len(texts)):
                    return pattern
        return None

    @cached_property
    def map_entries(self) -> dict[str | None, Any]:
        """The entries of some of its cells, merged into one dict. Empty unless the column holds maps."""
        if self._is_common(lambda text: not text.startswith("{")):
            return {}
        maps = [or_none(mapping)(text) for text in self._texts[:_SAMPLED_MAPS] if text.startswith("{")]
        return {key: value for entries in maps if entries for key, value in entries.items()}

    @cached_property
    def feature(self) -> dict[str, Any]:
        """Its settings as a vector, list, number or category in an experiment file. Times and maps are the caller's."""
        optional = {"optional": True} if self._is_partial else {}
        if size := self._vector_size():
            return {"type": "vector", "size": size} | optional
        if separator := self._list_separator():
            return {"type": "list", "separator": separator} | optional
        return {"type": "number" if self._is_quantity() else "category"} | optional

    def _vector_size(self) -> int | None:
        """The size of its vectors, or None unless nearly all cells hold equally many measurements.

        Whole numbers count as those only if some are negative, as a quantized embedding's are and ids are not.
        """
        if self._is_numeric:
            return None
        texts = self._texts[:: max(1, len(self._texts) // _SAMPLED_VECTORS)]
        cells = [items for items in map(or_none(vector_items), texts) if items != []]
        lists = [[str(item).strip() for item in items or ()] for items in cells]
        size, count = max(Counter(map(len, lists)).items(), key=itemgetter(1), default=(0, 0))
        if not (1 < size <= MAX_VECTOR_SIZE and is_negligible(len(lists) - count, len(lists))):
            return None
        members = set(chain.from_iterable(lists))
        negative = [member for member in members if member.startswith("-")]
        is_quantized = len(negative) > _MIN_NEGATIVE_SHARE * len(members) and all(map(PLAIN_NUMBER.fullmatch, members))
        return size if is_quantized or holds_measurements(lists) else None

    def _list_separator(self) -> str | None:
        """The separator of its members, or None if it does not hold lists."""
        if self._texts and not self.map_entries and not self._is_common(lambda text: not _PRINTED_LIST.fullmatch(text)):
            return ","
        is_named_as_list = hints.suggests(self.name, hints.LIST)
        if self._is_numeric and not is_named_as_list:
            return None
        for separator in _SEPARATORS:
            if not self._is_common(methodcaller("count", separator)):
                continue
            # Spaces are in ordinary names too, so they separate only numbers, unless the column is named as a list.
            is_member = (PLAIN_NUMBER if separator == " " and not is_named_as_list else _MEMBER).fullmatch
            lists = [text.split(separator) for text in self._texts if separator in text]
            if len(lists) > _MIN_SEPARATED_SHARE * len(self._texts) and is_negligible(
                sum(not all(map(is_member, members)) for members in lists), len(lists)
            ):
                return separator
        return None

    def _is_quantity(self) -> bool:
        """Whether it holds numbers whose order means something, unlike ids and codes. A leading zero marks a code."""
        if not self._is_numeric or hints.suggests(self.name, hints.ID) or self._is_common(re.compile(r"0\d").match):
            return False
        values, counts = np.unique(self.numbers[~np.isnan(self.numbers)], return_counts=True)
        if not len(values):
            return False
        is_whole = values % 1 == 0
        if not is_negligible(int(counts[~is_whole].sum()), int(counts.sum())):
            return True
        values, counts = values[is_whole], counts[is_whole]
        if hints.suggests(self.name, hints.QUANTITY):
            return len(values) > 2
        if len(values) <= _MAX_CODE_VALUES or np.median(np.abs(values)) >= _MIN_ID_MAGNITUDE:
            return False
        # A count's neighbouring values are about as frequent as each other, and small ones are commoner than large.
        next_counts = np.where(np.diff(values, append=np.inf) == 1, np.roll(counts, -1), 0)  # of each value plus one
        noise = 2 * np.sqrt(counts).sum()
        is_smooth = np.abs(counts - next_counts).sum() < _MAX_ROUGHNESS * counts.sum() + noise
        in_lower_half = values <= values[0] + np.ptp(values) / 2
        return bool(is_smooth and counts[in_lower_half].sum() > _MIN_LOWER_HALF_SHARE * counts.sum())

    def why_useless(self) -> str | None:
        """The reason why it cannot be a feature as it stands, for the user; None if it can."""
        if self.num_distinct == 1:
            return "the same in every row"
        if self.map_entries:
            return "nested, or a map: flatten it, or see `from` in docs/configuration.md"
        max_distinct = _MAX_DISTINCT_SHARE * len(self.codes)
        if self.feature["type"] == "category" and self.num_distinct > max_distinct > _MIN_ROW_ID_VALUES:
            return "different in (nearly) every row, like a row id"
        if self.feature["type"] in ("number", "vector"):
            return None
        parse = CURRENT.rule(Feature(**self.feature))
        values = list(map(or_none(parse), self._texts))
        if not is_negligible(values.count(None), len(values)):
            try:
                parse(self._texts[values.index(None)])
            except BadValue as error:
                return str(error)
        return why_not_categorical(filter(None, values)) if self.feature["type"] == "list" else None

    def first_position(self) -> int | str:
        """For a column of ad positions, the one to score at: the lowest number, or the commonest text."""
        if self._is_numeric and self._texts:
            return int(np.nanmin(self.numbers))
        return str(self._chunk.columns[self.name].drop_nulls().mode().sort()[0])

    def bins(self) -> NDArray[np.intp]:
        """Each row's bin, to count clicks by: a number's quantile, whether a time or a vector is there, or its code."""
        if self.is_time:
            return np.where(self.times == NO_TIME, 0, 1)
        if self.feature["type"] == "vector":
            return np.where(self._is_filled[self.codes], 1, 0)
        if self.feature["type"] != "number":
            return self.codes
        ordered = np.sort(self.numbers)
        return np.searchsorted(np.unique(ordered[:: max(1, len(ordered) // _NUMBER_BINS)]), self.numbers)
