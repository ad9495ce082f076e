"""Counts clicks for each user x ad pair, beside what a feature says of that pair.

This exposes leaks that no count by user shows, such as a list of the ads that a user clicked in this log. Each feature
is probed with a value from the row, most often its ad:

- a feature that is read from a map says the map's entry for the probe;
- a list says whether it holds the probe;
- a table's category, such as the last ad that a user clicked, says whether it equals the probe.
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
from clickscore.values.hashing import NO_HASH, NOT_FOUND, Hashes, find_sorted, read_hashes
from clickscore.values.scalars import canonical_text
from clickscore_training.data.click_log import LogChunk
from clickscore_training.data.splitmix import hash_pairs

# Entries in a tally. More shows rarer leaks, and takes more of each chunk's time.
_MAX_PAIRS = 50_000
# Categories that each list is probed with besides the keys, those with the most values first. More finds lists of
# coarser things, such as clicked topics, and each costs a tally for every list.
_MAX_PROBE_CATEGORIES = 6
# A table's category is probed with a column only if they have this many values in common, and those are more than this
# share of the category's. More misses small catalogues, and less pairs up columns that share a few codes by chance.
_MIN_SHARED_VALUES, _MIN_SHARED_SHARE = 20, 0.5
# Distinct pairs for each entry of a tally, for its feature to count as constant. More misses leaks with a few stray
# values, and less tests honest running counts as if they were constant.
_MIN_CONSTANT_SHARE = 0.99


class PairTally:
    """The counts for one feature under one probe column, over a sample of the pairs.

    `table` has the columns `pair` (a hash), `value` (what the feature says of it), `clicks` and `num_rows`. A pair
    whose value changes during the log has an entry for each value.
    """

    def __init__(self) -> None:
        self.table = pl.DataFrame()
        self._max_hash = np.uint64(2**64 - 1)  # pairs up to this one are sampled; it only falls

    def add(
        self,
        pairs: Hashes,
        is_used: NDArray[np.bool_],
        clicks: NDArray[np.bool_],
        values_of: Callable[[Indices], NDArray[np.generic]],
    ) -> None:
        """Count a chunk's rows. `values_of` is asked only about those whose pair is sampled, which saves most work."""
        indices = np.flatnonzero(is_used & (pairs <= self._max_hash))
        added = pl.DataFrame(
            {"pair": pairs[indices], "value": values_of(indices), "clicks": clicks[indices].astype(np.int64)}
        )
        added = added.with_columns(num_rows=pl.lit(1, pl.Int64))
        table = pl.concat([self.table, added]).group_by("pair", "value").agg(pl.col("clicks", "num_rows").sum())
        if len(table) > _MAX_PAIRS:
            self._max_hash = np.partition(table["pair"].to_numpy(), _MAX_PAIRS)[_MAX_PAIRS]
        self.table = table.filter(pl.col("pair") <= int(self._max_hash))

    def is_constant(self) -> bool:
        """Whether nearly every pair keeps one value throughout the log."""
        return self.table["pair"].n_unique() >= _MIN_CONSTANT_SHARE * len(self.table)


class ClicksByPair:
    """A `PairTally` for each feature and each column that it is probed with. The first chunk decides those."""

    def __init__(self, schema: Schema, untimed_columns: list[str]) -> None:
        """`untimed_columns` are those that are joined from entity tables with no time."""
        self._schema = schema
        self._untimed_columns = untimed_columns
        self._num_rows = 0
        self.tallies: dict[tuple[str, str], PairTally] = {}  # by feature and probe column

    def add(self, rows: LogChunk, parsed: Mapping[str, ParsedColumn], hashes_of: Callable[[str], Hashes]) -> None:
        """Count a chunk. `hashes_of` gives the hash of each row's value in a column."""
        chunk = rows.chunk

        @cache
        def memberships(name: str) -> Hashes:
            """A sorted hash for each member of each of a feature's distinct lists, paired with that list's code."""
            column = parsed[name]
            return np.sort(hash_pairs(np.arange(len(column.lengths)).repeat(column.lengths), column.values))

        def values_of(name: str, probe: str, indices: Indices) -> NDArray[np.generic]:
            """What a feature says of these rows' probes: a hash or a number from a map, and otherwise a boolean."""
            feature, wanted = self._schema.features[name], hashes_of(probe)[indices]
            if name in self._schema.map_features:
                return (hashes_of(name) if feature.type == "category" else parsed[name].values)[indices]
            if feature.type == "list":
                is_found = find_sorted(memberships(name), hash_pairs(parsed[name].codes[indices], wanted)) != NOT_FOUND
            else:
                is_found = hashes_of(name)[indices] == wanted
            return np.where(wanted == NO_HASH, False, is_found)

        if not self._num_rows:
            self.tallies = {name_and_probe: PairTally() for name_and_probe in self._choose_probes(chunk, parsed)}
        for (name, probe), tally in self.tallies.items():
            column = self._schema.map_features[name].map if name in self._schema.map_features else name
            entity = self._schema.entity_of(column) or ""
            if entity in chunk.table_indices:
                owners = hashes_of(self._schema.entities[entity].key)
                has_record = chunk.table_indices[entity] != NOT_FOUND
            else:  # a column of the log has no key, so rows with the same cell count as one user's
                owners = chunk.columns[column].hash().to_numpy()
                has_record = np.ones(len(chunk), bool)
            pairs = hash_pairs(owners, hashes_of(probe))
            tally.add(pairs, has_record, rows.labels.clicks, partial(values_of, name, probe))
        self._num_rows += len(chunk)

    def _choose_probes(self, chunk: JoinedChunk, parsed: Mapping[str, ParsedColumn]) -> list[tuple[str, str]]:
        """Each feature that may say something of a pair, with each column that may be the pair's other half."""
        features, map_features = self._schema.features, self._schema.map_features
        keys = sorted(self._schema.keys & chunk.columns.keys())
        categories = [
            name for name, feature in features.items() if feature.type == "category" and name not in map_features
        ]
        by_cardinality = sorted(categories, key=lambda name: -len(parsed[name].values))[:_MAX_PROBE_CATEGORIES]

        def shares_values(name: str, other: str) -> bool:
            is_shared = np.isin(parsed[name].values, read_hashes(chunk, other, canonical_text))
            min_shared = min(_MIN_SHARED_VALUES, len(chunk) // 100)  # a small log has few values
            return bool(is_shared.sum() >= min_shared and is_shared.mean() > _MIN_SHARED_SHARE)

        chosen = []
        for name, feature in features.items():
            if name in self._schema.history_features:
                continue
            if source := map_features.get(name):
                probes = [source.key] if source.map in chunk.columns and source.key in chunk.columns else []
            elif feature.type == "list":
                probes = [*keys, *by_cardinality, *(other for other in categories if other == feature.shares)]
            elif name in categories and name in self._untimed_columns:
                probes = [other for other in [*keys, *by_cardinality[:1]] if shares_values(name, other)]
            else:
                probes = []
            # The feature's own entity cannot be the other half of a pair.
            entity = self._schema.entity_of(name)
            excluded = [name, *self._schema.columns_of(entity), self._schema.entities[entity].key] if entity else [name]
            chosen += [(name, probe) for probe in dict.fromkeys(probes) if probe not in excluded]
        return chosen
