"""The first lines of delimited text: its separator, its columns' names, and where its rows begin."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clickscore.data.names import folded
from clickscore.errors import InputError

LINES_SEARCHED = 30
SEPARATORS = "a comma, tab, semicolon, bar, \\x01, :: or one space"
DOUBLE_COLON = "\x1f"  # stands for MovieLens' "::", since a separator must be one byte

_SEPARATORS = [",", "\t", ";", "|", "\x01", DOUBLE_COLON]
_MAX_FULL_LINES_ABOVE = 2  # a header may have levels; more lines as full as it is are rows


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    lines: int  # before the first row
    is_written: bool = True  # in the file itself


def find_header(lines: list[str], expected: Collection[str], columns: Sequence[str] | None, address: str) -> Header:
    """The line that has most of the `expected` names; or the given `columns`, if the file names none itself."""
    readings = [
        Header(separator, cells, number)
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS + [" "] * _may_be_spaced(line)
        if any(cells := _cells(line, separator)) and not re.fullmatch(r'"?sep=."?\s*', line)
    ]
    if not readings:
        return Header(",", [], len(lines))
    wanted = set(map(folded, columns or expected))
    best = max(readings, key=lambda header: (_count(wanted, header), header.separator != " ", len(header.names)))
    needed = set(map(folded, expected))
    if columns and 2 * _count(wanted, best) <= len(wanted) and not 0 < len(needed) == _count(needed, best):
        return _headerless(readings, list(columns), address)
    above = [line for line in readings if line.separator == best.separator and line.lines < best.lines]
    full = sum(sum(map(bool, line.names)) >= max(3, len(best.names)) for line in above)
    if full > _MAX_FULL_LINES_ABOVE:
        raise InputError(f"{address} has {full} rows above its header, which is row {best.lines}; put the header first")
    return best


def _may_be_spaced(line: str) -> bool:
    """Runs of spaces line up columns, and would be taken for empty cells."""
    return "  " not in line and not line.startswith(" ")


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("::", separator) if separator == DOUBLE_COLON else line
    return next(csv.reader([line.replace("\r", "")], delimiter=separator, skipinitialspace=separator != " "), [])


def _count(names: set[str], header: Header) -> int:
    return len(names & set(map(folded, header.names)))


def _headerless(readings: list[Header], columns: list[str], address: str) -> Header:
    """No line is left out, however short."""
    fitting = [line.separator for line in readings if len(line.names) == len(columns)]
    if not fitting:
        found = max(len(line.names) for line in readings if line.separator != " ")
        raise InputError(f"{address} has {found} columns, but {len(columns)} are named for it")
    separator = max(fitting, key=lambda each: (each != " ", fitting.count(each)))
    return Header(separator, columns, readings[0].lines - 1, is_written=False)
