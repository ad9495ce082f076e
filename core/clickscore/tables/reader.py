"""The one table reader: files or frames in; chunks of named columns out."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias
from urllib.parse import unquote

import polars as pl

from clickscore.errors import BadColumn, BadValue, InputError, did_you_mean
from clickscore.tables.dtypes import inexact_id_indices, plain_column, vector_column
from clickscore.tables.files import LocalFile, locate
from clickscore.tables.formats.base import ROW, FormatReader
from clickscore.tables.formats.delimited import DelimitedReader
from clickscore.tables.formats.frames import FrameReader
from clickscore.tables.formats.json_lines import JsonLinesReader, looks_like_json
from clickscore.tables.formats.parquet import ParquetReader
from clickscore.tables.formats.text import DECOMPRESSION_ERRORS, TextFile
from clickscore.values.chunks import Chunk
from clickscore.values.dates import has_slashed_dates, is_day_first, year_first
from clickscore.values.names import NameIndex
from clickscore.values.scalars import lost_digits_error


class DataFrame(Protocol):
    """A pandas or Polars data frame."""

    @property
    def columns(self) -> Any: ...


TableSource: TypeAlias = str | Path | Sequence[str | Path] | DataFrame
VERBATIM = "\0verbatim "  # prefixes the name of a column that is passed through unconverted


class DateOrders:
    """Remembers whether each column of a table writes the day first. All files are read for that, on first need."""

    def __init__(self) -> None:
        self.files: list[TableFile] = []
        self._day_first: dict[str, bool | None] = {}

    def resolve(self, name: str, column: pl.Series) -> pl.Series:
        """Rewrite a chunk of a column with its dates year first, if the whole table shows their order."""
        if not has_slashed_dates(column):
            return column
        if name not in self._day_first:
            chunks = (chunk for file in self.files if file.find(name) for chunk in file.chunks([name]))
            self._day_first[name] = is_day_first(chunk.columns[name] for chunk in chunks)
        day_first = self._day_first[name]
        return column if day_first is None else year_first(column, day_first)


class TextPosition(NamedTuple):
    """A place in a text file, with a hash of all that is before it."""

    offset: int
    digest: str


class TableFile:
    """One file of a table, or a data frame, in any format. Hive partitions in its path count as columns.

    Construction adds it to `date_orders.files`.
    """

    def __init__(self, source: LocalFile | None, reader: FormatReader, date_orders: DateOrders) -> None:
        self._source, self._format, self._date_orders = source, reader, date_orders
        # As `LocalFile` has them. The stamp is from before any row was read.
        self.address, self.identity, self.stamp = (
            (source.address, source.identity, source.stamp) if source else ("the frame", f"frame {id(self)}", "")
        )
        self._partitions = _hive_partitions(self.address, reader.names)
        self.names = NameIndex([*reader.names, *self._partitions])
        date_orders.files.append(self)

    @property
    def skipped(self) -> Counter[str]:
        """The number of rows that the latest pass left out, by reason."""
        return self._format.skipped

    def end_position(self) -> TextPosition | None:
        """Return the end of a plain text file for `rows_after`. None for any other, or if it has changed while open."""
        size = self._source.path.stat().st_size if self._source else 0
        if not (self._source and self._format.from_offset(size)):
            return None
        position = TextPosition(size, self._source.digest(size))
        return position if self._source.stamp == self.stamp else None

    def rows_after(self, position: TextPosition) -> "TableFile | None":
        """Return the rows that were appended after an earlier end, or None if the file has changed in another way.

        Their numbers in messages count from there.
        """
        reader = self._format.from_offset(position.offset)
        if not (reader and self._source and self._source.digest(position.offset) == position.digest):
            return None
        appended = copy(self)
        appended._format = reader
        return appended

    def find(self, name: str) -> str | None:
        """Return the file's spelling of a column's name, or None if it has no such column."""
        try:
            return self.names.find(name)
        except InputError as error:
            raise InputError(f"{self.address}: column {error}") from None

    def require(self, name: str, remedy: str = "") -> str:
        """Return the file's spelling of a column's name, or raise an InputError with `remedy` in its message."""
        found = self.find(name)
        if found is None:
            self.refuse_if_nested(name)
            hint = did_you_mean(name, self.names.all) or f" (it has {', '.join(self.names.all[:8])[:200]})"
            raise InputError(f"{self.address} has no column '{name}'{hint}{remedy}{self._format.advice()}")
        return found

    def refuse_if_nested(self, name: str) -> None:
        """Raise InputError if an absent column such as user.age may be nested inside a column `user`."""
        parent = name.partition(".")[0]
        if parent != name and self.find(parent):
            for chunk in islice(self.chunks([parent]), 1):
                if any(str(value).startswith("{") for value in chunk.columns[parent].drop_nulls().head(1)):
                    raise InputError(
                        f"{self.address}: column '{parent}' is nested; flatten it into '{name}' and the like"
                    )

    def chunks(
        self,
        names: Iterable[str],
        dates: Collection[str] = (),
        ids: Collection[str] = (),
        verbatim: Iterable[str] = (),
        vectors: Collection[str] = (),
    ) -> Iterator[Chunk]:
        """Read the named columns in chunks, under the caller's spelling of their names.

        In `dates`, a date such as 01/03/2024 is rewritten year first if the table shows its order. In `ids`, a narrow
        float that may have lost digits is an error. Each of `verbatim` comes as it is stored, under the key VERBATIM +
        its name. In `vectors`, lists of float32 stay so.
        """
        spellings = {name: self.require(name) for name in names}
        spellings |= {VERBATIM + name: self.require(name) for name in verbatim}
        stored = [name for name in dict.fromkeys(spellings.values()) if name not in self._partitions]
        with _as_input_errors(self.address):
            for frame in filter(len, self._format.frames(stored)):
                columns = frame.rechunk().to_dict()
                for name, value in self._partitions.items():
                    columns[name] = pl.repeat(value, len(frame), dtype=pl.String, eager=True)
                chunk = Chunk({}, self.address, columns[ROW].to_numpy())
                for name, spelling in spellings.items():
                    column = columns[spelling]
                    if name in ids and len(inexact := inexact_id_indices(column)):
                        raise BadColumn(chunk.location(inexact[0]), name, lost_digits_error(column[inexact[0]]))
                    is_writable = column.dtype not in (pl.Binary, pl.Duration) and not column.dtype.is_nested()
                    if not (name.startswith(VERBATIM) and is_writable):
                        try:
                            column = vector_column(column) if name in vectors else plain_column(column)
                        except BadValue as error:
                            raise BadColumn(self.address, name.removeprefix(VERBATIM), error) from None
                    chunk.columns[name] = self._date_orders.resolve(spelling, column) if name in dates else column
                yield chunk


@contextmanager
def _as_input_errors(address: str) -> Iterator[None]:
    """Turn a failure to read a file into an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{address} is not UTF-8 text; save it as UTF-8") from None
    except (pl.exceptions.PolarsError, *DECOMPRESSION_ERRORS, OSError) as error:
        raise InputError(f"{address} cannot be read: {str(error).splitlines()[0]}") from None


