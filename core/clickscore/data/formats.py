"""One file of rows: delimited text, Parquet or JSON Lines. Text may be gzipped."""

import csv
import gzip
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl
from pydantic_core import from_json

from clickscore.data.locating import Located
from clickscore.data.names import folded
from clickscore.data.values import cell_text
from clickscore.errors import InputError

CHUNK_ROWS, BLOCK_BYTES = 131_072, 2**25
ROW = "\0row"  # the row number's name in a frame; no user's column has it

_SEPARATORS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 30


class Format(ABC):
    names: list[str]

    @abstractmethod
    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """The named columns and ROW, about CHUNK_ROWS rows at a time."""


def open_format(file: Located, expected: Collection[str], headerless: Sequence[str] | None) -> Format:
    suffix = Path(file.path.name.lower().removesuffix(".gz")).suffix
    with file.path.open("rb") as content:
        is_parquet = content.read(4) == b"PAR1"  # Hive names its parts 000000_0
    if is_parquet or suffix in (".parquet", ".pq"):
        return Parquet(file.path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return JsonLines(file)
    return Delimited(file, expected, headerless)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open_text(path: Path) -> IO[str]:
    if _is_gzipped(path):
        return gzip.open(path, "rt", encoding="utf-8-sig", newline="")
    return path.open(encoding="utf-8-sig", newline="")


class Delimited(Format):
    """Every cell is read as text, so no type is guessed. Rows with no cell filled are skipped."""

    def __init__(self, file: Located, expected: Collection[str], headerless: Sequence[str] | None) -> None:
        self._path, self._address = file.path, file.address
        with _open_text(file.path) as text:
            lines = list(islice(text, _LINES_SEARCHED_FOR_HEADER))
        readings = [
            (number, separator, cells)
            for number, line in enumerate(lines)
            for separator in _SEPARATORS
            if any(cells := next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), []))
        ]
        if not readings:
            raise InputError(f"{self._address} is empty")
        self._line_end = "\r" if lines[0].endswith("\r") else "\n"
        if headerless:
            fitting = [reading for reading in readings if len(reading[2]) == len(headerless)]
            if not fitting:
                found = max(len(cells) for _, _, cells in readings)
                raise InputError(f"{self._address} has {found} columns, but data.columns names {len(headerless)}")
            self._skipped, self._separator, cells = fitting[0]
            self._skipped += list(map(folded, cells)) == list(map(folded, headerless))
            self.names = list(headerless)
        else:
            wanted = set(map(folded, expected))
            header, self._separator, self.names = max(
                readings, key=lambda reading: (len(wanted & set(map(folded, reading[2]))), len(reading[2]))
            )
            self._skipped = header + 1
        self._skipped_bytes = len("".join(lines[: self._skipped]).encode())

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        first_is_filled = pl.col("0").str.strip_chars(" \t") != "" if self.names[1:] else pl.col("0").is_not_null()
        is_filled = pl.any_horizontal(first_is_filled, pl.exclude(ROW, "0").is_not_null())
        chosen, row = [pl.col(str(self.names.index(name))).alias(name) for name in names], self._skipped + 1
        for block in self._blocks():
            cells = self._parse(block, row).with_row_index(ROW, row)
            row += len(cells)
            yield from cells.lazy().filter(is_filled).select(ROW, *chosen).collect().iter_slices(2 * CHUNK_ROWS)

    def _blocks(self) -> Iterator[bytes]:
        """Whole rows. Polars would map the whole file, and all of it would count as this process's memory."""
        line_end = self._line_end.encode()
        with gzip.open(self._path) if _is_gzipped(self._path) else self._path.open("rb") as file:
            file.seek(self._skipped_bytes + (len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0))
            block = b""
            while more := file.read(BLOCK_BYTES):
                block += more
                end = cut = block.rfind(line_end) + 1
                quotes = block.count(b'"', 0, end) if b'"' in block else 0
                while quotes % 2 and cut:  # that line end is inside a quoted cell
                    cut, later = block.rfind(line_end, 0, cut - 1) + 1, cut
                    quotes -= block.count(b'"', cut, later)
                if cut := cut or (end if len(block) > 4 * BLOCK_BYTES else 0):
                    yield block[:cut]
                    block = block[cut:]
            if block:
                yield block

    def _parse(self, block: bytes, first_row: int) -> pl.DataFrame:
        schema = {str(position): pl.String for position in range(len(self.names))}
        with suppress(pl.exceptions.PolarsError):
            options: dict[str, Any] = {"separator": self._separator, "eol_char": self._line_end, "schema": schema}
            return pl.scan_csv(
                block, has_header=False, missing_columns="insert", raise_if_empty=False, **options
            ).collect()
        # Polars refuses a quote inside an unquoted cell, as in 5" screen, and never says which row is bad.
        rows: list[list[str | None]] = []
        try:
            for cells in csv.reader(StringIO(block.decode(), newline=""), delimiter=self._separator, strict=True):
                if any(cells[len(schema) :]):
                    raise csv.Error(
                        f"has {len(cells)} cells for {len(schema)} columns; "
                        f"quote any cell that holds {self._separator!r}"
                    )
                rows.append([cell or None for cell in cells[: len(schema)]] + [None] * (len(schema) - len(cells)))
        except csv.Error as error:
            raise InputError(f"{self._address}, row {first_row + len(rows)} {error}") from None
        return pl.DataFrame(rows, schema, orient="row")


