"""Convert typed columns to the types of JSON, with the values that a text export would show."""

from typing import Any

import polars as pl

from clickscore.errors import BadValue
from clickscore.values.chunks import PYTHON_BATCH_ROWS
from clickscore.values.scalars import cell_text

TRAILING_ZEROS = r"\.0+$|(\.[0-9]*[1-9])0+$"  # of a decimal; the group is what stays

_EXACT_BELOW: dict[object, int] = {pl.Float32: 2**24, pl.Float16: 2**11}  # these hold every integer below this
_UUID_GROUPS = r"^(.{8})(.{4})(.{4})(.{4})(.{12})$"


def plain_column(column: pl.Series) -> pl.Series:
    """Convert a column to text, numbers, booleans, or lists and maps of those. Raises BadValue if it cannot."""
    dtype = column.dtype
    if dtype in (pl.String, pl.Boolean) or dtype.is_integer():
        return column
    if dtype == pl.Binary and _holds_uuids(column):
        return column.bin.encode("hex").str.replace(_UUID_GROUPS, "$1-$2-$3-$4-$5")
    try:
        return column.to_frame("values").select(_plain(pl.col("values"), dtype)).to_series()
    except pl.exceptions.PolarsError:
        kind = "binary data" if "Binary" in str(dtype) else f"values of type {dtype}"
        raise BadValue(f"it holds {kind}; write it as text or numbers, or leave it out") from None


def vector_column(column: pl.Series) -> pl.Series:
    """Convert a column as `plain_column` does, but keep lists of float32, which a vector would only convert back."""
    if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner in (pl.Float32, pl.Float64):
        return column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
    return plain_column(column)


def _plain(column: pl.Expr, dtype: Any) -> pl.Expr:
    if isinstance(dtype, pl.Array):
        return _plain(column.arr.to_list(), pl.List(dtype.inner))
    if isinstance(dtype, pl.List):
        return column.list.eval(_plain(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Map):
        key, value = (_plain(pl.element().struct.field(part), getattr(dtype, part)) for part in ("key", "value"))
        return column.map.entries().list.eval(pl.struct(key=key.cast(pl.String), value=value)).list.to_map()
    if dtype.is_decimal():  # as text, since a float would round a long id
        return column.cast(pl.String).str.replace(TRAILING_ZEROS, "$1")
    if dtype.is_float():
        return (column if dtype == pl.Float64 else column.cast(pl.String).cast(pl.Float64)).fill_nan(None)
    if dtype.is_integer() or dtype.is_nested() or dtype == pl.Boolean:
        return column
    return column.cast(pl.String)


def _holds_uuids(column: pl.Series) -> bool:
    """Whether a binary column holds UUIDs. Polars gives Parquet's UUIDs and its unannotated text both as bytes."""
    if not (column.bin.size() == 16).all():
        return False
    try:
        return bool(column.cast(pl.String).str.contains(r"\p{Cc}").any())
    except pl.exceptions.PolarsError:
        return True


def inexact_id_indices(column: pl.Series) -> pl.Series:
    """Find the rows of a float32 or float16 column, or of lists of those, that are too large to be exact as ids."""
    if isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner in _EXACT_BELOW:
        lists = column.arr.to_list() if isinstance(column.dtype, pl.Array) else column
        column = lists.list.eval(pl.element().abs()).list.max()
    if column.dtype not in _EXACT_BELOW:
        return pl.Series(dtype=pl.UInt32)
    return (column.cast(pl.Float64).fill_nan(None).abs() >= _EXACT_BELOW[column.dtype]).arg_true()


def series_of(values: list[Any]) -> pl.Series:
    """Build a column from Python values: in their own type if they share one, and else as text that means the same."""
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return pl.Series(values, dtype=pl.String)
    if types == {float}:
        return pl.Series(values, dtype=pl.Float64).fill_nan(None)
    if types == {bool} or (types == {int} and max(map(abs, filter(None, values)), default=0) < 2**63):
        return pl.Series(values)
    if types == {list} and all(type(member) is str for value in values for member in value or ()):
        return pl.Series(values, dtype=pl.List(pl.String))
    return pl.Series(list(map(cell_text, values)), dtype=pl.String)


def as_text(column: pl.Series) -> pl.Series:
    """Convert a column to text that means the same, with lists and maps as JSON."""
    parts = (column.slice(start, PYTHON_BATCH_ROWS) for start in range(0, len(column), PYTHON_BATCH_ROWS))
    return pl.Series(column.name, [cell_text(value) for part in parts for value in part.to_list()], pl.String)


def concat_series(parts: list[pl.Series]) -> pl.Series:
    """Concatenate a column's chunks. Their types may differ, from file to file or within JSON Lines."""
    if all(part.dtype == parts[0].dtype for part in parts):
        return pl.concat(parts, rechunk=True)
    return series_of([value for part in parts for value in part.to_list()])
