"""The store of `--table`: the same records that `features load` would write, held in the process."""

from collections.abc import Mapping
from functools import partial
from threading import Lock
from typing import NamedTuple

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.tables.joins import open_entity_table
from clickscore.values.grammar import Grammar
from clickscore_service.shared_table import SharedTable
from clickscore_service.stores.base import FeatureStore, KeysByEntity, StoredByEntity
from clickscore_service.stores.table_records import TableRecords


class _LoadedTable(NamedTuple):
    """One entity's records, with the column that they are keyed by."""

    key_column: str
    records: dict[str, bytes]  # canonical key -> JSON


class MemoryStore(FeatureStore):
    """A store that keeps each entity's table in a dict. `paths` gives the table's file, by entity.

    Only a model's schema says which column is the key, so a table is read when the first model that uses it loads. It
    is never read again: with `shared_tables`, not by another worker either.
    """

    def __init__(self, paths: Mapping[str, str], shared_tables: Mapping[str, SharedTable] | None = None) -> None:
        self._paths, self._shared_tables, self._lock = paths, shared_tables, Lock()
        self._tables: dict[str, _LoadedTable] = {}

    def has(self, entity: str) -> bool:
        return entity in self._paths

    def prepare(self, schema: Schema) -> None:
        """Load the tables that `schema` is the first to use. Refuses a schema that keys a loaded table differently."""
        with self._lock:
            for entity in schema.entities.keys() & self._paths.keys():
                if entity not in self._tables:
                    read = partial(_read_table, schema, entity, self._paths[entity])
                    self._tables[entity] = (
                        self._shared_tables[entity].get(_LoadedTable, read) if self._shared_tables else read()
                    )
                if (loaded_key := self._tables[entity].key_column) != (key := schema.table_key(entity)):
                    raise InputError(f"the table of '{entity}' is already keyed by {loaded_key}, not {key}")

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        return {entity: list(map(self._tables[entity].records.get, keys)) for entity, keys in wanted.items()}


def _read_table(schema: Schema, entity: str, path: str) -> _LoadedTable:
    """Read every column of an entity's table, since a later model may use others than this one does."""
    files = open_entity_table(schema, entity, path, every_column=True)
    key_column, settings = schema.table_key(entity), schema.entities[entity]
    table = TableRecords(files, key_column, settings.time, settings.time_format, Grammar.of(schema))
    batches = map(table.records, table.chunks())
    return _LoadedTable(key_column, {key: record.encode() for batch in batches for key, record in batch.items()})
