"""Parse lines of delimited text whose quotes are not plainly those of RFC 4180.

A stray quote opens a cell that runs on to the next quote, and takes every row between with it. So a quotation mark
counts as quoting only where that gives a whole row.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator

from clickscore.errors import BadValue
from clickscore.tables.formats.text import MAX_ROW_BYTES

_QUOTED = r'"(?:[^"\n]|"")*"'
_QUOTED_WITH_BACKSLASHES = re.compile(r'(?<!\\)"((?:[^"\\]|\\.)*+)"')
_QUOTING_SEPARATORS = ",;| "  # text holds these, so their writers quote; with any other, many never do

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


def plain_quoting_pattern(separator: str) -> str:
    """Return a regex for whole lines in which every quote belongs to a quoted cell within the line."""
    separator_pattern = f"\\x{ord(separator):02x}"
    return f'\\A(?:(?:{_QUOTED}|(?:[^"\\n{separator_pattern}])*)(?:{separator_pattern}|\\r?\\n))*\\z'


class QuotedRowParser:
    """Splits the pending `lines`, which the caller adds to, into rows of cells.

    A quoted cell may go on into `later_blocks`, whose lines then become pending too.
    """

    def __init__(self, separator: str, width: int, later_blocks: Iterator[list[str]]) -> None:
        self._separator, self._width, self._later_blocks = separator, width, later_blocks
        self._is_plainly_quoted = re.compile(plain_quoting_pattern(separator).removesuffix("\\z") + "\\Z").match
        self.lines: deque[str] = deque()

    def take(self) -> list[str]:
        """Parse the next row, and return its cells. Raises BadValue if its quotes make no sense."""
        line = self.lines.popleft()
        unquoted = line.rstrip("\r\n").split(self._separator)
        if '"' not in line:
            return unquoted
        taken = [self._convert_backslash_quotes(line) if '\\"' in line else line]
        options = {"delimiter": self._separator, "skipinitialspace": self._separator != " ", "strict": True}
        try:
            cells = next(csv.reader(self._feed_lines(taken), **options))  # type: ignore[arg-type]
            if len(taken) == 1 or not self._are_rows(taken):
                return cells
            cause = f"a quote there would join {len(taken):,} lines that look like rows"
        except csv.Error as error:
            is_cut = "end of data" in str(error)
            cause = "a quote there is never closed" if is_cut else "a quote there does not enclose a whole cell"
        if self._separator not in _QUOTING_SEPARATORS and len(unquoted) == self._width:
            self.lines.extendleft(reversed(taken[1:]))
            return unquoted
        escape = "not with a backslash, " if '\\"' in line else ""
        raise BadValue(f'{cause}; write a quote in a quoted cell as "", {escape}or save the table as Parquet')

    def _feed_lines(self, taken: list[str]) -> Iterator[str]:
        """Yield the row's first line, and then as many more as the CSV reader asks for, adding each to `taken`."""
        yield taken[0]
        while self.lines or self._refill():
            taken.append(self.lines.popleft())
            yield taken[-1]

    def _refill(self) -> bool:
        self.lines.extend(next(self._later_blocks, ()))
        return bool(self.lines)

    def _convert_backslash_quotes(self, line: str) -> str:
        """Rewrite Spark's backslash-escaped quotes as doubled ones, if only that gives whole cells."""

        def double_quotes(cell: re.Match[str]) -> str:
            return '"' + re.sub(r'\\(["\\])', lambda pair: '""' if pair[1] == '"' else "\\", cell[1]) + '"'

        if self._is_plainly_quoted(line):
            return line
        rewritten = _QUOTED_WITH_BACKSLASHES.sub(double_quotes, line)
        return rewritten if self._is_plainly_quoted(rewritten) else line

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether the lines that a quoted cell spans are shaped like rows of the table, and not like prose."""
        separator_pattern = re.escape(self._separator)
        whole_cell = re.compile(f"(?:^|(?<={separator_pattern})){_QUOTED}(?={separator_pattern}|$)")
        first, *others = (
            whole_cell.sub("0", line.rstrip("\r\n")).split(self._separator) for line in lines if line.strip()
        )
        id_column = -1 if first[0].startswith('"') else 0  # a column that the quoted cell is not in
        has_ids = len(first) > 1 and any(map(str.isdigit, first[id_column]))

        def is_spaced(cells: list[str]) -> bool:
            return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

        def is_row(cells: list[str]) -> bool:
            if cells[0].startswith((" ", "\t")) or (is_spaced(cells) and not (has_ids and is_spaced(first))):
                return False
            is_like_first = has_ids and 1 < len(cells) <= self._width and any(map(str.isdigit, cells[id_column]))
            return len(cells) == self._width <= len(first) or (is_like_first and len(cells) == len(first))

        return 2 * sum(map(is_row, others)) >= len(others) > 0