def open_table(
    source: TableSource, expected: Collection[str], columns: Sequence[str] | None = None, every_column: bool = False
) -> list[TableFile]:
    """Open each file of a table, and leave out the empty ones.

    `expected` names help to find the header. `columns` names the columns of files without a header. Without
    `every_column`, a name that first appears late in JSON Lines is found only if it is expected.
    """
    patterns = [source] if isinstance(source, str | Path) else source
    date_orders = DateOrders()
    if not isinstance(patterns, Sequence):
        return [TableFile(None, FrameReader(source), date_orders)]
    located = locate(patterns)
    for file in located:
        with _as_input_errors(file.address):
            reader = _open_format(file, expected, columns, every_column)
            if reader.names:
                TableFile(file, reader, date_orders)  # adds itself to `date_orders.files`
    if not date_orders.files:
        raise InputError(f"{located[0].address} is empty")
    return date_orders.files


def _open_format(
    file: LocalFile, expected: Collection[str], columns: Sequence[str] | None, every_column: bool
) -> FormatReader:
    """Choose a file's reader, by its content before its name: Hive calls a part 000000_0, whatever it holds."""
    with file.path.open("rb") as content:
        if content.read(4) == b"PAR1" or file.path.suffix.lower() in (".parquet", ".pq"):
            return ParquetReader(file.path)
    text = TextFile(file)
    is_named_json = not {".jsonl", ".ndjson", ".json"}.isdisjoint(Path(file.path.name.lower()).suffixes[-2:])
    if is_named_json or (looks_like_json(text.head) and not columns):
        return JsonLinesReader(text, None if every_column else expected)
    return DelimitedReader(text, expected, columns)


def describe_skipped(files: Iterable[TableFile]) -> Iterator[str]:
    """Yield a message for each reason that the latest pass left rows out."""
    files = list(files)
    for reason, count in sum((file.skipped for file in files), Counter[str]()).items():
        first, *others = (file.address for file in files if file.skipped[reason])
        noun = "rows" if count > 1 else "row"
        where = f"{first} and other files" if others else first
        yield f"skipped {count:,} {noun} {reason}, in {where}"


def _hive_partitions(address: str, stored: Sequence[str]) -> dict[str, str | None]:
    """Return the columns that exist only as folder names, such as day=2024-03-01, with their values."""
    partitions: dict[str, str | None] = {}
    for folder in address.split("/")[:-1]:
        name, equals, value = folder.partition("=")
        if equals and NameIndex(stored).find(name) is None:
            partitions[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions
