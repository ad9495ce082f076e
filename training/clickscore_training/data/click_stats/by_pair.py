"""Clicks for each user x ad pair beside what a feature says of that pair, for the leak gate.

A map's feature says it outright. A list says whether it holds the row's ad, or another of the row's values; so
does a table's category, such as the last ad that a user clicked.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Schema
from clickscore.tables.joins import JoinedChunk
from clickscore.values.chunks import Indices
from clickscore.values.hashing import NO_HASH, NO_ROW, Hashes, positions, read_hashes
from clickscore.values.scalars import canonical_text
from clickscore_training.data.click_log import Impressions
from clickscore_training.data.splitmix import hash_pairs

_MAX_PAIRS = 50_000  # in a tally; more would show rarer leaks, and cost more of each chunk's time
_MAX_PARTNERS = 6  # of the most varied categories, which lists are searched for
_MIN_SHARED_VALUES = 20  # for a category to count as another column's value; few codes are shared by chance


class PairTally:
    """A sample of pairs, each with all of its rows: `pair`, `value`, `rows` and `clicks`."""

    def __init__(self) -> None:
        self.table, self._largest = pl.DataFrame(), np.uint64(2**64 - 1)

    def add(
        self,
        pairs: Hashes,
        is_used: NDArray[np.bool_],
        clicks: NDArray[np.bool_],
        values_of: Callable[[Indices], NDArray[np.generic]],
    ) -> None:
        rows = np.flatnonzero(is_used & (pairs <= self._largest))
        added = pl.DataFrame({"pair": pairs[rows], "value": values_of(rows), "clicks": clicks[rows].astype(np.int64)})
        added = added.with_columns(rows=pl.lit(1, pl.Int64))
        table = pl.concat([self.table, added]).group_by("pair", "value").agg(pl.col("clicks", "rows").sum())
        if len(table) > _MAX_PAIRS:
            self._largest = np.partition(table["pair"].to_numpy(), _MAX_PAIRS)[_MAX_PAIRS]
        self.table = table.filter(pl.col("pair") <= int(self._largest))


class ClicksByPair:
    """`tallies` are by feature and by the column that is looked up in it."""

    def __init__(self, schema: Schema, untimed_columns: list[str]) -> None:
        self._schema, self._untimed_columns, self._rows = schema, untimed_columns, 0
        self.tallies: dict[tuple[str, str], PairTally] = {}

    def add(self, rows: Impressions, readings: Mapping[str, ParsedColumn], hashes: Callable[[str], Hashes]) -> None:
        chunk = rows.chunk

        @cache
        def memberships(name: str) -> Hashes:
            reading = readings[name]
            return np.sort(hash_pairs(np.arange(len(reading.lengths)).repeat(reading.lengths), reading.values))

        def values(name: str, partner: str, chosen: Indices) -> NDArray[np.generic]:
            feature, wanted = self._schema.features[name], hashes(partner)[chosen]
            if name in self._schema.map_features:
                return (hashes(name) if feature.type == "category" else readings[name].values)[chosen]
            if feature.type == "list":
                is_held = positions(memberships(name), hash_pairs(readings[name].codes[chosen], wanted)) != NO_ROW
            else:
                is_held = hashes(name)[chosen] == wanted
            return np.where(wanted == NO_HASH, False, is_held)

        if not self._rows:
            self.tallies = {comparison: PairTally() for comparison in self._comparisons(chunk, readings)}
        for (name, partner), tally in self.tallies.items():
            column = self._schema.map_features[name].map if name in self._schema.map_features else name
            entity = self._schema.entity_of(column) or ""
            if entity in chunk.table_rows:
                owners, has_record = hashes(self._schema.entities[entity].key), chunk.table_rows[entity] != NO_ROW
            else:
                owners, has_record = chunk.columns[column].hash().to_numpy(), np.ones(len(chunk), bool)
            tally.add(
                hash_pairs(owners, hashes(partner)), has_record, rows.labels.clicks, partial(values, name, partner)
            )
        self._rows += len(chunk)

    def _comparisons(self, chunk: JoinedChunk, readings: Mapping[str, ParsedColumn]) -> list[tuple[str, str]]:
        features, keys = self._schema.features, sorted(self._schema.keys & chunk.columns.keys())
        from_maps = self._schema.map_features
        categories = [
            name for name, feature in features.items() if feature.type == "category" and name not in from_maps
        ]
        varied = sorted(categories, key=lambda name: -len(readings[name].values))[:_MAX_PARTNERS]

        def shares_values(name: str, other: str) -> bool:
            shared = np.isin(readings[name].values, read_hashes(chunk, other, canonical_text))
            return bool(shared.sum() >= min(_MIN_SHARED_VALUES, len(chunk) // 100) and shared.mean() > 0.5)

        comparisons = []
        for name, feature in features.items():
            if source := from_maps.get(name):
                partners = [source.key] if source.map in chunk.columns and source.key in chunk.columns else []
            elif feature.type == "list":
                partners = [*keys, *varied, *(name for name in categories if name == feature.shares)]
            else:
                is_stored = name in categories and name in self._untimed_columns
                partners = [other for other in [*keys, *varied[:1]] if is_stored and shares_values(name, other)]
            entity = self._schema.entity_of(name)
            own = [name, *self._schema.columns_of(entity), self._schema.entities[entity].key] if entity else [name]
            comparisons += [(name, partner) for partner in dict.fromkeys(partners) if partner not in own]
        return comparisons
