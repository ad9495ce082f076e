"""Reads a whole table once, for a uniform sample of its rows and to find which of its columns hold numbers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from clickscore.errors import BadColumn, BadValue, InputError
from clickscore.progress import progress
from clickscore.tables.dtypes import concat_series
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.names import fold_name
from clickscore.values.scalars import number, read_numbers
from clickscore_training.data.splitmix import row_hash_uniform

# The most rows in a sample, and the most rows times columns. More infers types more surely, and takes more memory.
_SAMPLED_ROWS, _SAMPLED_CELLS = 200_000, 20_000_000
_SAMPLED_BYTES = 2**28  # the same trade, for rows that are large, as vectors make them
# Cells that are parsed before a whole column is, since refusing cells is slow. More is less often misled by a bad
# start, and fewer gives up sooner on a column of another type.
_FIRST_CELLS = 100
# Exceptions are negligible up to one cell in this many. A larger figure lets a few typos change a column's type, and a
# smaller one takes a mixed column for a clean one.
_CELLS_PER_EXCEPTION = 100
# The same trade for a small column, where a single exception is negligible among at least this many cells.
_MIN_CELLS_PER_EXCEPTION = 5


@dataclass(frozen=True)
class TableSample:
    """A sample of a table's rows, in the table's order, and what was found in all of its rows."""

    chunk: Chunk
    num_table_rows: int
    indices: Indices  # of the sampled rows in the whole table
    numeric: set[str]  # columns that hold numbers, but for negligible exceptions
    partial: set[str]  # columns that some of the table's files lack
    unreadable: dict[str, str]  # columns that are not in `chunk`, and why


def is_negligible(num_exceptions: int, num_cells: int) -> bool:
    """Whether exceptions are so few that they are mistakes in a column of one type, and not a sign of another type."""
    return (
        num_exceptions <= max(1, num_cells // _CELLS_PER_EXCEPTION)
        and _MIN_CELLS_PER_EXCEPTION * num_exceptions <= num_cells
    )


def or_none(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a cell parser so that it returns None for a value that it refuses."""

    def lenient(value: object) -> Any:
        with suppress(BadValue):
            return parse(value)
        return None

    return lenient


def count_invalid(chunk: Chunk, name: str, parse: Callable[[Any], Any]) -> int:
    """How many of a column's filled cells a parser refuses. If it refuses many of the first, all count as refused."""

    def is_refused(value: object) -> bool:
        with suppress(BadValue):
            parse(value)
            return False
        return True

    filled = chunk.select([name]).where(chunk.columns[name].is_not_null().to_numpy())
    first = filled.take(np.arange(min(len(filled), _FIRST_CELLS)))
    if sum(first.apply(name, is_refused)) > _FIRST_CELLS // _MIN_CELLS_PER_EXCEPTION:
        return len(filled)
    return int(filled.floats(name, is_refused).sum())


def sample_table(files: Sequence[TableFile]) -> TableSample:
    """Sample every named column of the files. An unreadable one is noted, and reading starts over without it."""
    spellings = {fold_name(name): name for file in files[::-1] for name in file.names.all}  # the earliest file's wins
    names = [name for name in dict.fromkeys([*files[0].names.all, *spellings.values()]) if name.strip()]
    unreadable: dict[str, str] = {}
    while True:
        try:
            return _sample_columns(files, [name for name in names if name not in unreadable], unreadable)
        except BadColumn as error:
            unreadable[error.column] = error.cause


def _sample_columns(files: Sequence[TableFile], names: list[str], unreadable: dict[str, str]) -> TableSample:
    """Keep the rows with the highest draws, so that the sample does not depend on how the table is cut into chunks."""
    size = min(_SAMPLED_ROWS, _SAMPLED_CELLS // max(len(names), 1))
    kept = Chunk({}, files[0].address, np.empty(0, np.int64))
    indices = np.empty(0, np.int64)
    num_rows = 0
    num_filled, num_non_numbers = Counter[str](), Counter[str]()
    with progress("reading") as advance:
        for chunk in _read_chunks(files, names):
            if not num_rows:
                chunk_bytes = sum(column.estimated_size() for column in chunk.columns.values())
                size = min(size, 1 + int(_SAMPLED_BYTES * len(chunk) / (1 + chunk_bytes)))
            for name in names:
                num_filled[name] += chunk.columns[name].count()
                num_non_numbers[name] += _count_non_numbers(chunk, name)
            indices = np.concatenate([indices, np.arange(num_rows, num_rows + len(chunk))])
            parts = [kept, chunk] if num_rows else [chunk]
            columns = {name: concat_series([part.columns[name] for part in parts]) for name in names}
            chosen = np.sort(np.argsort(row_hash_uniform(indices))[-size:])
            kept = Chunk(columns, chunk.source, np.concatenate([part.row_numbers for part in parts])).take(chosen)
            indices = indices[chosen]
            num_rows += len(chunk)
            advance(len(chunk))
    if not num_rows:
        raise InputError(f"{files[0].address} has no rows")
    numeric = {name for name in names if is_negligible(num_non_numbers[name], num_filled[name])}
    partial = {name for name in names if not all(file.find(name) for file in files)}
    return TableSample(kept, num_rows, indices, numeric, partial, unreadable)


def _read_chunks(files: Sequence[TableFile], names: list[str]) -> Iterator[Chunk]:
    """Yield the files' chunks, with nulls for the columns that a file lacks."""
    for file in files:
        for chunk in file.chunks(filter(file.find, names), dates=names):
            for name in names:
                chunk.columns.setdefault(name, pl.repeat(None, len(chunk), dtype=pl.String, eager=True))
            yield chunk


def _count_non_numbers(chunk: Chunk, name: str) -> int:
    with suppress(InputError):  # the fast way, for a column of numbers only
        read_numbers(chunk.select([name]).take(np.arange(min(len(chunk), _FIRST_CELLS))), name)
        read_numbers(chunk, name)
        return 0
    return count_invalid(chunk, name, number)
