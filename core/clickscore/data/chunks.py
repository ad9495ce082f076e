"""Some rows of a table, and the way bulk paths apply a rule for one value to a whole column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadValue, InputError

T = TypeVar("T")
Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, pl.Series]
    source: str  # the file, for messages
    row_numbers: Indices  # as a spreadsheet would number them

    def __len__(self) -> int:
        return len(self.row_numbers)

    def take(self, rows: Indices) -> "Chunk":
        columns = {name: column.gather(rows) for name, column in self.columns.items()}
        return Chunk(columns, self.source, self.row_numbers[rows])

    def where(self, keep: NDArray[np.bool_]) -> "Chunk":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def place(self, row: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}"

    def convert(self, name: str, rule: Callable[[Any], T]) -> tuple[list[T], Indices]:
        """Apply `rule` to a column's distinct values. Returns the results, and each row's index into them."""
        distinct, codes = _factorize(self.columns[name])
        results: list[T] = []
        try:
            results.extend(map(rule, distinct))
        except BadValue as error:
            row = int(np.argmax(codes == len(results)))
            raise InputError(f"{self.place(row)}, column '{name}': {error}") from None
        return results, codes

    def floats(self, name: str, rule: Callable[[Any], float | None]) -> NDArray[np.float64]:
        """A column as numbers, with NaN for missing."""
        results, codes = self.convert(name, rule)
        return np.array(results, np.float64)[codes]


def _factorize(column: pl.Series) -> tuple[list[Any], Indices]:
    """Distinct values in order of first appearance, and each row's index into them."""
    if column.dtype.is_nested() or column.dtype == pl.Null:
        return column.to_list(), np.arange(len(column))
    rows = pl.DataFrame({"value": column}).with_row_index("row")
    first_seen = rows.select(pl.col("row").first().over("value")).to_series().to_numpy()
    is_first = first_seen == np.arange(len(column), dtype=first_seen.dtype)
    codes = (np.cumsum(is_first, dtype=np.int32) - 1)[first_seen]
    return column.gather(np.flatnonzero(is_first)).to_list(), codes
