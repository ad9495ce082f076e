"""A log and its entity tables in; chunks with one column for each feature out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from clickscore.data.chunks import Chunk, Indices
from clickscore.data.formats import concatenated, series_of
from clickscore.data.hashing import NO_ROW, read_hashes
from clickscore.data.keys import KeyIndex
from clickscore.data.readers import reader_of
from clickscore.data.tables import Source, TableFile, open_table
from clickscore.data.times import read_times
from clickscore.data.values import canonical_text, mapping
from clickscore.errors import InputError
from clickscore.schema import Feature, Schema


def open_entity_table(schema: Schema, entity: str, patterns: Source) -> list[TableFile]:
    return open_table(patterns, [schema.table_key(entity), *map(schema.stored_name, schema.columns_of(entity))])


class EntityTable:
    """The columns of an entity's table that a model needs, checked and held in memory."""

    def __init__(self, schema: Schema, entity: str, patterns: Source, columns: Sequence[str]) -> None:
        settings = schema.entities[entity]
        files = open_entity_table(schema, entity, patterns)
        self.index = KeyIndex(files, schema.table_key(entity), settings.time)
        chunks = [chunk for file in files for chunk in file.chunks(map(schema.stored_name, columns))]
        self.columns: dict[str, pl.Series] = {}
        for column in columns:
            name = schema.stored_name(column)
            feature = schema.features.get(column, Feature())
            for chunk in chunks:  # a bad cell is reported here, where its file and row are known
                chunk.convert(name, mapping if column in schema.maps else reader_of(feature))
            self.columns[column] = concatenated([chunk.columns[name] for chunk in chunks])

    def column(self, name: str, rows: Indices) -> pl.Series:
        return self.columns[name].gather(pl.Series(rows).replace(NO_ROW, None))


@dataclass(frozen=True)
class Joined(Chunk):
    table_rows: dict[str, Indices]  # for each joined entity, the table row that each row matched


class Joiner:
    """A column in the log beats the same column in a table. Missing columns are reported at construction."""

    def __init__(
        self,
        schema: Schema,
        log: Iterable[TableFile],
        tables: Mapping[str, Source],
        features: Iterable[str],
        may_be_absent: Iterable[str] = (),
    ) -> None:
        self._schema, self._patterns = schema, tables
        self._features, self._may_be_absent = list(features), set(may_be_absent)
        self._from_tables: dict[str, dict[str, None]] = {}
        self._from_log = {
            file.address: [source for name in self._features for source in self._sources(file, name)] for file in log
        }
        self.tables = {
            entity: EntityTable(schema, entity, tables[entity], list(columns))
            for entity, columns in self._from_tables.items()
        }

    def log_columns(self, file: TableFile) -> list[str]:
        return self._from_log[file.address]

    def _sources(self, file: TableFile, column: str) -> list[str]:
        """The log's columns that `column` is worked out from."""
        if file.find(column) is not None:
            return [column]
        feature, entity = self._schema.features.get(column), self._schema.entity_of(column)
        if feature and feature.source and feature.at:
            return self._sources(file, feature.source) + self._sources(file, feature.at)
        if entity and entity in self._patterns:
            self._from_tables.setdefault(entity, {})[column] = None
            sources = self._sources(file, self._schema.entities[entity].key)
            if self._schema.entities[entity].time and self._schema.time:
                file.require(self._schema.time, f"; entity '{entity}' is joined as of that time")
                sources.append(self._schema.time)
            return sources
        if column not in self._may_be_absent:
            file.require(column, f", and there is no table for entity '{entity}'" if entity else "")
        return []

    def join(self, chunk: Chunk) -> Joined:
        joined = Joined(dict(chunk.columns), chunk.source, chunk.row_numbers, {})
        for name in self._features:
            self._fill(joined, name)
        return joined

    def _fill(self, chunk: Joined, column: str) -> None:
        if column in chunk.columns:
            return
        feature, entity = self._schema.features.get(column), self._schema.entity_of(column)
        if feature and feature.source and feature.at:
            self._fill(chunk, feature.source)
            self._fill(chunk, feature.at)
            chunk.columns[column] = _from_map(chunk, feature.source, feature.at, feature.default)
        elif entity in self.tables:
            if entity not in chunk.table_rows:
                chunk.table_rows[entity] = self._match(chunk, entity)
            chunk.columns[column] = self.tables[entity].column(column, chunk.table_rows[entity])
        else:
            chunk.columns[column] = pl.repeat(None, len(chunk), dtype=pl.String, eager=True)

    def _match(self, chunk: Joined, entity: str) -> Indices:
        settings = self._schema.entities[entity]
        self._fill(chunk, settings.key)
        before = read_times(chunk, self._schema.time) if settings.time and self._schema.time else None
        return self.tables[entity].index.rows_of(read_hashes(chunk, settings.key), before)


class Matches:
    """How many rows of a log each table had a row for."""

    def __init__(self) -> None:
        self.tried: Counter[str] = Counter()
        self.found: Counter[str] = Counter()

    def add(self, chunk: Joined) -> None:
        for entity, rows in chunk.table_rows.items():
            self.tried[entity] += len(rows)
            self.found[entity] += int((rows != NO_ROW).sum())

    def shares(self) -> dict[str, float]:
        return {entity: self.found[entity] / tried for entity, tried in self.tried.items()}

    def line(self, entity: str) -> str:
        found, tried = self.found[entity], self.tried[entity]
        return f"join {entity}: matched {found:,} of {tried:,} rows ({found / tried:.1%})"


def _from_map(chunk: Chunk, source: str, at: str, default: object) -> pl.Series:
    maps, map_codes = chunk.convert(source, mapping)
    keys, key_codes = chunk.convert(at, canonical_text)
    pairs = zip(map_codes.tolist(), key_codes.tolist(), strict=True)
    return series_of([maps[of_user].get(keys[of_ad], default) for of_user, of_ad in pairs])


def parse_table_options(options: Iterable[str]) -> dict[str, str]:
    """`--table ENTITY=FILE` options, by entity."""
    tables: dict[str, str] = {}
    for option in options:
        entity, _, path = option.partition("=")
        if not entity or not path or entity in tables:
            raise InputError(f"--table takes ENTITY=FILE, once for each entity; got '{option}'")
        tables[entity] = path
    return tables
