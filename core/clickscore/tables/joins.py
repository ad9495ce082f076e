"""Join a log to its entity tables, to give chunks with one column for each feature."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat

import numpy as np
import polars as pl

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.sources import FromMap, FromRecord
from clickscore.tables.dtypes import as_text, concat_series, series_of
from clickscore.tables.key_index import KeyIndex
from clickscore.tables.reader import TableFile, TableSource, open_table
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.dates import ambiguous_date_columns
from clickscore.values.grammar import Grammar
from clickscore.values.hashing import NOT_FOUND, read_hashes
from clickscore.values.scalars import read_numbers
from clickscore.values.times import NO_TIME, read_times
from clickscore.values.vectors import pack_vectors


def open_entity_table(schema: Schema, entity: str, source: TableSource, every_column: bool = False) -> list[TableFile]:
    """Open an entity's table, expecting its key, its time and the columns that the model uses."""
    settings = schema.entities[entity]
    expected = [schema.table_key(entity), *map(schema.stored_name, schema.columns_of(entity))]
    return open_table(source, [*expected, *filter(None, [settings.time])], settings.columns, every_column)


def _nulls(count: int) -> pl.Series:
    return pl.repeat(None, count, dtype=pl.String, eager=True)


def in_some_file(files: Sequence[TableFile], names: Iterable[str]) -> list[str]:
    """List the names that at least one file has.

    An optional column may be absent from a table's older parts. One that all parts lack is a mistake.
    """
    return [name for name in names if any(file.find(name) for file in files)]


def _check_cells(chunk: Chunk, name: str, column: str, schema: Schema) -> None:
    """Parse a chunk's column `name` as the schema's `column`, only to raise BadColumn for a bad cell."""
    feature, grammar = schema.features.get(column), Grammar.of(schema)
    if feature and feature.type == "number":
        read_numbers(chunk, name)
    else:
        rule = grammar.rule(feature) if feature else grammar.map if column in schema.maps else grammar.key
        chunk.apply_distinct(name, lambda value: rule(value) is None)


class EntityTable:
    """The columns of an entity's table that a model needs, checked and held in memory."""

    def __init__(self, schema: Schema, entity: str, source: TableSource, columns: Sequence[str]) -> None:
        settings, grammar = schema.entities[entity], Grammar.of(schema)
        files = open_entity_table(schema, entity, source)
        stored = {name: schema.stored_name(name) for name in columns}
        self.index = KeyIndex(files, schema.table_key(entity), settings.time, settings.time_format, grammar)
        ids = [name for column, name in stored.items() if column in schema.id_columns and grammar.is_strict]
        absent_ok = in_some_file(files, [name for column, name in stored.items() if schema.is_optional(column)])
        vectors = [name for column, name in stored.items() if column in schema.vectors]
        chunks = [
            chunk
            for file in files
            for chunk in file.chunks(
                [name for name in stored.values() if name not in absent_ok or file.find(name)], ids=ids, vectors=vectors
            )
        ]
        self.columns: dict[str, pl.Series] = {}
        for column, name in stored.items():
            for chunk in chunks:  # a bad cell is reported here, where its file and row are known
                chunk.columns.setdefault(name, _nulls(len(chunk)))
                if column in schema.vectors:
                    chunk.columns[name] = pack_vectors(chunk, name, schema.vectors[column])
                else:
                    _check_cells(chunk, name, column, schema)
            # As text, a list or a map is shared by the log's rows that join it, and is parsed once for them.
            parts = [chunk.columns[name] for chunk in chunks]
            self.columns[column] = concat_series([as_text(part) if part.dtype.is_nested() else part for part in parts])

    def column(self, name: str, indices: Indices) -> pl.Series:
        """Gather a column's values at these row indices, with null for NOT_FOUND."""
        return self.columns[name].gather(pl.Series(indices).replace(NOT_FOUND, None))


@dataclass(frozen=True)
class JoinedChunk(Chunk):
    """A chunk of the log, with the joined columns added."""

    table_indices: dict[str, Indices]  # for each joined entity, each row's index in its table, or NOT_FOUND


