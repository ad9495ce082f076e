"""Find delimited text's separator, its columns' names, and where its rows begin."""

import csv
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clickscore.errors import InputError
from clickscore.values.names import fold_name

LINES_SEARCHED = 30  # more find a header under a longer title; fewer risk less that a row is taken for it
SEPARATORS = "a comma, tab, semicolon, bar, \\x01, :: or one space"  # for messages
DOUBLE_COLON = "\x1f"  # stands for MovieLens' "::", since a separator must be one byte

_SEPARATORS = [",", "\t", ";", "|", "\x01", DOUBLE_COLON]
_MAX_LINE_BREAKS = 10  # in one header; more allow more names with line breaks, and fewer limit a stray quote's reach
# Lines above the header that are as full as it is. More allow a header of more levels; fewer drop fewer real rows.
_MAX_FULL_LINES_ABOVE = 2


@dataclass(frozen=True)
class Header:
    """How a delimited file starts."""

    separator: str
    names: list[str]
    lines: int  # before the first row
    title_lines: int = 0  # of those, the ones above the header
    is_written: bool = True  # false if the names were given, because the file has no header


def find_header(lines: list[str], expected: Collection[str], columns: Sequence[str] | None, address: str) -> Header:
    """Choose the line and the separator that give the most of the `expected` names.

    If `columns` are given and the file names none itself, they are the header.
    """
    candidates = []
    for start, line in enumerate(lines):
        if re.fullmatch(r'"?sep=."?\s*', line):  # Excel's hint
            continue
        for separator in [*_SEPARATORS, " "] if _may_be_spaced(line) else _SEPARATORS:
            candidate = _parse_header(lines, start, separator)
            if any(candidate.names):
                candidates.append(candidate)
    if not candidates:
        return Header(",", [], len(lines))
    wanted = set(map(fold_name, columns or expected))
    best = max(
        candidates, key=lambda header: (_count_matches(wanted, header), header.separator != " ", len(header.names))
    )
    num_matches = _count_matches(wanted, best)
    if columns and num_matches < len(wanted):
        # A row may hold some of the names by chance, so a partial match is a header only on the first line.
        needed = set(map(fold_name, expected))
        is_first = best.title_lines == candidates[0].title_lines
        if not (is_first and (2 * num_matches > len(wanted) or 1 < len(needed) == _count_matches(needed, best))):
            return _headerless(candidates, list(columns), int(lines[0].lstrip('"').startswith("sep=")), address)
    above = [line for line in candidates if line.separator == best.separator and line.lines <= best.title_lines]
    full = sum(sum(map(bool, line.names)) >= max(3, len(best.names)) for line in above)
    if full > _MAX_FULL_LINES_ABOVE:
        raise InputError(
            f"{address} has {full} rows above its header, which is row {best.title_lines + 1}; put the header first"
        )
    return best


def _may_be_spaced(line: str) -> bool:
    """Whether a line may be separated by spaces. Runs of spaces align columns, and would be taken for empty cells."""
    return "  " not in line and not line.startswith(" ")


def _parse_header(lines: list[str], start: int, separator: str) -> Header:
    """Parse one line as a header. A quoted name may go on in the next line, as in "price<line break>(USD)"."""
    texts = [line.replace("\r", "") for line in lines[start : start + 1 + _MAX_LINE_BREAKS]]
    texts = [text.replace("::", separator) for text in texts] if separator == DOUBLE_COLON else texts
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": separator != " "}
    with suppress(csv.Error):
        reader = csv.reader(texts, strict=True, **options)
        return Header(separator, next(reader), start + reader.line_num, start)
    return Header(separator, next(csv.reader(texts[:1], **options)), start + 1, start)


def _count_matches(names: set[str], header: Header) -> int:
    return len(names & set(map(fold_name, header.names)))


def _headerless(candidates: list[Header], columns: list[str], skipped: int, address: str) -> Header:
    """Build the header of a file that has none, with the separator that most often gives as many cells as `columns`.

    No line but the first `skipped` is left out, however short.
    """
    fitting = [candidate.separator for candidate in candidates if len(candidate.names) == len(columns)]
    if not fitting:
        found = max(len(candidate.names) for candidate in candidates if candidate.separator != " ")
        raise InputError(f"{address} has {found} columns, but {len(columns)} are named for it")
    separator = max(fitting, key=lambda separator: (separator != " ", fitting.count(separator)))
    return Header(separator, columns, skipped, skipped, is_written=False)
