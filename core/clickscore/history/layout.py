"""How a model's history features map to tables: their keys, and their values from the tables' counts."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.history_schema import ClickedList, HistoryFeature, HistoryTable, KeyColumn
from clickscore.schema import Feature, Schema
from clickscore.values.hashing import NO_HASH, Hashes

Keys = NDArray[np.int64]  # signed, as SQLite's integers are; NO_HASH where a row has no key

_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # any large odd number would do, but stored keys depend on this one
# A click rate starts from the prior as if from this many impressions, or from as many as give one click if that is
# more. More steadies the rates of rare keys; less lets their first clicks show sooner.
_MIN_PRIOR_IMPRESSIONS = 3


class HistoryLayout:
    """A schema's history features, grouped into tables. Features with the same `by` share one."""

    def __init__(self, schema: Schema) -> None:
        assert schema.history
        self.schema, self.history = schema, schema.history
        names_by_keys: dict[tuple[tuple[KeyColumn, ...], ...], list[str]] = {}
        for name, feature in self.history.features.items():
            names_by_keys.setdefault(self._split_keys(feature), []).append(name)
        self.features_by_table = {self._table(names, *keys): names for keys, names in names_by_keys.items()}
        self.tables = list(self.features_by_table)
        # Tables with the same record keys, such as a user's counts and maps, are computed from the same partitions.
        groups: dict[tuple[KeyColumn, ...], list[HistoryTable]] = {}
        for table in self.tables:
            groups.setdefault(table.record_keys, []).append(table)
        self.table_groups = list(groups.values())
        self.table_of = {name: table for table, names in self.features_by_table.items() for name in names}
        # By number feature, the place of its impressions among its table's counts. Its clicks follow them.
        self._places = {
            name: 2 * self.table_of[name].windows_us.index(feature.window_us)
            for name, feature in self.history.features.items()
            if not feature.of
        }
        self.key_columns = {key.name: key for table in self.tables for key in table.record_keys + table.map_keys}
        self.listed_columns = sorted({listed.of for table in self.tables for listed in table.lists})

    def _split_keys(self, feature: HistoryFeature) -> tuple[tuple[KeyColumn, ...], tuple[KeyColumn, ...]]:
        """Split `by` into a record's keys and its map's.

        Counts by a user and an ad go in a map, so that a request reads one record. Lists would make a map too large,
        and a list in the context would need several, so those have a record for each combination instead.
        """
        keys = tuple(map(self._key_column, sorted(feature.by)))
        context = tuple(key for key in keys if self.schema.column_sides[key.name] == "context")
        if not self.is_by_user(context) or feature.of or any(key.is_list for key in context):
            return keys, ()
        return context, tuple(key for key in keys if key not in context)

    def is_by_user(self, keys: Iterable[KeyColumn]) -> bool:
        """Whether one of these columns is the context's, and identifies a user."""
        return any(self.schema.column_sides[key.name] == "context" and self.schema.is_user(key.name) for key in keys)

    def _key_column(self, name: str) -> KeyColumn:
        feature = self.schema.features.get(name, Feature())
        if feature.type == "list":
            return KeyColumn(name, separator=feature.separator, max_length=feature.max_length)
        return KeyColumn(name, edges=feature.buckets if isinstance(feature.buckets, tuple) else None)

    def _table(
        self, names: list[str], record_keys: tuple[KeyColumn, ...], map_keys: tuple[KeyColumn, ...]
    ) -> HistoryTable:
        features = self.history.features
        return HistoryTable(
            namespace=(self.history.experiment, self.history.label),
            record_keys=record_keys,
            map_keys=map_keys,
            map_size=self.history.map_size if map_keys else 0,
            windows_us=tuple(sorted({features[name].window_us for name in names if not features[name].of})),
            lists=tuple(sorted({self._clicked_list(name) for name in names if features[name].of})),
        )

    def _clicked_list(self, name: str) -> ClickedList:
        feature, max_length = self.history.features[name], self.schema.features[name].max_length
        assert feature.of and max_length
        return ClickedList(feature.of, feature.window_us, max_length)

    def list_index(self, name: str) -> int:
        """A `clicked` feature's place among its table's lists."""
        return self.table_of[name].lists.index(self._clicked_list(name))

    def number(self, name: str, counts: Sequence[NDArray[Any]] | NDArray[Any]) -> NDArray[np.float64]:
        """Compute `impressions` or `click_rate` from its table's float64 counts, in the order of `count_fields`."""
        feature, first = self.history.features[name], self._places[name]
        impressions: NDArray[np.float64] = counts[first]
        if feature.type == "impressions":
            return impressions
        prior = self.history.prior
        assert prior, "training sets it"
        prior_impressions = max(_MIN_PRIOR_IMPRESSIONS, 1 / prior)
        rates: NDArray[np.float64] = (counts[first + 1] + prior * prior_impressions) / (impressions + prior_impressions)
        return rates


def combine_keys(hashes: Sequence[Hashes]) -> Keys:
    """Make one key from each row's hashes in several columns. A row that lacks one of them has no key."""
    if len(hashes) == 1:
        return hashes[0].view(np.int64)
    keys: Keys = reduce(lambda key, other: (key * _KEY_MULTIPLIER + other) * np.logical_and(key, other), hashes).view(
        np.int64
    )
    return keys


def bucket_keys(numbers: NDArray[np.float64], edges: Sequence[float]) -> Hashes:
    """Stand-ins for the hashes of a number column: each bucket's own well-mixed value, and NO_HASH for NaN."""
    buckets = 1 + np.searchsorted(edges, numbers, side="right").astype(np.uint64)
    return np.where(np.isnan(numbers), np.uint64(NO_HASH), buckets * _KEY_MULTIPLIER ^ _KEY_MULTIPLIER >> buckets)
