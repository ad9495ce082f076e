"""Dates such as 01/03/2024, whose order of day and month only other rows of the table can show."""

from collections.abc import Iterable

import polars as pl

_SLASHED = r"^\s*([0-9][0-9]?)[/-]([0-9][0-9]?)[/-]([0-9]{4})"
_STRAY_ODDS = 100  # a date in the other order is then an error of its own row


def undecided_dates(formats: Iterable[tuple[str | None, str | None]]) -> list[str]:
    """Of time columns and their formats, those whose order no pattern states."""
    return [name for name, time_format in formats if name and "%" not in (time_format or "")]


def has_slashed_dates(column: pl.Series) -> bool:
    return column.dtype == pl.String and bool(column.str.contains(_SLASHED).any())


def is_day_first(parts: Iterable[pl.Series]) -> bool | None:
    """From all parts of a column. None if no date shows the order, or if more than a stray few show each."""
    first = second = 0
    for column in filter(has_slashed_dates, parts):
        numbers = column.str.extract_groups(_SLASHED).struct.unnest().cast(pl.Int16)
        first, second = first + int((numbers[:, 0] > 12).sum()), second + int((numbers[:, 1] > 12).sum())
    return first > second if max(first, second) > _STRAY_ODDS * min(first, second) else None


def year_first(column: pl.Series, day_first: bool) -> pl.Series:
    return column.str.replace(_SLASHED, "${3}-${2}-${1}" if day_first else "${3}-${1}-${2}")
