"""One feature's share of the embedding table.

Row 0 of the table is padding for lists, and stays zero. Each field then has a row for a missing
value, a row for rare and unseen values, and a row for each known value or bucket.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import isfinite
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.encoding.ragged import IdArray, Ragged
from clickscore.schema import Feature
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.hashing import NO_HASH, Hashes, hash_members, positions, value_hash
from clickscore.values.scalars import number
from clickscore.values.times import NO_TIME, time_of, to_datetime

_EDGES_COMPARED_IN_TURN = 200  # up to here, that is quicker than a binary search


class Field(ABC):
    def __init__(self, name: str, feature: Feature, start: int, known: int) -> None:
        self.name, self.feature = name, feature
        self.missing, self.unseen, self.first_known = start, start + 1, start + 2
        self.end = self.first_known + known

    @property
    def ids(self) -> IdArray:
        return np.concatenate([[self.missing], np.arange(self.unseen, self.end)], dtype=np.int32)

    @abstractmethod
    def encode(self, value: object) -> list[int]:
        """The rows of one raw value: one, unless they are to be summed."""

    @abstractmethod
    def encode_column(self, reading: ParsedColumn) -> IdArray | Ragged:
        """The rows of a whole column: (rows, 1) unless they are to be summed."""


class NumberField(Field):
    """A value equal to an edge falls in the bucket above it."""

    def __init__(self, name: str, feature: Feature, start: int, edges: Sequence[float]) -> None:
        super().__init__(name, feature, start, len(edges) + 1)
        self.edges = list(edges)

    def encode_one(self, value: object) -> int:
        amount = value if type(value) is float and isfinite(value) else number(value)
        return self.missing if amount is None else self.first_known + bisect_right(self.edges, amount)

    def encode(self, value: object) -> list[int]:
        return [self.encode_one(value)]

    def encode_column(self, reading: ParsedColumn) -> IdArray:
        numbers = reading.values
        if len(self.edges) <= _EDGES_COMPARED_IN_TURN:
            buckets: NDArray[Any] = np.zeros(len(numbers), np.uint8)
            for edge in self.edges:
                buckets += (numbers >= edge).view(np.uint8)
        else:
            buckets = np.searchsorted(self.edges, numbers, side="right")
        return np.where(np.isnan(numbers), np.int32(self.missing), self.first_known + buckets.astype(np.int32))[:, None]


class TimestampField(Field):
    """Two rows: the hour of the day and the weekday, in the feature's zone."""

    def __init__(self, name: str, feature: Feature, start: int) -> None:
        super().__init__(name, feature, start, 24 + 7)
        self._zone = ZoneInfo(feature.zone or "UTC")

    def _ids_at(self, microseconds: int) -> list[int]:
        local = to_datetime(microseconds).astimezone(self._zone)
        return [self.first_known + local.hour, self.first_known + 24 + local.weekday()]

    def encode(self, value: object) -> list[int]:
        moment = time_of(value, self.feature.format)
        return [self.missing] if moment is None else self._ids_at(moment)

    def encode_column(self, reading: ParsedColumn) -> Ragged:
        rows = [[self.missing] if moment == NO_TIME else self._ids_at(moment) for moment in reading.values.tolist()]
        return Ragged.of(np.concatenate(rows, dtype=np.int32), np.array(list(map(len, rows))), reading.codes)


def in_buckets(hashes: Hashes, buckets: int | None) -> Hashes:
    """With `hash_buckets`, the vocabulary holds bucket numbers, from 1, in place of hashes."""
    return np.where(hashes == NO_HASH, hashes, 1 + hashes % np.uint64(buckets)) if buckets else hashes


class CategoryField(Field):
    """`hashes` is sorted, and may be memory-mapped."""

    def __init__(self, name: str, feature: Feature, start: int, hashes: Hashes, grammar: Grammar = CURRENT) -> None:
        super().__init__(name, feature, start, len(hashes))
        self._rule = grammar.rule(feature)
        self.hashes, self._searchable, self._buckets = hashes, hashes.data, feature.hash_buckets

    def share(self, owner: "CategoryField") -> None:
        """Keep only the row for a missing value, and use the owner's rows for the rest."""
        self.hashes, self._searchable, self._buckets = owner.hashes, owner._searchable, owner._buckets
        self.unseen, self.first_known, self.end = owner.unseen, owner.first_known, owner.end

    def _id_of(self, wanted: int) -> int:
        if wanted == NO_HASH:
            return self.missing
        if self._buckets:
            wanted = 1 + wanted % self._buckets
        hashes = self._searchable
        at = bisect_left(hashes, wanted)
        return self.first_known + at if at < len(hashes) and hashes[at] == wanted else self.unseen

    def ids_of_hashes(self, wanted: Hashes) -> IdArray:
        rows = self.first_known + positions(self.hashes, in_buckets(wanted, self._buckets))  # -1 gives `unseen`
        return np.where(wanted == NO_HASH, self.missing, rows).astype(np.int32)

    def encode_one(self, value: object) -> int:
        return self._id_of(value_hash(value, self._rule))

    def encode(self, value: object) -> list[int]:
        return [self.encode_one(value)]

    def encode_column(self, reading: ParsedColumn) -> IdArray | Ragged:
        return self.ids_of_hashes(reading.values).take(reading.codes)[:, None]


class ListField(CategoryField):
    """An empty list is missing."""

    def encode(self, value: object) -> list[int]:
        return list(map(self._id_of, hash_members(value, self._rule)))

    def encode_column(self, reading: ParsedColumn) -> Ragged:
        return Ragged.of(self.ids_of_hashes(reading.values), reading.lengths, reading.codes)
