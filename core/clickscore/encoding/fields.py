"""A `Field` class for each feature type, which maps the feature's values to its range of embedding ids.

Id 0 is padding for lists, and its embedding stays zero. Each field then has an id for a missing value, an id for rare
and unseen values, and an id for each known value or bucket.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import isfinite
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.encoding.ragged import PADDING, IdArray, Ragged
from clickscore.encoding.vectors import Scaling, Vectors
from clickscore.schema import Feature
from clickscore.values.chunks import first_occurrences
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.hashing import NO_HASH, Hashes, find_sorted, hash_members, value_hash
from clickscore.values.scalars import number
from clickscore.values.times import NO_TIME, time_of, to_datetime
from clickscore.values.vectors import is_given, vector

_MAX_EDGES_FOR_LINEAR_SCAN = 200  # up to here, comparing a column with each edge beats a binary search


class Field(ABC):
    """One feature's encoder. Its ids are `missing`, `unseen`, and the known values' from `first_known` up to `end`.

    A new feature type subclasses this, and is built in `Encoder.__init__`. Serving uses `encode` and training uses
    `encode_column`, so the two must agree.
    """

    def __init__(self, name: str, feature: Feature, start: int, num_known: int) -> None:
        self.name, self.feature = name, feature
        self.missing, self.unseen, self.first_known = start, start + 1, start + 2
        self.end = self.first_known + num_known

    @property
    def ids(self) -> IdArray:
        """Every id of this field, including those that it shares with another."""
        return np.concatenate([[self.missing], np.arange(self.unseen, self.end)], dtype=np.int32)

    def is_missing(self, ids: IdArray) -> NDArray[np.bool_]:
        """Whether each value is missing, given its ids along the last axis. A list is, if all its members are."""
        return np.asarray(((ids == self.missing) | (ids == PADDING)).all(axis=-1))

    @abstractmethod
    def encode(self, value: object) -> list[int]:
        """Return the ids of one raw value: one id, or several whose embeddings are summed."""

    @abstractmethod
    def encode_column(self, parsed: ParsedColumn) -> IdArray | Ragged:
        """Return the ids of a whole column: (num_rows, 1) for a single-valued feature, and otherwise ragged."""


class NumberField(Field):
    """A number, encoded as its bucket. A value equal to an edge falls in the bucket above it."""

    def __init__(self, name: str, feature: Feature, start: int, edges: Sequence[float]) -> None:
        super().__init__(name, feature, start, len(edges) + 1)
        self.edges = list(edges)
        # NaN sorts after infinity, so a search finds it one place past the last bucket.
        self._sorted_edges = np.array([*edges, np.inf])
        self._ids_by_place = np.array([*range(self.first_known, self.end), self.missing], np.int32)

    def encode_one(self, value: object) -> int:
        """Return the id of one raw value."""
        amount = value if type(value) is float and isfinite(value) else number(value)
        return self.missing if amount is None else self.first_known + bisect_right(self.edges, amount)

    def encode(self, value: object) -> list[int]:
        return [self.encode_one(value)]

    def encode_numbers(self, numbers: NDArray[np.float64]) -> IdArray:
        """Return the id of each finite number, and `missing` for NaN."""
        return self._ids_by_place.take(self._sorted_edges.searchsorted(numbers, "right"))

    def encode_column(self, parsed: ParsedColumn) -> IdArray:
        numbers = parsed.values
        if len(self.edges) > _MAX_EDGES_FOR_LINEAR_SCAN:
            return self.encode_numbers(numbers)[:, None]
        buckets = np.zeros(len(numbers), np.uint8)
        for edge in self.edges:
            buckets += (numbers >= edge).view(np.uint8)
        return np.where(np.isnan(numbers), np.int32(self.missing), self.first_known + buckets.astype(np.int32))[:, None]


class TimestampField(Field):
    """A time, encoded as two ids: the hour of the day and the weekday, in the feature's zone."""

    def __init__(self, name: str, feature: Feature, start: int) -> None:
        super().__init__(name, feature, start, 24 + 7)
        self._zone = ZoneInfo(feature.zone or "UTC")

    def _ids_at(self, microseconds: int) -> list[int]:
        local = to_datetime(microseconds).astimezone(self._zone)
        return [self.first_known + local.hour, self.first_known + 24 + local.weekday()]

    def encode(self, value: object) -> list[int]:
        moment = time_of(value, self.feature.format)
        return [self.missing] if moment is None else self._ids_at(moment)

    def encode_column(self, parsed: ParsedColumn) -> Ragged:
        id_lists = [[self.missing] if moment == NO_TIME else self._ids_at(moment) for moment in parsed.values.tolist()]
        return Ragged.of(np.concatenate(id_lists, dtype=np.int32), np.array(list(map(len, id_lists))), parsed.codes)


