"""Some rows of a table, and the way bulk paths apply a rule for one value to a whole column."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadColumn, BadValue

T = TypeVar("T")
Indices = NDArray[np.integer[Any]]

ROWS_AS_OBJECTS = 4096  # at a time: fewer mean more calls, and more take much memory where cells are long lists


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, pl.Series]
    source: str  # the file, for messages
    row_numbers: Indices  # as a spreadsheet would number them

    def __len__(self) -> int:
        return len(self.row_numbers)

    def take(self, rows: Indices) -> "Chunk":
        indices = pl.Series(rows, dtype=pl.UInt32)
        columns = {name: column.gather(indices) for name, column in self.columns.items()}
        return Chunk(columns, self.source, self.row_numbers[rows])

    def only(self, names: Iterable[str]) -> "Chunk":
        return Chunk({name: self.columns[name] for name in names}, self.source, self.row_numbers)

    def where(self, keep: NDArray[np.bool_]) -> "Chunk":
        if keep.all():
            return self
        mask = pl.Series(keep)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return Chunk(columns, self.source, self.row_numbers[keep])

    def place(self, row: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}"

    def distinct(self, name: str) -> tuple["Chunk", Indices]:
        """The first row with each of a column's values, and each row's index into those."""
        column, rows = self.columns[name], np.arange(len(self))
        if column.dtype.is_nested() or column.dtype == pl.Null:
            return self.only([name]), rows
        first_seen = _first_rows(column)
        firsts, codes = np.flatnonzero(first_seen == rows), np.empty(len(self), np.int32)
        codes[firsts] = rows[: len(firsts)]
        return self.only([name]).take(firsts), codes.take(first_seen)

    def each(self, name: str, rule: Callable[[Any], T]) -> list[T]:
        results: list[T] = []
        try:
            for start in range(0, len(self), ROWS_AS_OBJECTS):
                results.extend(map(rule, self.columns[name].slice(start, ROWS_AS_OBJECTS).to_list()))
        except BadValue as error:
            raise BadColumn(self.place(len(results)), name, error) from None
        return results

    def convert(self, name: str, rule: Callable[[Any], T]) -> tuple[list[T], Indices]:
        """Apply `rule` to a column's distinct values. Returns the results, and each row's index into them."""
        distinct, codes = self.distinct(name)
        return distinct.each(name, rule), codes

    def floats(self, name: str, rule: Callable[[Any], float | None]) -> NDArray[np.float64]:
        """A column as numbers, with NaN for missing."""
        results, codes = self.convert(name, rule)
        return np.array(results, np.float64)[codes]


def _first_rows(column: pl.Series) -> Indices:
    """For each row, the first that has its value. A plain table of hashes settles most, at a third of Polars' cost."""
    rows, bits = np.arange(len(column), dtype=np.uint32), (4 * len(column) + 1).bit_length()
    places = (column.hash().to_numpy() >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(1 << bits, np.uint32)
    table[places[::-1]] = rows[::-1]
    firsts: Indices = table.take(places)
    clashes = column.gather(pl.Series(firsts)).ne_missing(column).arg_true()
    if len(clashes):
        numbered = pl.DataFrame({"value": column.gather(clashes), "row": clashes})
        firsts[clashes.to_numpy()] = numbered.select(pl.col("row").first().over("value")).to_series().to_numpy()
    return firsts
