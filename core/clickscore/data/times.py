"""Times, as microseconds since 1970 in UTC. A time that names no zone is in UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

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
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_CLOCK = r"(?:,?[ T]+(?P<hour>\d\d?)(?P<rest>:[\d:.]+) ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[+-][\d:]+)?)?"
_SPELLINGS = [
    re.compile(date + _CLOCK, re.IGNORECASE)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<day>\d\d?)[ -](?P<month>[a-z]{3})[a-z]*[ -](?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<month>[a-z]{3})[a-z]*\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-](?P<year>\d{4})",
    )
]
# Numbers that spell a date, which no real log's epoch time does: the lowest, the highest and the format.
_PACKED_DATES = [(19700101, 20991231, "%Y%m%d"), (19700101000000, 20991231235959, "%Y%m%d%H%M%S")]
_EPOCH_UNITS = [(1e11, 1e6), (1e14, 1e3), (1e17, 1.0), (9e18, 1e-3)]  # below this size, so many microseconds each


def read_times(chunk: Chunk, name: str) -> Times:
    column = chunk.columns[name]
    if column.dtype == pl.String:
        column = column.str.strip_chars().cast(pl.Float64, strict=False)
    if column.dtype.is_numeric():
        numbers = column.cast(pl.Float64).to_numpy()
        if (np.abs(numbers) < _EPOCH_UNITS[-1][0]).all():
            return _from_numbers(numbers)
    results, codes = chunk.convert(name, partial(_required_time, day_first=_is_day_first(chunk.columns[name])))
    return np.array(results, np.int64)[codes]


def _is_day_first(column: pl.Series) -> bool | None:
    """Whether 01/03/2024 is in March, if another date in the column shows it."""
    if column.dtype != pl.String:
        return None
    parts = column.str.extract_groups(r"^\s*([0-9][0-9]?)[/-]([0-9][0-9]?)[/-][0-9]{4}").struct.unnest()
    first, second = (bool((part.cast(pl.Int8) > 12).any()) for part in parts)
    return first if first != second else None


def _from_numbers(numbers: NDArray[np.float64]) -> Times:
    for lowest, highest, spelling in _PACKED_DATES:
        if len(numbers) and lowest <= numbers.min() and numbers.max() <= highest:
            dates = pl.Series(numbers.astype(np.int64)).cast(pl.String).str.to_datetime(spelling, strict=False)
            if not dates.has_nulls():
                return dates.dt.epoch("us").to_numpy()
    limits, units = np.array(_EPOCH_UNITS).T
    return np.array(np.rint(numbers * units[limits.searchsorted(np.abs(numbers), side="right")]), np.int64)


def _from_number(amount: float) -> int:
    if any(lowest <= amount <= highest for lowest, highest, _ in _PACKED_DATES):
        return int(_from_numbers(np.array([amount]))[0])
    return round(amount * next(unit for limit, unit in _EPOCH_UNITS if abs(amount) < limit))


def _required_time(value: object, day_first: bool | None) -> int:
    moment = time_of(value, day_first)
    if moment is None:
        raise BadValue("the time is missing")
    return moment


def time_of(value: object, day_first: bool | None = None) -> int | None:
    """Epoch seconds, milliseconds, microseconds or nanoseconds; 20240301; or a date in words or digits."""
    text = canonical_text(value)
    if text is None:
        return None
    with suppress(ValueError):
        if abs(amount := float(text)) < _EPOCH_UNITS[-1][0]:
            return _from_number(amount)
    for to_iso in (str, partial(_as_iso, day_first=day_first)):
        with suppress(ValueError):
            moment = datetime.fromisoformat(to_iso(text))
            return from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    raise BadValue(f"{quoted(value)} is not a time with one meaning; write 2024-03-01 14:30 or epoch seconds")


def _as_iso(text: str, day_first: bool | None) -> str:
    if slashed := re.match(r"(\d\d?)[/-](\d\d?)[/-]\d{4}", text):
        first, second = map(int, slashed.groups())
        day_first = first > 12 if max(first, second) > 12 or first == second else day_first
    parts = next((match.groupdict("") for spelling in _SPELLINGS if (match := spelling.fullmatch(text))), None)
    if parts and "first" in parts and day_first is not None:
        parts["day"], parts["month"] = (parts["first"], parts["second"])[:: 1 if day_first else -1]
    if not parts or "day" not in parts:
        raise ValueError(text)
    month = int(parts["month"]) if parts["month"].isdigit() else 1 + _MONTHS.index(parts["month"].lower())
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    zone = "" if parts["zone"].isalpha() else parts["zone"]
    return f"{parts['year']}-{month:02}-{parts['day']:0>2} {hour:02}{parts['rest']}{zone}"


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(microseconds: int) -> datetime:
    """Times past the calendar's ends, from a column that only orders rows, show as those ends."""
    return _EPOCH + min(max(microseconds, -(6 * 10**16)), 25 * 10**16) * _MICROSECOND