class VectorField(Field):
    """A vector, encoded as an id that says whether it is missing, and as its standardised floats.

    A missing vector's floats are zeros.
    """

    def __init__(self, name: str, feature: Feature, start: int, scaling: Scaling) -> None:
        super().__init__(name, feature, start, 1)
        self.scaling, self.size = scaling, len(scaling.center)
        self.packed_missing = bytes(np.zeros(self.size, np.float32))

    def encode(self, value: object) -> list[int]:
        return [self.missing if vector(value, self.feature) is None else self.first_known]

    def encode_column(self, parsed: ParsedColumn) -> IdArray:
        return np.where(is_given(parsed.values), self.first_known, self.missing).astype(np.int32)[parsed.codes, None]

    def packed_floats(self, value: object) -> bytes:
        """Return the bytes of one raw value's floats. A missing one gives the very object `packed_missing`."""
        floats = vector(value, self.feature)
        return self.packed_missing if floats is None else self.scaling.apply(floats).tobytes()

    def column_floats(self, parsed: ParsedColumn) -> Vectors:
        """Return the floats of a whole column."""
        floats = self.scaling.apply(parsed.values)
        floats[~is_given(parsed.values)] = 0
        return Vectors(floats, parsed.codes)


def to_hash_buckets(hashes: Hashes, buckets: int | None) -> Hashes:
    """Map hashes to bucket numbers from 1, which the vocabulary of a feature with `hash_buckets` holds.

    NO_HASH stays as it is, and so does every hash if there are no buckets.
    """
    return np.where(hashes == NO_HASH, hashes, 1 + hashes % np.uint64(buckets)) if buckets else hashes


class CategoryField(Field):
    """A category, encoded by its hash's index in the vocabulary `hashes`, which is sorted and may be memory-mapped."""

    def __init__(self, name: str, feature: Feature, start: int, hashes: Hashes, grammar: Grammar = CURRENT) -> None:
        super().__init__(name, feature, start, len(hashes))
        self._rule = grammar.rule(feature)
        self.hashes, self._searchable, self._buckets = hashes, hashes.data, feature.hash_buckets

    def share(self, owner: "CategoryField") -> None:
        """Use the owner's vocabulary and ids. Only the id for a missing value stays this field's."""
        self.hashes, self._searchable, self._buckets = owner.hashes, owner._searchable, owner._buckets
        self.unseen, self.first_known, self.end = owner.unseen, owner.first_known, owner.end

    def _id_of(self, hashed: int) -> int:
        if hashed == NO_HASH:
            return self.missing
        if self._buckets:
            hashed = 1 + hashed % self._buckets
        hashes = self._searchable
        index = bisect_left(hashes, hashed)
        return self.first_known + index if index < len(hashes) and hashes[index] == hashed else self.unseen

    def ids_of_hashes(self, hashes: Hashes) -> IdArray:
        """Return the id of each hash."""
        ids = self.first_known + find_sorted(self.hashes, to_hash_buckets(hashes, self._buckets))  # -1 gives `unseen`
        return np.where(hashes == NO_HASH, self.missing, ids).astype(np.int32)

    def encode_one(self, value: object) -> int:
        """Return the id of one raw value."""
        return self._id_of(value_hash(value, self._rule))

    def encode(self, value: object) -> list[int]:
        return [self.encode_one(value)]

    def encode_column(self, parsed: ParsedColumn) -> IdArray | Ragged:
        return self.ids_of_hashes(parsed.values).take(parsed.codes)[:, None]


class ListField(CategoryField):
    """A list of categories, encoded as an id for each member. An empty list is missing."""

    def encode(self, value: object) -> list[int]:
        return list(map(self._id_of, hash_members(value, self._rule)))

    def encode_column(self, parsed: ParsedColumn) -> Ragged:
        firsts = first_occurrences(pl.Series(parsed.values))  # members repeat from list to list, and a search is dear
        is_first = firsts == np.arange(len(firsts))
        ids = np.empty(len(firsts), np.int32)
        ids[is_first] = self.ids_of_hashes(parsed.values[is_first])
        return Ragged.of(ids[firsts], parsed.lengths, parsed.codes)