class Parquet(Format):
    def __init__(self, path: Path) -> None:
        self._rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self._types = self._rows.collect_schema()
        self.names = self._types.names()

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        columns = [plain(pl.nth(self.names.index(name)), self._types[name]) for name in names]
        chosen = self._rows.select(*columns, pl.int_range(1, pl.len() + 1).alias(ROW))
        return iter(chosen.collect_batches(chunk_size=CHUNK_ROWS))


def plain(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Reduce Parquet's types to those of JSON, with the values that a text export would show."""
    if isinstance(dtype, pl.Array):
        return plain(column.arr.to_list(), pl.List(dtype.inner))
    if isinstance(dtype, pl.List):
        return column.list.eval(plain(pl.element(), pl.Schema({"member": dtype.inner})["member"]))
    if dtype == pl.Float32 or (isinstance(dtype, pl.Decimal) and dtype.scale):
        return column.cast(pl.String).cast(pl.Float64).fill_nan(None)
    if dtype.is_float():
        return column.cast(pl.Float64).fill_nan(None)
    if dtype.is_integer() or dtype.is_nested() or dtype == pl.Boolean:
        return column
    return column.cast(pl.String)


class JsonLines(Format):
    """A name that a line lacks is missing there."""

    def __init__(self, file: Located) -> None:
        self._path, self._address = file.path, file.address
        self.names = list({name: None for _, row in self._rows() for name in row})
        if not self.names:
            raise InputError(f"{self._address} is empty")

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with _open_text(self._path) as text:
            for number, line in enumerate(text, 1):
                if line.isspace():
                    continue
                try:
                    row = from_json(line)
                except ValueError:
                    row = None
                if not isinstance(row, dict):
                    raise InputError(f"{self._address}, row {number}: expected one JSON object on each line")
                yield number, row

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        rows = self._rows()
        while batch := list(islice(rows, CHUNK_ROWS)):
            columns = {name: series_of([row.get(name) for _, row in batch]) for name in names}
            yield pl.DataFrame({ROW: [number for number, _ in batch], **columns})


def series_of(values: list[Any]) -> pl.Series:
    """Python values as a column: in their own type if they share one, else as text that means the same."""
    types = set(map(type, values)) - {type(None)}
    if types == {float}:
        return pl.Series(values, dtype=pl.Float64).fill_nan(None)
    if types == {bool} or (types == {int} and all(abs(value or 0) < 2**63 for value in values)):
        return pl.Series(values)
    if types == {list} and all(type(member) is str for value in values for member in value or ()):
        return pl.Series(values, dtype=pl.List(pl.String))
    return pl.Series(list(map(cell_text, values)), dtype=pl.String)


def concatenated(parts: list[pl.Series]) -> pl.Series:
    """Files, and chunks of JSON Lines, may give one column different types."""
    if all(part.dtype == parts[0].dtype for part in parts):
        return pl.concat(parts, rechunk=True)
    return series_of([value for part in parts for value in part.to_list()])
