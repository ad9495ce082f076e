"""Clicks for each user, ad and pair of them, beside the log's own columns, for the leak gate.

A join that was made before the log was written leaves such a column the same for all of a key's rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Feature, Schema
from clickscore.tables.joins import JoinedChunk
from clickscore.values.hashing import NO_HASH, Hashes
from clickscore.values.times import NO_TIME
from clickscore_training.data.click_log import Impressions
from clickscore_training.data.splitmix import hash_pairs, mixed

_MAX_GROUPS, _MAX_CELLS = 50_000, 1_000_000  # more would show rarer leaks, and cost more of each chunk's time


def amounts(reading: ParsedColumn, feature: Feature, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    """A number's value, a list's length, and else 1 where there is a value; NaN for a missing number."""
    if feature.type == "number":
        return reading.values[rows]
    if feature.type == "list":
        return np.where(reading.values[reading.lengths.cumsum() - 1] == NO_HASH, 0.0, reading.lengths)[
            reading.codes[rows]
        ]
    return np.where(reading.values == (NO_TIME if feature.type == "timestamp" else NO_HASH), 0.0, 1.0)[
        reading.codes[rows]
    ]


class ColumnTally:
    """A sample of groups, each with all of its rows: its `rows` and `clicks`, and each feature's range of amounts."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features, self._size = features, min(_MAX_GROUPS, _MAX_CELLS // max(len(features), 1))
        self._table, self._largest = pl.DataFrame(), np.uint64(2**64 - 1)

    def add(self, groups: Hashes, clicks: NDArray[np.bool_], readings: Mapping[str, ParsedColumn]) -> None:
        if len(distinct := np.unique(groups[groups <= self._largest])) > self._size:
            self._largest = distinct[self._size]
        rows = np.flatnonzero(groups <= self._largest)
        added = {"group": groups[rows], "clicks": clicks[rows].astype(np.float64), "rows": np.ones(len(rows))}
        for at, (name, feature) in enumerate(self.features.items()):
            added[f"low {at}"] = added[f"high {at}"] = np.nan_to_num(
                amounts(readings[name], feature, rows), nan=-np.inf
            )
        merged = pl.concat([self._table, pl.DataFrame(added)]).group_by("group")
        table = merged.agg(pl.col("clicks", "rows").sum(), pl.col("^low .*$").min(), pl.col("^high .*$").max())
        self._table = table.select(list(added)).bottom_k(self._size, by="group")
        self._largest = self._table["group"].to_numpy().max() if len(table) > self._size else self._largest

    def counts(self) -> Sequence[NDArray[np.float64]]:
        return [self._table[name].to_numpy() for name in ("clicks", "rows")]

    def lowest(self, name: str) -> tuple[NDArray[np.float64], bool]:
        """Each group's lowest amount, with NaN for missing; and whether nearly all repeated groups have only that."""
        low, high = (self._table[f"{end} {list(self.features).index(name)}"].to_numpy() for end in ("low", "high"))
        return np.where(np.isinf(low), np.nan, low), bool((low != high).sum() <= 0.01 * (self.counts()[1] > 1).sum())


class ClicksByColumn:
    def __init__(self, schema: Schema, log_columns: list[str]) -> None:
        self._schema, self._log_columns, self._rows = schema, log_columns, 0
        self.tallies: dict[tuple[str, ...], ColumnTally] = {}  # by the columns that make a group

    def add(self, rows: Impressions, readings: Mapping[str, ParsedColumn], hashes: Callable[[str], Hashes]) -> None:
        chunk = rows.chunk
        if not self._rows:
            own = {name: self._schema.features[name] for name in self._log_columns}
            self.tallies = {keys: ColumnTally(own) for keys in self._groupings(chunk, readings) if own}
        for keys, of_columns in self.tallies.items():
            groups = reduce(
                hash_pairs,
                map(hashes, keys),
                np.zeros(1, np.uint64) if keys else mixed(rows.draws.view(np.uint64) + np.uint64(self._rows)),
            )
            of_columns.add(groups, rows.labels.clicks, readings)
        self._rows += len(chunk)

    def _groupings(self, chunk: JoinedChunk, readings: Mapping[str, ParsedColumn]) -> list[tuple[str, ...]]:
        """The user, the ad, both, and each row alone: by the entities' keys, or else the most varied categories."""
        categories = [name for name, feature in self._schema.features.items() if feature.type == "category"]
        varied = sorted(categories, key=lambda name: -len(readings[name].values))
        names = [*(entity.key for entity in self._schema.entities.values() if entity.key in chunk.columns), *varied]
        by_side = {self._schema.column_sides[name]: name for name in reversed(names)}
        keys = list(dict.fromkeys([*(by_side[side] for side in ("context", "candidate") if side in by_side), *names]))[
            :2
        ]
        return list(dict.fromkeys([*((key,) for key in keys), tuple(keys), ()]))
