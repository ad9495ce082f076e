"""Times, as microseconds since 1970 in UTC."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.values import canonical_text
from clickscore.errors import BadValue, quoted

Times = NDArray[np.int64]
SECOND = 1_000_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*?)(?: UTC)?")
_DOTTED_DAY_FIRST = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})(.*)")
_EPOCH_UNITS = [(1e11, 1e6), (1e14, 1e3), (1e17, 1.0)]  # below this size, this many microseconds each


def read_times(chunk: Chunk, name: str) -> Times:
    """Epoch seconds, milliseconds, microseconds or nanoseconds; dates as 20220425; or ISO 8601 text."""
    column = chunk.columns[name]
    if column.dtype == pl.String:
        column = column.str.strip_chars().cast(pl.Float64, strict=False)
    if column.dtype.is_numeric():
        numbers = column.cast(pl.Float64).to_numpy()
        if (np.abs(numbers) < 1e19).all():
            return _from_numbers(numbers)
    results, codes = chunk.convert(name, _from_text)
    return np.array(results, np.int64)[codes]


def _from_numbers(numbers: NDArray[np.float64]) -> Times:
    if len(numbers) and numbers.min() >= 19700101 and numbers.max() <= 20991231:
        dates = pl.Series(numbers.astype(np.int64)).cast(pl.String).str.to_datetime("%Y%m%d", strict=False)
        if not dates.has_nulls():
            return dates.dt.epoch("us").to_numpy()
    sizes = np.abs(numbers)
    unit = np.select([sizes < limit for limit, _ in _EPOCH_UNITS], [each for _, each in _EPOCH_UNITS], 1e-3)
    return np.array(np.rint(numbers * unit), np.int64)


def _from_text(value: object) -> int:
    text = canonical_text(value)
    if text is None:
        raise BadValue("the time is missing")
    if day_first := _DOTTED_DAY_FIRST.fullmatch(text):
        text = day_first.expand(r"\3-\2-\1\4")
    try:
        if parts := _YEAR_FIRST.fullmatch(text):
            moment = datetime.fromisoformat(f"{parts[1]}-{parts[2]:0>2}-{parts[3]:0>2}{parts[4]}")
            return from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
        if abs(amount := float(text)) < 1e19:
            return int(_from_numbers(np.array([amount]))[0])
    except ValueError:
        pass
    raise BadValue(f"{quoted(value)} is not a time with one meaning; write 2024-03-01 14:30 or epoch seconds")


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND
