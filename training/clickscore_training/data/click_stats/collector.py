"""Feeds each chunk of the log to all the click counts that the leakage gate reads."""

from collections.abc import Mapping
from functools import cache

from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Schema
from clickscore.tables.joins import Joiner
from clickscore.values.hashing import Hashes, read_hashes
from clickscore.values.scalars import canonical_text
from clickscore_training.data.click_log import LogChunk
from clickscore_training.data.click_stats.by_column import ClicksByColumn
from clickscore_training.data.click_stats.by_key import ClicksByKey
from clickscore_training.data.click_stats.by_pair import ClicksByPair


class ClickStats:
    """A log's click counts by key, by pair and by log column. They cover every split, and ignore row weights.

    History features are left out: they are computed from earlier rows alone, so they cannot leak.
    """

    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self._schema = schema
        self.by_key = ClicksByKey(schema, joiner, negative_rate)
        self.by_pair = ClicksByPair(schema, [name for table in self.by_key.tables.values() for name in table.columns])
        joined = {name for table in joiner.tables.values() for name in table.columns}
        derived = joined | schema.map_features.keys() | schema.history_features.keys()
        log_features = [name for name in schema.context | schema.candidate if name not in derived]
        self.by_column = ClicksByColumn(schema, log_features)

    def add(self, rows: LogChunk, parsed: Mapping[str, ParsedColumn]) -> None:
        @cache
        def hashes_of(name: str) -> Hashes:
            """The hash of each row's value in a column."""
            if name in parsed and self._schema.features[name].type == "category":
                return parsed[name].values[parsed[name].codes]
            return read_hashes(rows.chunk, name, canonical_text)

        self.by_column.add(rows, parsed, hashes_of)
        self.by_pair.add(rows, parsed, hashes_of)
        self.by_key.add(rows)
