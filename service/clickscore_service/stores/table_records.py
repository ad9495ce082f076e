"""An entity's table as stored records: for each key, its latest row as one JSON object."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from clickscore.errors import BadValue, InputError
from clickscore.tables.key_index import KeyIndex, RepeatedKey
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk
from clickscore.values.dates import ambiguous_date_columns
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.scalars import has_decimal_commas, key_text, plain_text, refuse_thousands_points

_TIME_COLUMN_NAME = re.compile(r"time|date|updated|modified|as_?of|valid_from|(^|_)(at|ts|dt|day)$", re.IGNORECASE)
_ONE_NUMBER = r"^\s*[+-]?[0-9.]*(,[0-9]+)?\s*$"  # such as 1.234,5; a list such as 1,2,3 does not match
_VALUES_SAMPLED = 1000  # of a chunk's column, for decimal commas; more finds rarer ones, and takes longer


class TableRecords:
    """Reads a table as records, a chunk at a time. `key` and `time` name columns; without `time`, no key may repeat.

    Construction reads the whole table, and refuses it if any row is bad or its files differ in their columns.
    """

    def __init__(
        self,
        files: Sequence[TableFile],
        key: str,
        time: str | None,
        time_format: str | None = None,
        grammar: Grammar = CURRENT,
    ) -> None:
        self._files, self._key_column, self._grammar = files, key, grammar
        self.time, self.time_format = time and files[0].require(time), time_format
        self.columns = [name for name in files[0].names.all if name.strip()]
        for file in files:
            for name in self.columns:
                file.require(name)
            for name in filter(str.strip, file.names.all):
                files[0].require(name)
        self._is_latest = KeyIndex(files, key, time, time_format, grammar).is_latest()
        self.num_records = int(self._is_latest.sum())

    @classmethod
    def with_inferred_time(cls, files: Sequence[TableFile], key: str) -> "TableRecords":
        """Open a table for which no time column was given.

        Keys may repeat if exactly one column is named like a time and tells their rows apart.
        """
        try:
            return cls(files, key, None)
        except RepeatedKey as error:
            histories = []
            for name in filter(_TIME_COLUMN_NAME.search, files[0].names.all):
                try:
                    histories.append(cls(files, key, name))
                except InputError:
                    continue
            if len(histories) != 1:
                raise InputError(f"{error} with --time") from None
            return histories[0]

    def chunks(self) -> Iterator[Chunk]:
        """Read the files again, and yield chunks that hold only each key's latest row."""
        start, dates = 0, ambiguous_date_columns([(self.time, self.time_format)])
        for file in self._files:
            for chunk in file.chunks(dict.fromkeys([*self.columns, self._key_column]), dates):
                yield chunk.where(self._is_latest[start : start + len(chunk)])
                start += len(chunk)

    def keys(self, chunk: Chunk) -> list[str]:
        """Each row's canonical key."""
        return list(map(str, chunk.apply(self._key_column, self._grammar.key)))

    def records(self, chunk: Chunk) -> dict[str, str]:
        """Each row's JSON, by key. Where the bundle formats spell a key differently, it is under both spellings."""
        for name in self.columns if self._grammar.is_strict else ():
            _refuse_unclear_numbers(chunk, name)
        frame = pl.DataFrame({name: _as_json_values(chunk.columns[name]) for name in self.columns})
        records = frame.to_struct().struct.json_encode().to_list()
        spellings = [chunk.apply(self._key_column, to_text) for to_text in (_current_key, plain_text)]
        return {str(key): record for keys in spellings for key, record in zip(keys, records, strict=True)}


def _current_key(value: object) -> str | None:
    """A key's text in the current bundle format, or in format 1 if the current one has none for it."""
    try:
        return key_text(value) or plain_text(value)
    except BadValue:  # a table that is read for a format 1 bundle may hold such a key
        return plain_text(value)


def _refuse_unclear_numbers(chunk: Chunk, name: str) -> None:
    """Refuse a number such as 1.234 in a column that has decimal commas.

    Only its column shows that the point may mark thousands, and a server sees one record at a time.
    """
    column = chunk.columns[name]
    if has_decimal_commas(column.head(_VALUES_SAMPLED)) and column.str.contains(_ONE_NUMBER).all():
        refuse_thousands_points(chunk, name)


def _as_json_values(column: pl.Series) -> pl.Series:
    """Prepare a column for JSON: empty text becomes null, and floats become text if any is infinite."""
    if column.dtype.is_float() and column.is_infinite().any():
        return column.cast(pl.String)  # as JSON it would be null, and pass for missing
    return column.replace("", None) if column.dtype == pl.String else column
