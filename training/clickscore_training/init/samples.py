"""An even sample of a whole table's rows, and which of its columns hold numbers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from clickscore.errors import BadColumn, BadValue, InputError
from clickscore.progress import progress
from clickscore.tables.dtypes import concatenated
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.names import folded
from clickscore.values.scalars import number, read_numbers
from clickscore_training.data.splitmix import row_hash_uniform

_SAMPLED_ROWS, _SAMPLED_CELLS = 200_000, 20_000_000
_FIRST_CELLS = 100  # tried before a whole column is, since a refusal is slow


@dataclass(frozen=True)
class TableSample:
    chunk: Chunk
    rows: int  # in the whole table
    positions: Indices  # of its rows in the whole table
    numeric: set[str]  # judged on every row
    partial: set[str]  # columns that some files lack
    unreadable: dict[str, str]  # columns that are not in `chunk`, and why


def are_few(odd: int, cells: int) -> bool:
    """Whether odd cells are mistakes in a column of one type, and not a sign of another."""
    return odd <= max(1, cells // 100) and 5 * odd <= cells


def or_none(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The rule, with what it refuses as missing."""

    def lenient(value: object) -> Any:
        with suppress(BadValue):
            return rule(value)
        return None

    return lenient


def odd_cells(chunk: Chunk, name: str, rule: Callable[[Any], Any]) -> int:
    """How many cells a rule refuses; all, if it refuses many of the first."""

    def is_refused(value: object) -> bool:
        with suppress(BadValue):
            rule(value)
            return False
        return True

    filled = chunk.only([name]).where(chunk.columns[name].is_not_null().to_numpy())
    if sum(filled.take(np.arange(min(len(filled), _FIRST_CELLS))).each(name, is_refused)) > _FIRST_CELLS // 5:
        return len(filled)
    return int(filled.floats(name, is_refused).sum())


def sample_of(files: Sequence[TableFile]) -> TableSample:
    spellings = {folded(name): name for file in files[::-1] for name in file.names.all}
    names = list(dict.fromkeys([*files[0].names.all, *spellings.values()]))
    names, unreadable = [name for name in names if name.strip()], dict[str, str]()
    while True:
        try:
            return _sample(files, [name for name in names if name not in unreadable], unreadable)
        except BadColumn as error:
            unreadable[error.column] = error.cause


def _sample(files: Sequence[TableFile], names: list[str], unreadable: dict[str, str]) -> TableSample:
    size, rows = min(_SAMPLED_ROWS, _SAMPLED_CELLS // max(len(names), 1)), 0
    kept, positions = Chunk({}, files[0].address, np.empty(0, np.int64)), np.empty(0, np.int64)
    filled, odd = Counter[str](), Counter[str]()
    with progress("reading") as advance:
        for chunk in _chunks(files, names):
            for name in names:
                filled[name] += chunk.columns[name].count()
                odd[name] += _odd_numbers(chunk, name)
            positions = np.concatenate([positions, np.arange(rows, rows + len(chunk))])
            parts = [kept, chunk] if rows else [chunk]
            columns = {name: concatenated([part.columns[name] for part in parts]) for name in names}
            chosen = np.sort(np.argsort(row_hash_uniform(positions))[-size:])
            kept = Chunk(columns, chunk.source, np.concatenate([part.row_numbers for part in parts])).take(chosen)
            positions, rows = positions[chosen], rows + len(chunk)
            advance(len(chunk))
    if not rows:
        raise InputError(f"{files[0].address} has no rows")
    numeric = {name for name in names if are_few(odd[name], filled[name])}
    partial = {name for name in names if not all(file.find(name) for file in files)}
    return TableSample(kept, rows, positions, numeric, partial, unreadable)


def _chunks(files: Sequence[TableFile], names: list[str]) -> Iterator[Chunk]:
    for file in files:
        for chunk in file.chunks(filter(file.find, names), dates=names):
            for name in names:
                chunk.columns.setdefault(name, pl.repeat(None, len(chunk), dtype=pl.String, eager=True))
            yield chunk


def _odd_numbers(chunk: Chunk, name: str) -> int:
    with suppress(InputError):
        read_numbers(chunk.only([name]).take(np.arange(min(len(chunk), _FIRST_CELLS))), name)
        read_numbers(chunk, name)
        return 0
    return odd_cells(chunk, name, number)
