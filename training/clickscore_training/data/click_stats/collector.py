"""All the click counts that the leakage gate reads."""

from collections.abc import Mapping
from functools import cache

from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Schema
from clickscore.tables.joins import Joiner
from clickscore.values.hashing import Hashes, read_hashes
from clickscore.values.scalars import canonical_text
from clickscore_training.data.click_log import Impressions
from clickscore_training.data.click_stats.by_column import ClicksByColumn
from clickscore_training.data.click_stats.by_key import ClicksByKey
from clickscore_training.data.click_stats.by_pair import ClicksByPair


class ClickStats:
    def __init__(self, schema: Schema, joiner: Joiner, negative_rate: float) -> None:
        self._schema = schema
        self.by_key = ClicksByKey(schema, joiner, negative_rate)
        self.by_pair = ClicksByPair(schema, [name for table in self.by_key.tables.values() for name in table.columns])
        joined = {name for table in joiner.tables.values() for name in table.columns}
        own = [
            name for name in schema.context | schema.candidate if name not in joined and name not in schema.map_features
        ]
        self.by_column = ClicksByColumn(schema, own)

    def add(self, rows: Impressions, readings: Mapping[str, ParsedColumn]) -> None:
        chunk = rows.chunk

        @cache
        def hashes(name: str) -> Hashes:
            is_read = name in readings and self._schema.features[name].type == "category"
            return readings[name].values[readings[name].codes] if is_read else read_hashes(chunk, name, canonical_text)

        self.by_column.add(rows, readings, hashes)
        self.by_pair.add(rows, readings, hashes)
        self.by_key.add(rows)
