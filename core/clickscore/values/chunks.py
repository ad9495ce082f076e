"""A chunk of a table's rows, and applying a rule for one value to a whole column of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadColumn, BadValue

T = TypeVar("T")
Indices = NDArray[np.integer[Any]]

# Cells turned into Python objects at a time. Fewer mean more calls; more take much memory where cells are long lists.
PYTHON_BATCH_ROWS = 4096
_SLOTS_PER_ROW = 4  # at least, in `first_occurrences`; more mean fewer collisions, and fewer fit the cache better


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table, as Polars columns. It remembers where each row came from, for error messages."""

    columns: dict[str, pl.Series]
    source: str  # the file, for messages
    row_numbers: Indices  # as a spreadsheet would number them

    def __len__(self) -> int:
        return len(self.row_numbers)

    def take(self, indices: Indices) -> "Chunk":
        """Return the rows at these indices."""
        selection = pl.Series(indices, dtype=pl.UInt32)
        columns = {name: column.gather(selection) for name, column in self.columns.items()}
        return Chunk(columns, self.source, self.row_numbers[indices])

    def select(self, names: Iterable[str]) -> "Chunk":
        """Return the named columns."""
        return Chunk({name: self.columns[name] for name in names}, self.source, self.row_numbers)

    def where(self, keep: NDArray[np.bool_]) -> "Chunk":
        """Return the rows where `keep` is true."""
        if keep.all():
            return self
        mask = pl.Series(keep)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return Chunk(columns, self.source, self.row_numbers[keep])

    def location(self, index: int) -> str:
        """Name a row's file and number, for a message."""
        return f"{self.source}, row {self.row_numbers[index]}"

    def distinct(self, name: str) -> tuple["Chunk", Indices]:
        """Return the first row with each of a column's values, and each row's index into those.

        In a nested column, every row counts as distinct.
        """
        column = self.columns[name]
        indices = np.arange(len(self))
        if column.dtype.is_nested() or column.dtype == pl.Null:
            return self.select([name]), indices
        first_seen = first_occurrences(column)
        firsts = np.flatnonzero(first_seen == indices)
        codes = np.empty(len(self), np.int32)
        codes[firsts] = indices[: len(firsts)]
        return self.select([name]).take(firsts), codes.take(first_seen)

    def apply(self, name: str, rule: Callable[[Any], T]) -> list[T]:
        """Apply `rule` to every cell of a column. A BadValue becomes a BadColumn that names the row."""
        results: list[T] = []
        try:
            for start in range(0, len(self), PYTHON_BATCH_ROWS):
                results.extend(map(rule, self.columns[name].slice(start, PYTHON_BATCH_ROWS).to_list()))
        except BadValue as error:
            raise BadColumn(self.location(len(results)), name, error) from None
        return results

    def apply_distinct(self, name: str, rule: Callable[[Any], T]) -> tuple[list[T], Indices]:
        """Apply `rule` to a column's distinct values. Returns the results, and each row's index into them."""
        distinct, codes = self.distinct(name)
        return distinct.apply(name, rule), codes

    def floats(self, name: str, rule: Callable[[Any], float | None]) -> NDArray[np.float64]:
        """Apply `rule` to a column, and return a number for each row, with NaN for missing."""
        results, codes = self.apply_distinct(name, rule)
        return np.array(results, np.float64)[codes]


def first_occurrences(column: pl.Series) -> Indices:
    """For each row, find the index of the first row with the same value.

    A direct-mapped hash table settles most rows, at a third of Polars' cost. Polars settles the collisions.
    """
    indices = np.arange(len(column), dtype=np.uint32)
    bits = (_SLOTS_PER_ROW * len(column) + 1).bit_length()
    slots = (column.hash().to_numpy() >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(1 << bits, np.uint32)
    table[slots[::-1]] = indices[::-1]  # backwards, so that the first row in each slot is written last
    firsts: Indices = table.take(slots)
    collisions = column.gather(pl.Series(firsts)).ne_missing(column).arg_true()
    if len(collisions):
        numbered = pl.DataFrame({"value": column.gather(collisions), "row": collisions})
        firsts[collisions.to_numpy()] = numbered.select(pl.col("row").first().over("value")).to_series().to_numpy()
    return firsts
