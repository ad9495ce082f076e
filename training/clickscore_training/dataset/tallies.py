"""Clicks and impressions for each row of the tables that have no time, for the leak gate."""

import numpy as np

from clickscore.data.hashing import NO_ROW
from clickscore.data.joins import Joiner
from clickscore.schema import Schema
from clickscore_training.dataset.log import Impressions


class ClicksByKey:
    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self.tables = {name: table for name, table in joiner.tables.items() if not schema.entities[name].time}
        self._negative_rate = negative_rate
        self.clicks, self.rows, self.impressions = (
            {name: np.zeros(len(next(iter(table.columns.values())))) for name, table in self.tables.items()}
            for _ in range(3)
        )

    def add(self, rows: Impressions) -> None:
        """`impressions` estimates the count before non-clicks were sampled down; `rows` is as logged."""
        for entity in self.tables.keys() & rows.chunk.table_rows.keys():
            found = rows.chunk.table_rows[entity] != NO_ROW
            table_rows, clicks = rows.chunk.table_rows[entity][found], rows.labels.clicks[found]
            np.add.at(self.clicks[entity], table_rows, clicks.astype(np.float64))
            np.add.at(self.rows[entity], table_rows, 1.0)
            np.add.at(self.impressions[entity], table_rows, np.where(clicks, 1, 1 / self._negative_rate))
