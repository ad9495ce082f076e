"""Clicks for each user x ad pair beside what a feature says of that pair, for the leak gate.

A map's feature says it outright. A list says whether it holds the row's ad, or another of the row's values; so
does a table's category, such as the last ad that a user clicked.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.data.chunks import Indices
from clickscore.data.hashing import NO_HASH, NO_ROW, Hashes, positions, read_hashes
from clickscore.data.joins import Joined
from clickscore.data.values import canonical_text
from clickscore.encoding.readings import Reading
from clickscore.schema import Schema
from clickscore_training.dataset.learned_rows import mixed
from clickscore_training.dataset.log import Impressions

_MAX_PAIRS = 50_000  # in a tally; more would show rarer leaks, and cost more of each chunk's time
_MAX_PARTNERS = 6  # of the most varied categories, which lists are searched for
_TRIAL_ROWS = 100_000  # after which a comparison that says nothing about clicks is dropped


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

    def tells_clicks_apart(self) -> bool:
        """For values that are true or false, by three standard errors."""
        inside, clicks, rows = (self.table[name].to_numpy() for name in ("value", "clicks", "rows"))
        rate = clicks.sum() / max(rows.sum(), 1)
        return bool(abs((clicks - rate * rows)[inside].sum()) > 3 * np.sqrt(rows[inside].sum() * rate * (1 - rate)))


class ClicksByPair:
    """`tallies` are by feature and by the column that is looked up in it."""

    def __init__(self, schema: Schema, untimed_columns: list[str]) -> None:
        self._schema, self._untimed_columns, self._rows = schema, untimed_columns, 0
        self.tallies: dict[tuple[str, str], PairTally] = {}

    def add(self, rows: Impressions, readings: Mapping[str, Reading]) -> None:
        chunk = rows.chunk

        @cache
        def hashes(name: str) -> Hashes:
            is_read = name in readings and self._schema.features[name].type == "category"
            return readings[name].values[readings[name].codes] if is_read else read_hashes(chunk, name, canonical_text)

        @cache
        def memberships(name: str) -> Hashes:
            reading = readings[name]
            return np.sort(_paired(np.arange(len(reading.lengths)).repeat(reading.lengths), reading.values))

        def values(name: str, partner: str, chosen: Indices) -> NDArray[np.generic]:
            feature, wanted = self._schema.features[name], hashes(partner)[chosen]
            if feature.source:
                return (hashes(name) if feature.type == "category" else readings[name].values)[chosen]
            if feature.type == "list":
                is_held = positions(memberships(name), _paired(readings[name].codes[chosen], wanted)) != NO_ROW
            else:
                is_held = hashes(name)[chosen] == wanted
            return np.where(wanted == NO_HASH, False, is_held)

        if not self._rows:
            self.tallies = {comparison: PairTally() for comparison in self._comparisons(chunk, readings)}
        for (name, partner), tally in self.tallies.items():
            column = self._schema.features[name].source or name
            entity = self._schema.entity_of(column) or ""
            if entity in chunk.table_rows:
                owners, has_record = hashes(self._schema.entities[entity].key), chunk.table_rows[entity] != NO_ROW
            else:
                owners, has_record = chunk.columns[column].hash().to_numpy(), np.ones(len(chunk), bool)
            tally.add(_paired(owners, hashes(partner)), has_record, rows.labels.clicks, partial(values, name, partner))
        if self._rows < _TRIAL_ROWS <= self._rows + len(chunk):
            self.tallies = {
                (name, partner): tally
                for (name, partner), tally in self.tallies.items()
                if self._schema.features[name].source or tally.tells_clicks_apart()
            }
        self._rows += len(chunk)

    def _comparisons(self, chunk: Joined, readings: Mapping[str, Reading]) -> list[tuple[str, str]]:
        features, keys = self._schema.features, sorted(self._schema.keys & chunk.columns.keys())
        categories = [name for name, feature in features.items() if feature.type == "category" and not feature.source]
        varied = sorted(categories, key=lambda name: -len(readings[name].values))[:_MAX_PARTNERS]
        comparisons = []
        for name, feature in features.items():
            if feature.at:
                partners = [feature.at] if feature.source in chunk.columns and feature.at in chunk.columns else []
            elif feature.type == "list":
                partners = [*keys, *varied, *(name for name in categories if name == feature.shares)]
            else:
                partners = [*keys, *varied[:1]] if name in categories and name in self._untimed_columns else []
            entity = self._schema.entity_of(name)
            own = [name, *self._schema.columns_of(entity), self._schema.entities[entity].key] if entity else [name]
            comparisons += [(name, partner) for partner in dict.fromkeys(partners) if partner not in own]
        return comparisons


def _paired(first: NDArray[np.integer], second: Hashes) -> Hashes:
    return mixed(mixed(first.astype(np.uint64) + np.uint64(1)) + second)
