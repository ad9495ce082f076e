"""Clicks beside what the features say of each key and of each user x ad pair, for the leak gate."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.tables.joins import Joiner
from clickscore.values.chunks import Indices
from clickscore.values.hashing import NO_ROW
from clickscore_training.data.click_log import ClickLog, Impressions


class ClicksByKey:
    """For each row of the tables that have no time; each array's last entry is for keys that the table lacks."""

    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self.tables = {name: table for name, table in joiner.tables.items() if not schema.entities[name].time}
        self._negative_rate = negative_rate
        # By entity: clicks, rows as logged, and impressions before non-clicks were sampled down.
        self.in_use, self.unused = (
            {name: np.zeros((3, 1 + len(next(iter(table.columns.values()))))) for name, table in self.tables.items()}
            for _ in range(2)
        )

    def add(self, rows: Impressions) -> None:
        self._count(self.in_use, rows.chunk.table_rows, rows.labels.clicks)

    def add_unused(self, log: ClickLog) -> None:
        """A table that was computed from the whole log explains a window of it only in part."""
        with suppress(InputError):  # those rows need not be readable
            for table_rows, clicks in log.unused_matches(self.tables) if self.tables else ():
                self._count(self.unused, table_rows, clicks)

    def _count(
        self, totals: Mapping[str, NDArray[np.float64]], matches: Mapping[str, Indices], clicks: NDArray[np.bool_]
    ) -> None:
        for entity in totals.keys() & matches.keys():
            table_rows = np.where(matches[entity] == NO_ROW, totals[entity].shape[1] - 1, matches[entity])
            amounts = clicks.astype(np.float64), np.ones(len(clicks)), np.where(clicks, 1, 1 / self._negative_rate)
            for total, amount in zip(totals[entity], amounts, strict=True):
                np.add.at(total, table_rows, amount)
