"""Parse times, as microseconds since 1970 in UTC. A time that names no zone is in UTC."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadColumn, BadValue, quote
from clickscore.schema import ANY_EPOCH, EPOCH_UNITS, EXCEL_DAYS
from clickscore.values.chunks import Chunk
from clickscore.values.scalars import PLAIN_NUMBER, is_blank, is_rounded_by_excel, plain_text

Times = NDArray[np.int64]
SECOND = 1_000_000  # in microseconds
NO_TIME = int(np.iinfo(np.int64).min)  # stands for a missing time

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_DAY = 86_400 * SECOND
_YEAR_1990, _YEAR_2100 = 631_152_000 * SECOND, 4_102_444_800 * SECOND  # the range of a plausible epoch time
_EXCEL_DAY_OF_1990, _EXCEL_DAY_OF_2100 = 32_874, 73_051  # the same range in Excel's days
_EXCEL_DAY_OF_1970 = 25_569
_UNITS_BY_SIZE = list(zip([1e11, 1e14, 1e17, 9e18], EPOCH_UNITS.values(), strict=True))  # below this size, that unit
# Times written as one run of digits.
_PACKED_FORMATS = ["%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "%y%m%d%H%M", "%Y%m%d%H%M", "%y%m%d%H%M%S", "%Y%m%d%H%M%S"]
# The packed formats that are recognized without a stated format, each with its range as a number.
_PACKED_DATE_RANGES = {"%Y%m%d": (19700101, 20991231), "%Y%m%d%H%M%S": (19700101000000, 20991231235959)}

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_CLOCK = r"(?:,?[ T]+(?P<hour>\d\d?)(?P<rest>:[\d:.]+) ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[+-][\d:]+)?)?"
_DATE_PATTERNS = [
    re.compile(date + _CLOCK, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<day>\d\d?)[ -](?P<month>[a-z]{3})[a-z]*[ -](?P<year>\d{4})",
        r"(?:[a-z]+, )?(?P<month>[a-z]{3})[a-z]*\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-](?P<year>\d{4})",
    )
]
# Trino's "... Europe/Berlin", Java's "...+01:00[Europe/Berlin]", and the abbreviation in Go's "... +0100 CET".
_ZONE_NAME = re.compile(r"[ \[]([A-Z]\w+(?:/[\w+-]+)+)\]?$|(?<=[+-]\d{4}) [\w+-]{2,5}$|\[UTC\]$", re.ASCII)
_DOTTED_CLOCK = re.compile(
    r"(?<=[0-9][ T])\d\d?\.\d\d(\.\d\d)?$", re.ASCII
)  # 14.30, which ISO 8601 reads as 14.3 hours
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_PLAIN_ISO = r"^(19|20)[0-9]{2}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,9})?(Z|\+00:00)?$"


def time_of(value: object, time_format: str | None = None) -> int | None:
    """Parse one time. Returns None if it is missing, and raises BadValue if it is invalid or ambiguous.

    ISO 8601 is accepted whatever `time_format` says, since that is how typed columns arrive.
    """
    text = plain_text(value)
    if text is None or is_blank(text):
        return None
    if time_format and "%" in time_format:
        moment = _from_pattern(text, time_format)
        moment = _from_text(text) if moment is None and _ISO_DATE.match(text) else moment
    elif PLAIN_NUMBER.fullmatch(text):
        if is_rounded_by_excel(text) and time_format != ANY_EPOCH:
            raise BadValue(f"{quote(text)} is a time that has lost its last digits; export it with all of them")
        moment = _from_number(float(text), time_format)
    else:
        moment = _from_text(text)
    if moment is None:
        raise BadValue(_bad_time_message(text, time_format))
    return moment


def read_times(chunk: Chunk, name: str, time_format: str | None = None, required: bool = True) -> Times:
    """Parse a column as `time_of` would. A missing time is an error if `required`, and otherwise NO_TIME.

    Plain epoch times and plain ISO 8601 are parsed in Polars, and only the rest in Python.
    """
    times = _read_plain_times(chunk.columns[name], time_format).fill_null(NO_TIME).to_numpy(writable=True)
    if (needs_slow_path := times == NO_TIME).any():
        moments, codes = (
            chunk.select([name]).where(needs_slow_path).apply_distinct(name, partial(time_of, time_format=time_format))
        )
        times[needs_slow_path] = np.array([NO_TIME if moment is None else moment for moment in moments], np.int64)[
            codes
        ]
        if required and (is_missing := times == NO_TIME).any():
            raise BadColumn(chunk.location(int(is_missing.argmax())), name, "the time is missing")
    return times


def _read_plain_times(column: pl.Series, time_format: str | None) -> pl.Series:
    """Parse the cells that Polars can. The result is null where `time_of` must decide."""
    undecided = pl.repeat(None, len(column), dtype=pl.Int64, eager=True)
    if "%" in (time_format or "") or not (column.dtype == pl.String or column.dtype.is_numeric()):
        return undecided
    numbers = column.cast(pl.Float64, strict=False)
    if isinstance(median := numbers.median(), float):
        unit = EPOCH_UNITS.get(time_format or "") or _unit_by_size(median)
        if unit is None or time_format == EXCEL_DAYS:
            return undecided
        scaled = numbers * unit
        if column.dtype == pl.String:
            scaled = scaled.zip_with(~column.str.contains("E+", literal=True), undecided)
        return (
            scaled.round()
            .cast(pl.Int64, strict=False)
            .zip_with(scaled.is_between(_YEAR_1990, _year_from_now()), undecided)
        )
    if column.dtype != pl.String:
        return undecided
    texts = column.str.strip_suffix("Z").str.strip_suffix("+00:00").str.replace("T", " ", literal=True)
    parsed = texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False, cache=False)
    return parsed.dt.epoch("us").zip_with(column.str.contains(_PLAIN_ISO), undecided)


def _unit_by_size(amount: float) -> float | None:
    """Guess an epoch time's unit, in microseconds, from its magnitude."""
    return next((unit for limit, unit in _UNITS_BY_SIZE if abs(amount) < limit), None)


