"""Counts clicks for each key of the entity tables, to expose a column such as a user's click rate over this log."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.tables.joins import Joiner
from clickscore.values.chunks import Indices
from clickscore.values.hashing import NOT_FOUND
from clickscore_training.data.click_log import ClickLog, LogChunk


class ClicksByKey:
    """Exact counts for every key of the entity tables that have no time.

    A table with a time is left out: its join gives a row only what was known before it, and a key has no one value.

    `in_use` counts the rows that the run reads, and `unused` those that `window` and `label_delay` leave out. Each
    holds a (3, keys + 1) array for each entity: clicks, logged rows, and the impressions that those rows stand for
    before non-clicks were sampled down. Keys are in the table's order. The last entry is for all that the table lacks.
    """

    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self.tables = {name: table for name, table in joiner.tables.items() if not schema.entities[name].time}
        self._negative_rate = negative_rate
        num_keys = {name: len(next(iter(table.columns.values()))) for name, table in self.tables.items()}
        self.in_use = {name: np.zeros((3, count + 1)) for name, count in num_keys.items()}
        self.unused = {name: np.zeros((3, count + 1)) for name, count in num_keys.items()}

    def add(self, rows: LogChunk) -> None:
        self._count(self.in_use, rows.chunk.table_indices, rows.labels.clicks)

    def add_unused(self, log: ClickLog) -> None:
        """Fill `unused`, with one more pass over the log. Call it once.

        A column that was computed from the whole log explains a window of it only in part, and could pass on that.
        """
        if not self.tables:
            return
        with suppress(InputError):  # rows that are not used need not be readable
            for matches, clicks in log.read_unused(self.tables):
                self._count(self.unused, matches, clicks)

    def _count(
        self, totals: Mapping[str, NDArray[np.float64]], matches: Mapping[str, Indices], clicks: NDArray[np.bool_]
    ) -> None:
        """Add rows to `totals`. `matches` has the index of each row's key in each entity's table."""
        for entity in totals.keys() & matches.keys():
            key_indices = np.where(matches[entity] == NOT_FOUND, totals[entity].shape[1] - 1, matches[entity])
            amounts = clicks.astype(np.float64), np.ones(len(clicks)), np.where(clicks, 1, 1 / self._negative_rate)
            for total, amount in zip(totals[entity], amounts, strict=True):
                np.add.at(total, key_indices, amount)
