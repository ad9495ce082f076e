"""A pandas or Polars frame, read as a file would be."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from clickscore.data.formats import CHUNK_ROWS, ROW, Format, plain, series_of


class Frame(Format):
    def __init__(self, frame: Any) -> None:
        self._frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        self.names = list(map(str, self._frame.columns))

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        columns = {name: self._column(self.names.index(name)) for name in names}
        frame = pl.DataFrame({ROW: pl.int_range(len(self._frame), eager=True), **columns})
        return frame.select(plain(pl.nth(at), dtype) for at, dtype in enumerate(frame.dtypes)).iter_slices(CHUNK_ROWS)

    def _column(self, at: int) -> pl.Series:
        if isinstance(self._frame, pl.DataFrame):
            return self._frame.to_series(at)
        column = self._frame.iloc[:, at]  # polars.from_pandas would need PyArrow, and one type for each column
        if type(column.dtype).__module__.startswith("numpy") and column.dtype.kind in "biufM":
            return pl.Series(column.to_numpy())
        return series_of(
            [None if is_missing else _native(value) for value, is_missing in zip(column, column.isna(), strict=True)]
        )


def _native(value: Any) -> Any:
    if isinstance(value, list | tuple | set | np.ndarray):
        return [_native(member) for member in value]
    if isinstance(value, dict):
        return {str(_native(key)): _native(item) for key, item in value.items()}
    if getattr(value, "dtype", None) in ("float32", "float16"):
        return float(str(value))
    value = value.item() if hasattr(value, "item") else value
    return value if value is None or isinstance(value, str | int | float) else str(value)