def _year_from_now() -> int:
    """Return the latest plausible epoch time in a log. A later number that also spells a date is ambiguous."""
    return time.time_ns() // 1000 + 365 * _DAY


def _from_number(amount: float, time_format: str | None) -> int | None:
    """Parse an epoch time, an Excel day or a packed date such as 20240301. None if it is ambiguous or implausible."""
    if time_format == EXCEL_DAYS:
        return round((amount - _EXCEL_DAY_OF_1970) * 86_400) * SECOND if 0 <= amount < 3e6 else None
    if unit := EPOCH_UNITS.get(time_format or ""):
        return round(amount * unit) if abs(amount * unit) < 9e18 else None
    if (unit := _unit_by_size(amount)) is None:
        return None
    digits = str(int(amount))
    is_stated = time_format == ANY_EPOCH
    for pattern, (lowest, highest) in _PACKED_DATE_RANGES.items():
        if lowest <= amount <= highest and (moment := _from_pattern(digits, pattern)) is not None:
            return moment if is_stated or len(list(packed_formats(digits))) == 1 else None
    moment = round(amount * unit)
    is_plausible = _YEAR_1990 <= moment <= _YEAR_2100 and (
        moment <= _year_from_now() or not any(packed_formats(digits[:10]))
    )
    return moment if is_stated or is_plausible else None


def packed_formats(digits: str) -> Iterator[str]:
    """Yield the formats, such as %Y%m%d, under which a run of digits is a time from 1970 to 2099."""
    for pattern in _PACKED_FORMATS if len(digits) <= 14 else [f"{_PACKED_FORMATS[-1]}%f"]:
        if (moment := _from_pattern(digits, pattern)) is not None and 0 <= moment < _YEAR_2100:
            yield pattern


def _from_pattern(text: str, pattern: str) -> int | None:
    try:
        moment = datetime.strptime(text, pattern)
    except ValueError:
        return None
    # `strptime` lets a field have one digit, and in a run of digits nothing shows which field that is.
    lacks_digits = text.isdigit() and len(text) < len(moment.strftime(pattern.replace("%f", "0")))
    return None if lacks_digits else from_datetime(moment)


def _from_text(text: str) -> int | None:
    """Parse ISO 8601 or another common spelling, perhaps with a zone's name. None if it is neither."""
    zone = None
    text = _DOTTED_CLOCK.sub(lambda clock: clock[0].replace(".", ":"), text)
    with suppress(ValueError, KeyError, OSError):  # the last two are ZoneInfo's
        if named := _ZONE_NAME.search(text):
            text, zone = text[: named.start()], ZoneInfo(named[1]) if named[1] else None
        for to_iso in (str, _as_iso):
            with suppress(ValueError):
                moment = datetime.fromisoformat(to_iso(text))
                return from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=zone))
    return None


def _as_iso(text: str) -> str:
    """Rewrite a time that matches one of _DATE_PATTERNS as ISO 8601. Raises ValueError if the day is ambiguous."""
    parts = next((match.groupdict("") for pattern in _DATE_PATTERNS if (match := pattern.fullmatch(text))), {})
    if "first" in parts:
        month, day = sorted([int(parts["first"]), int(parts["second"])])
        parts |= {"day": str(day), "month": str(month)} if day > 12 or day == month else {}
    if "day" not in parts:
        raise ValueError(text)
    month = int(parts["month"]) if parts["month"].isdigit() else 1 + _MONTHS.index(parts["month"].lower())
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    zone = "" if parts["zone"].isalpha() else parts["zone"]
    return f"{parts['year']}-{month:02}-{parts['day']:0>2} {hour:02}{parts['rest']}{zone}"


def _bad_time_message(text: str, time_format: str | None) -> str:
    if time_format and time_format != ANY_EPOCH:
        return f"{quote(text)} is not a time in the format {quote(time_format)}, nor in ISO 8601"
    if PLAIN_NUMBER.fullmatch(text):
        suggestions = list(packed_formats(text)) or (
            [EXCEL_DAYS] if _EXCEL_DAY_OF_1990 <= float(text) < _EXCEL_DAY_OF_2100 else ["epoch_s"]
        )
    else:
        suggestions = ["%d/%m/%Y %H:%M"]
    return (
        f"{quote(text)} is not a time with one meaning; write 2024-03-01 14:30, or state the column's format, "
        f"such as {' or '.join(map(repr, suggestions))} (a timestamp's `format`, or `time_format` beside `time`)"
    )


def from_datetime(moment: datetime) -> int:
    """Convert to microseconds since 1970. A naive datetime is in UTC."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def to_datetime(microseconds: int) -> datetime:
    """Convert microseconds since 1970 to a datetime in UTC.

    A time past either end of the calendar, from a column that only orders rows, is clamped to near that end.
    """
    return _EPOCH + min(max(microseconds, -(6 * 10**16)), 25 * 10**16) * _MICROSECOND
