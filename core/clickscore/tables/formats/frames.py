"""Read a pandas or Polars data frame as a file would be read."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from clickscore.tables.dtypes import TRAILING_ZEROS, series_of
from clickscore.tables.formats.base import ROW, FormatReader, chunk_rows


class FrameReader(FormatReader):
    """Reads a data frame in memory. Its rows are numbered from 0."""

    def __init__(self, frame: Any) -> None:
        super().__init__()
        self._frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        self.names = list(map(str, self._frame.columns))

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        columns = {name: self._column(self.names.index(name)) for name in names}
        frame = pl.DataFrame({ROW: pl.int_range(len(self._frame), eager=True), **columns})
        return frame.iter_slices(chunk_rows(len(names)))

    def _column(self, index: int) -> pl.Series:
        if isinstance(self._frame, pl.DataFrame):
            return self._frame.to_series(index)
        column = self._frame.iloc[:, index]  # polars.from_pandas would need PyArrow, and one type for each column
        if type(column.dtype).__module__.startswith("numpy") and column.dtype.kind in "biufM":
            return pl.Series(column.to_numpy("datetime64[us]" if column.dtype.kind == "M" else None))
        if str(column.dtype).lower().startswith("float32"):  # a nullable one
            return pl.Series(column.to_numpy("float32", na_value=np.nan))
        if _holds_float_arrays(column.dropna()):
            arrays = [pl.Series(value) if isinstance(value, np.ndarray) else None for value in column]
            return pl.Series(arrays, dtype=pl.List(pl.Series(column.dropna().iloc[0]).dtype))
        return series_of(
            [None if is_missing else _to_python(value) for value, is_missing in zip(column, column.isna(), strict=True)]
        )


def _holds_float_arrays(cells: Any) -> bool:
    """Whether pandas cells are all flat arrays of float32, or all of float64, which Polars takes as they are."""
    kinds = {(cell.ndim, cell.dtype.name) if isinstance(cell, np.ndarray) else None for cell in cells}
    return kinds in ({(1, "float32")}, {(1, "float64")})


def _to_python(value: Any) -> Any:
    """Convert a pandas cell to the types of JSON."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return [_to_python(member) for member in value]
    if isinstance(value, dict):
        return {str(_to_python(key)): _to_python(item) for key, item in value.items()}
    if getattr(value, "dtype", None) in ("float32", "float16"):
        return float(str(value))
    if isinstance(value, Decimal):
        return None if value.is_nan() else re.sub(TRAILING_ZEROS, r"\1", f"{value:f}")
    value = value.item() if hasattr(value, "item") else value
    return value if value is None or isinstance(value, str | int | float) else str(value)
