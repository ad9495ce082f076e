"""One feature's share of the embedding table.

Row 0 of the table is padding for lists, and stays zero. Each field then has a row for a missing
value, a row for rare and unseen values, and a row for each known value or bucket.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.keys import NO_HASH, Hashes, positions, value_hash
from clickscore.data.values import number, reader_of, text_hash
from clickscore.schema import Feature

Rows = NDArray[np.int32]
PADDING = 0


class Field(ABC):
    def __init__(self, name: str, feature: Feature, start: int, known: int) -> None:
        self.name, self.feature = name, feature
        self.missing, self.unseen, self.first_known = start, start + 1, start + 2
        self.end = self.first_known + known

    @abstractmethod
    def rows(self, value: object) -> list[int]:
        """The rows of one raw value. Only a list has more than one."""

    @abstractmethod
    def column(self, chunk: Chunk) -> Rows:
        """The rows of a whole column: (rows, 1), or for a list (rows, longest) with padding."""


class NumberField(Field):
    """A value equal to an edge falls in the bucket above it."""

    def __init__(self, name: str, feature: Feature, start: int, edges: Sequence[float]) -> None:
        super().__init__(name, feature, start, len(edges) + 1)
        self.edges = np.array(edges, np.float64)

    def _rows_of(self, numbers: NDArray[np.float64]) -> Rows:
        buckets = self.first_known + self.edges.searchsorted(numbers, side="right")
        return np.where(np.isnan(numbers), self.missing, buckets).astype(np.int32)

    def rows(self, value: object) -> list[int]:
        amount = number(value)
        if amount is None:
            return [self.missing]
        return [self.first_known + int(self.edges.searchsorted(amount, side="right"))]

    def column(self, chunk: Chunk) -> Rows:
        numbers, codes = chunk.convert(self.name, number)
        return self._rows_of(np.array(numbers, np.float64))[codes, None]


class CategoryField(Field):
    """`hashes` is sorted, and may be memory-mapped."""

    def __init__(self, name: str, feature: Feature, start: int, hashes: Hashes) -> None:
        super().__init__(name, feature, start, len(hashes))
        self.hashes = hashes
        self._searchable = hashes.data

    def _row_of(self, wanted: int) -> int:
        if wanted == NO_HASH:
            return self.missing
        at = bisect_left(self._searchable, wanted)
        found = at < len(self._searchable) and self._searchable[at] == wanted
        return self.first_known + at if found else self.unseen

    def rows_of_hashes(self, wanted: Hashes) -> Rows:
        rows = self.first_known + positions(self.hashes, wanted)  # one before the first known is `unseen`
        return np.where(wanted == NO_HASH, self.missing, rows).astype(np.int32)

    def rows(self, value: object) -> list[int]:
        return [self._row_of(value_hash(value))]

    def column(self, chunk: Chunk) -> Rows:
        hashes, codes = chunk.convert(self.name, value_hash)
        return self.rows_of_hashes(np.array(hashes, np.uint64))[codes, None]


class ListField(CategoryField):
    """An empty list is missing."""

    def _hashes_of(self, value: object) -> list[int]:
        return list(map(text_hash, reader_of(self.feature)(value))) or [NO_HASH]

    def rows(self, value: object) -> list[int]:
        return list(map(self._row_of, self._hashes_of(value)))

    def column(self, chunk: Chunk) -> Rows:
        lists, codes = chunk.convert(self.name, self._hashes_of)
        rows = self.rows_of_hashes(np.fromiter(chain.from_iterable(lists), np.uint64))
        return padded(rows, np.fromiter(map(len, lists), np.int64))[codes]


def padded(members: Rows, lengths: NDArray[np.int64]) -> Rows:
    """Lists that lie end to end, as one row each."""
    block = np.full((len(lengths), lengths.max(initial=1)), PADDING, np.int32)
    block[np.arange(block.shape[1]) < lengths[:, None]] = members
    return block
