"""Resolve dates such as 01/03/2024, whose order of day and month only the table's other rows can show."""

from collections.abc import Iterable

import polars as pl

_SLASHED = r"^\s*([0-9][0-9]?)[/-]([0-9][0-9]?)[/-]([0-9]{4})"
# One order wins if more than this many dates show it for each that shows the other, which is then an error of its own
# row. More is safer against a table that mixes the orders; less tolerates more typos.
_MIN_MAJORITY_RATIO = 100


def ambiguous_date_columns(formats: Iterable[tuple[str | None, str | None]]) -> list[str]:
    """Given (column, time format) pairs, list the columns with no pattern that states the order of day and month."""
    return [name for name, time_format in formats if name and "%" not in (time_format or "")]


def has_slashed_dates(column: pl.Series) -> bool:
    """Whether any cell starts with a date such as 01/03/2024 or 01-03-2024."""
    return column.dtype == pl.String and bool(column.str.contains(_SLASHED).any())


def is_day_first(parts: Iterable[pl.Series]) -> bool | None:
    """Decide from all chunks of a column whether its dates put the day first.

    Returns None if no date shows the order, or if more than a stray few show each order.
    """
    day_first_count = month_first_count = 0
    for column in filter(has_slashed_dates, parts):
        numbers = column.str.extract_groups(_SLASHED).struct.unnest().cast(pl.Int16)
        day_first_count += int((numbers[:, 0] > 12).sum())
        month_first_count += int((numbers[:, 1] > 12).sum())
    minority, majority = sorted([day_first_count, month_first_count])
    return day_first_count > month_first_count if majority > _MIN_MAJORITY_RATIO * minority else None


def year_first(column: pl.Series, day_first: bool) -> pl.Series:
    """Rewrite a column's slashed dates as year-month-day."""
    return column.str.replace(_SLASHED, "${3}-${2}-${1}" if day_first else "${3}-${1}-${2}")
