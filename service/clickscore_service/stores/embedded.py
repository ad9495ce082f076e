"""The store of `--table`: the same records that `features load` would write, held in the process."""

from collections.abc import Mapping
from threading import Lock

from clickscore.data.grammar import Grammar
from clickscore.data.joins import open_entity_table
from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore_service.stores.base import FeatureStore, Found, Wanted
from clickscore_service.stores.table_records import TableRecords


class EmbeddedStore(FeatureStore):
    """A table is read when the first model names its key, and not again."""

    def __init__(self, tables: Mapping[str, str]) -> None:
        self._tables, self._lock = tables, Lock()
        self._records: dict[str, dict[str, bytes]] = {}
        self._keys: dict[str, str] = {}

    def has(self, entity: str) -> bool:
        return entity in self._tables

    def prepare(self, schema: Schema) -> None:
        with self._lock:
            for entity in schema.entities.keys() & self._tables.keys():
                key = schema.table_key(entity)
                if entity not in self._records:
                    files = open_entity_table(schema, entity, self._tables[entity], every_column=True)
                    settings = schema.entities[entity]
                    table = TableRecords(files, key, settings.time, settings.time_format, Grammar.of(schema))
                    batches = map(table.records, table.chunks())
                    self._records[entity] = {own: text.encode() for batch in batches for own, text in batch.items()}
                    self._keys[entity] = key
                if self._keys[entity] != key:
                    raise InputError(f"the table of '{entity}' is already keyed by {self._keys[entity]}, not {key}")

    async def read(self, wanted: Wanted) -> Found:
        return {entity: list(map(self._records[entity].get, keys)) for entity, keys in wanted.items()}
