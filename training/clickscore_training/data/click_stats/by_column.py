"""Counts clicks for each user, ad, user x ad pair and single row, beside the features that are columns of the log.

A leaky table may have been joined before the log was written. Its columns are then the same in all of a key's rows,
which tells them from honest running counts. Single rows expose what follows a click, such as a dwell time.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Feature, Schema
from clickscore.tables.joins import JoinedChunk
from clickscore.values.chunks import Indices
from clickscore.values.hashing import NO_HASH, Hashes
from clickscore.values.times import NO_TIME
from clickscore.values.vectors import is_given
from clickscore_training.data.click_log import LogChunk
from clickscore_training.data.splitmix import hash_pairs, mix_bits

# Groups in a tally, and groups times features. More shows rarer leaks, and takes more of each chunk's time.
_MAX_GROUPS, _MAX_CELLS = 50_000, 1_000_000
# The share of the groups with several rows in which a feature may vary, and still count as constant. More catches
# joins with a few stray rows, and less keeps slowly changing honest features from being tested as constants.
_MAX_VARYING_SHARE = 0.01


def _magnitudes(column: ParsedColumn, feature: Feature, indices: Indices) -> NDArray[np.float64]:
    """A feature as one number in each of these rows.

    That is a number's value, or NaN if it is missing; a list's length; and otherwise 1 for a value and 0 for none.
    """
    if feature.type == "number":
        return column.values[indices]
    if feature.type == "list":  # missing members do not count, and an empty list has one of those
        lengths = np.add.reduceat(column.values != NO_HASH, column.lengths.cumsum() - column.lengths, dtype=np.float64)
        return np.asarray(lengths[column.codes[indices]])
    if feature.type == "vector":
        return is_given(column.values)[column.codes[indices]].astype(np.float64)
    is_missing = column.values == (NO_TIME if feature.type == "timestamp" else NO_HASH)
    return np.where(is_missing, 0.0, 1.0)[column.codes[indices]]


class ColumnTally:
    """The counts under one way of grouping rows, over a sample of the groups.

    For each group it keeps the clicks, the number of rows, and each feature's lowest and highest magnitude.
    """

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features = features
        self._max_groups = min(_MAX_GROUPS, _MAX_CELLS // max(len(features), 1))
        self._table = pl.DataFrame()
        self._max_hash = np.uint64(2**64 - 1)  # groups up to this one are sampled; it only falls

    def add(self, groups: Hashes, clicks: NDArray[np.bool_], parsed: Mapping[str, ParsedColumn]) -> None:
        """Count a chunk's rows, given the hash of each row's group."""
        distinct = np.unique(groups[groups <= self._max_hash])
        if len(distinct) > self._max_groups:  # spare the work on rows whose groups would be dropped below
            self._max_hash = distinct[self._max_groups]
        indices = np.flatnonzero(groups <= self._max_hash)
        added = {
            "group": groups[indices],
            "clicks": clicks[indices].astype(np.float64),
            "num_rows": np.ones(len(indices)),
        }
        for index, (name, feature) in enumerate(self.features.items()):
            # A missing number is -inf, so that it counts as a value of its own in the minimum and the maximum.
            magnitudes = np.nan_to_num(_magnitudes(parsed[name], feature, indices), nan=-np.inf)
            added[f"low {index}"] = added[f"high {index}"] = magnitudes
        grouped = pl.concat([self._table, pl.DataFrame(added)]).group_by("group")
        table = grouped.agg(pl.col("clicks", "num_rows").sum(), pl.col("^low .*$").min(), pl.col("^high .*$").max())
        self._table = table.select(list(added)).bottom_k(self._max_groups, by="group")
        if len(table) > self._max_groups:
            self._max_hash = self._table["group"].to_numpy().max()

    def counts(self) -> Sequence[NDArray[np.float64]]:
        """Two arrays: each group's clicks, and its number of rows."""
        return [self._table[name].to_numpy() for name in ("clicks", "num_rows")]

    def lowest(self, name: str) -> tuple[NDArray[np.float64], bool]:
        """A feature's lowest magnitude in each group (NaN if ever missing), and whether groups keep it constant."""
        index = list(self.features).index(name)
        low, high = self._table[f"low {index}"].to_numpy(), self._table[f"high {index}"].to_numpy()
        _, row_counts = self.counts()
        is_constant = (low != high).sum() <= _MAX_VARYING_SHARE * (row_counts > 1).sum()
        return np.where(np.isinf(low), np.nan, low), bool(is_constant)


class ClicksByColumn:
    """A `ColumnTally` of the log's own features for each way of grouping rows. The first chunk decides the ways."""

    def __init__(self, schema: Schema, log_features: list[str]) -> None:
        self._schema = schema
        self._features = {name: schema.features[name] for name in log_features}
        self._num_rows = 0
        self.tallies: dict[tuple[str, ...], ColumnTally] = {}  # by the columns that make a group; () for single rows

    def add(self, rows: LogChunk, parsed: Mapping[str, ParsedColumn], hashes_of: Callable[[str], Hashes]) -> None:
        """Count a chunk. `hashes_of` gives the hash of each row's value in a column."""
        if not self._num_rows and self._features:
            self.tallies = {keys: ColumnTally(self._features) for keys in self._choose_groupings(rows.chunk, parsed)}
        for keys, tally in self.tallies.items():
            if keys:
                groups = reduce(hash_pairs, map(hashes_of, keys), np.zeros(1, np.uint64))
            else:  # a hash of its own for each row; draws alone repeat from one split's files to the next
                groups = mix_bits(rows.draws.view(np.uint64) + np.uint64(self._num_rows))
            tally.add(groups, rows.labels.clicks, parsed)
        self._num_rows += len(rows.chunk)

    def _choose_groupings(self, chunk: JoinedChunk, parsed: Mapping[str, ParsedColumn]) -> list[tuple[str, ...]]:
        """The columns to group by: the user's, the ad's, both, and none.

        Those two are the first entity key of the context and of the candidate, or else their most varied categories.
        """
        categories = [name for name, feature in self._schema.features.items() if feature.type == "category"]
        by_cardinality = sorted(categories, key=lambda name: -len(parsed[name].values))
        entity_keys = [entity.key for entity in self._schema.entities.values() if entity.key in chunk.columns]
        ranked = [*entity_keys, *by_cardinality]
        best_by_side = {self._schema.column_sides[name]: name for name in reversed(ranked)}
        best = [best_by_side[side] for side in ("context", "candidate") if side in best_by_side]
        keys = list(dict.fromkeys([*best, *ranked]))[:2]  # if one side has no column, the other gives both
        return list(dict.fromkeys([*((key,) for key in keys), tuple(keys), ()]))
