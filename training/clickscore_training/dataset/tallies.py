"""Clicks beside what the features say of each key and of each user x ad pair, for the leak gate."""

from collections.abc import Mapping

import numpy as np

from clickscore.data.hashing import NO_ROW
from clickscore.data.joins import Joiner
from clickscore.encoding.readings import Reading
from clickscore.schema import Schema
from clickscore_training.dataset.log import Impressions
from clickscore_training.dataset.pair_tallies import ClicksByPair


class ClicksByKey:
    """For each row of the tables that have no time; each array's last entry is for keys that the table lacks."""

    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self.tables = {name: table for name, table in joiner.tables.items() if not schema.entities[name].time}
        self.pairs = ClicksByPair(schema, [name for table in self.tables.values() for name in table.columns])
        self._negative_rate = negative_rate
        self.clicks, self.rows, self.impressions = (
            {name: np.zeros(1 + len(next(iter(table.columns.values())))) for name, table in self.tables.items()}
            for _ in range(3)
        )

    def add(self, rows: Impressions, readings: Mapping[str, Reading]) -> None:
        """`impressions` estimates the count before non-clicks were sampled down; `rows` is as logged."""
        self.pairs.add(rows, readings)
        for entity in self.tables.keys() & rows.chunk.table_rows.keys():
            table_rows, clicks = rows.chunk.table_rows[entity], rows.labels.clicks
            table_rows = np.where(table_rows == NO_ROW, len(self.rows[entity]) - 1, table_rows)
            np.add.at(self.clicks[entity], table_rows, clicks.astype(np.float64))
            np.add.at(self.rows[entity], table_rows, 1.0)
            np.add.at(self.impressions[entity], table_rows, np.where(clicks, 1, 1 / self._negative_rate))
