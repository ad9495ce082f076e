"""The store of `--table`: the same records that `features load` would write, held in the process."""

from collections.abc import Mapping
from functools import partial
from threading import Lock
from typing import NamedTuple

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.tables.joins import open_entity_table
from clickscore.values.grammar import Grammar
from clickscore_service.stores.base import FeatureStore, Found, Wanted
from clickscore_service.stores.shared_table import SharedTable
from clickscore_service.stores.table_records import TableRecords


class _LoadedTable(NamedTuple):
    key: str
    records: dict[str, bytes]


class MemoryStore(FeatureStore):
    """A table is read when the first model names its key, and not again: with `snapshots`, by no other worker."""

    def __init__(self, tables: Mapping[str, str], snapshots: Mapping[str, SharedTable] | None = None) -> None:
        self._paths, self._snapshots, self._lock = tables, snapshots, Lock()
        self._tables: dict[str, _LoadedTable] = {}

    def has(self, entity: str) -> bool:
        return entity in self._paths

    def prepare(self, schema: Schema) -> None:
        with self._lock:
            for entity in schema.entities.keys() & self._paths.keys():
                if entity not in self._tables:
                    read = partial(_read_table, schema, entity, self._paths[entity])
                    self._tables[entity] = (
                        self._snapshots[entity].get(_LoadedTable, read) if self._snapshots else read()
                    )
                if (held := self._tables[entity].key) != (key := schema.table_key(entity)):
                    raise InputError(f"the table of '{entity}' is already keyed by {held}, not {key}")

    async def read(self, wanted: Wanted) -> Found:
        return {entity: list(map(self._tables[entity].records.get, keys)) for entity, keys in wanted.items()}


def _read_table(schema: Schema, entity: str, path: str) -> _LoadedTable:
    files = open_entity_table(schema, entity, path, every_column=True)
    key, settings = schema.table_key(entity), schema.entities[entity]
    table = TableRecords(files, key, settings.time, settings.time_format, Grammar.of(schema))
    batches = map(table.records, table.chunks())
    return _LoadedTable(key, {own: text.encode() for batch in batches for own, text in batch.items()})
