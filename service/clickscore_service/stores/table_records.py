"""An entity's table as stored records: for each key, its latest row as one JSON object."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from clickscore.errors import BadValue, InputError
from clickscore.tables.key_index import KeyIndex, RepeatedKey
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk
from clickscore.values.dates import undecided_dates
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.scalars import has_decimal_commas, key_text, plain_text, refuse_thousands_points

_NAMES_A_TIME = re.compile(r"time|date|updated|modified|as_?of|valid_from|(^|_)(at|ts|dt|day)$", re.IGNORECASE)
_ONE_NUMBER, _CELLS_SAMPLED = r"^\s*[+-]?[0-9.]*(,[0-9]+)?\s*$", 1000


class TableRecords:
    """Construction reads the whole table, and refuses it if any row is bad."""

    def __init__(
        self,
        files: Sequence[TableFile],
        key: str,
        time: str | None,
        time_format: str | None = None,
        grammar: Grammar = CURRENT,
    ) -> None:
        self._files, self._key, self._grammar = files, key, grammar
        self.time, self.time_format = time and files[0].require(time), time_format
        self.columns = [name for name in files[0].names.all if name.strip()]
        for file in files:
            for name in self.columns:
                file.require(name)
            for name in filter(str.strip, file.names.all):
                files[0].require(name)
        self._is_latest = KeyIndex(files, key, time, time_format, grammar).is_latest()
        self.count = int(self._is_latest.sum())

    @classmethod
    def with_any_time(cls, files: Sequence[TableFile], key: str) -> "TableRecords":
        """Keys may repeat if exactly one column is named as a time and tells their rows apart."""
        try:
            return cls(files, key, None)
        except RepeatedKey as repeat:
            histories = []
            for name in filter(_NAMES_A_TIME.search, files[0].names.all):
                try:
                    histories.append(cls(files, key, name))
                except InputError:
                    continue
            if len(histories) != 1:
                raise InputError(f"{repeat} with --time") from None
            return histories[0]

    def chunks(self) -> Iterator[Chunk]:
        """Each key's latest row."""
        start, dates = 0, undecided_dates([(self.time, self.time_format)])
        for file in self._files:
            for whole in file.chunks(dict.fromkeys([*self.columns, self._key]), dates):
                yield whole.where(self._is_latest[start : start + len(whole)])
                start += len(whole)

    def keys(self, chunk: Chunk) -> list[str]:
        return list(map(str, chunk.each(self._key, self._grammar.key)))

    def records(self, chunk: Chunk) -> dict[str, str]:
        """By key. Where the bundle formats spell a key differently, the record is under both spellings."""
        for name in self.columns if self._grammar.is_strict else ():
            _refuse_unclear_numbers(chunk, name)
        cells = pl.DataFrame({name: _as_json_values(chunk.columns[name]) for name in self.columns})
        records = cells.to_struct().struct.json_encode().to_list()
        spellings = [chunk.each(self._key, rule) for rule in (_current_key, plain_text)]
        return {str(key): record for keys in spellings for key, record in zip(keys, records, strict=True)}


def _current_key(value: object) -> str | None:
    try:
        return key_text(value) or plain_text(value)
    except BadValue:  # a table that is read for a format 1 bundle may hold such a key
        return plain_text(value)


def _refuse_unclear_numbers(chunk: Chunk, name: str) -> None:
    """Only its column shows that 1.234 may be a thousand; a server sees one record."""
    column = chunk.columns[name]
    if has_decimal_commas(column.head(_CELLS_SAMPLED)) and column.str.contains(_ONE_NUMBER).all():
        refuse_thousands_points(chunk, name)


def _as_json_values(column: pl.Series) -> pl.Series:
    if column.dtype.is_float() and column.is_infinite().any():
        return column.cast(pl.String)  # as JSON it would be null, and pass for missing
    return column.replace("", None) if column.dtype == pl.String else column