class Joiner:
    """Adds to a log's chunks the features that come from entity tables and user x ad maps.

    A column in the log wins over the same column in a table. Construction loads the tables, and reports missing
    columns. Those in `may_be_absent` are filled with nulls instead. Without `needs_time`, a row with no time joins its
    key's latest row, as a request does.
    """

    def __init__(
        self,
        schema: Schema,
        log: Iterable[TableFile],
        tables: Mapping[str, TableSource],
        features: Iterable[str],
        may_be_absent: Iterable[str] = (),
        needs_time: bool = True,
    ) -> None:
        self._needs_time = needs_time
        self._schema, self._table_sources, self._grammar = schema, tables, Grammar.of(schema)
        self._features, self._may_be_absent = list(features), set(may_be_absent)
        self._from_tables: dict[str, dict[str, None]] = {}  # by entity, an ordered set of the columns to load
        self._from_log = {
            file.address: [column for name in self._features for column in self._log_columns(file, name)]
            for file in log
        }
        self.tables = {
            entity: EntityTable(schema, entity, tables[entity], list(columns))
            for entity, columns in self._from_tables.items()
        }

    def chunks(self, file: TableFile, also: Iterable[str] = (), verbatim: Iterable[str] = ()) -> Iterator[Chunk]:
        """Read a file of the log, with the columns that `join` needs and those named."""
        schema = self._schema
        timestamps = [
            (name, feature.format) for name, feature in schema.features.items() if feature.type == "timestamp"
        ]
        dates = ambiguous_date_columns([*timestamps, (schema.time, schema.time_format)])
        return file.chunks(
            [*also, *self._from_log[file.address]],
            dates,
            schema.id_columns if self._grammar.is_strict else (),
            verbatim,
            schema.vectors,
        )

    def _log_columns(self, file: TableFile, column: str) -> list[str]:
        """List the log's columns that `column` is derived from, and note in `_from_tables` what tables must supply."""
        if file.find(column) is not None:
            return [column]
        source = self._schema.sources[column]
        if isinstance(source, FromMap):
            return self._log_columns(file, source.map) + self._log_columns(file, source.key)
        entity = source.entity if isinstance(source, FromRecord) else None
        if isinstance(source, FromRecord) and source.entity in self._table_sources:
            self._from_tables.setdefault(source.entity, {})[column] = None
            columns = self._log_columns(file, source.key)
            time = self._schema.entities[source.entity].time and self._schema.time
            if time and (self._needs_time or file.find(time)):
                file.require(time, f"; entity '{entity}' is joined as of that time")
                columns.append(time)
            return columns
        if column not in self._may_be_absent:
            file.require(column, f", and there is no table for entity '{entity}'" if entity else "")
        file.refuse_if_nested(column)
        return []

    def join(self, chunk: Chunk) -> JoinedChunk:
        """Return the chunk with a column for every feature."""
        joined = JoinedChunk(dict(chunk.columns), chunk.source, chunk.row_numbers, {})
        for name in self._features:
            self._fill(joined, name)
        return joined

    def table_indices(self, chunk: Chunk, entities: Iterable[str]) -> dict[str, Indices]:
        """Find each row's match in these entities' tables, without the work of joining their columns."""
        joined = JoinedChunk(dict(chunk.columns), chunk.source, chunk.row_numbers, {})
        return {entity: self._match(joined, entity) for entity in entities}

    def _fill(self, chunk: JoinedChunk, column: str) -> None:
        """Add a column to the chunk, after those that it is derived from."""
        if column in chunk.columns:
            return
        match self._schema.sources[column]:
            case FromMap(map=map_column, key=key, default=default):
                self._fill(chunk, map_column)
                self._fill(chunk, key)
                chunk.columns[column] = self._from_map(chunk, map_column, key, default)
            case FromRecord(entity=entity) if entity in self.tables:
                if entity not in chunk.table_indices:
                    chunk.table_indices[entity] = self._match(chunk, entity)
                chunk.columns[column] = self.tables[entity].column(column, chunk.table_indices[entity])
            case _:
                chunk.columns[column] = _nulls(len(chunk))

    def _match(self, chunk: JoinedChunk, entity: str) -> Indices:
        """Find each row's index in an entity's table, as of the row's time if the table has times."""
        settings = self._schema.entities[entity]
        self._fill(chunk, settings.key)
        time = settings.time and self._schema.time
        before = None
        if time and time in chunk.columns:
            before = read_times(chunk, time, self._schema.time_format, required=self._needs_time)
            before[before == NO_TIME] = np.iinfo(np.int64).max
        return self.tables[entity].index.indices_of(read_hashes(chunk, settings.key, self._grammar.key), before)

    def _from_map(self, chunk: Chunk, map_column: str, key_column: str, default: object) -> pl.Series:
        """Look up each row's key in that row's map.

        Each distinct map is parsed once and then dropped: all of them as dicts would take gigabytes.
        """
        keys, key_codes = chunk.apply_distinct(key_column, self._grammar.key)
        maps, map_codes = chunk.distinct(map_column)
        parse = self._grammar.map
        order = np.argsort(map_codes, kind="stable")  # the rows, grouped by their map
        keys_by_map = map(keys.__getitem__, key_codes[order].tolist())
        rows_per_map = iter(np.bincount(map_codes).tolist())

        def look_up(cell: object) -> list[object]:
            return list(map(parse(cell).get, islice(keys_by_map, next(rows_per_map)), repeat(default)))

        found = maps.apply(map_column, look_up)
        return series_of(list(chain.from_iterable(found))).gather(np.argsort(order))


class JoinStats:
    """Counts, for each entity, the log's rows that were looked up in its table, and those that matched."""

    def __init__(self) -> None:
        self.tried: Counter[str] = Counter()
        self.found: Counter[str] = Counter()

    def add(self, chunk: JoinedChunk) -> None:
        for entity, indices in chunk.table_indices.items():
            self.tried[entity] += len(indices)
            self.found[entity] += int((indices != NOT_FOUND).sum())

    def shares(self) -> dict[str, float]:
        """Return the share of rows that matched, by entity."""
        return {entity: self.found[entity] / tried for entity, tried in self.tried.items()}

    def describe(self, entity: str) -> str:
        """Describe one entity's join in a line."""
        found, tried = self.found[entity], self.tried[entity]
        return f"join {entity}: matched {found:,} of {tried:,} rows ({found / tried:.1%})"


def parse_table_options(options: Iterable[str], usage: str = "--table takes ENTITY=FILE") -> dict[str, str]:
    """Parse `--table ENTITY=FILE` options into paths by entity."""
    tables: dict[str, str] = {}
    for option in options:
        entity, _, path = option.partition("=")
        if not entity or not path or entity in tables:
            raise InputError(f"{usage}, once for each entity; got '{option}'")
        tables[entity] = path
    return tables
