"""Read delimited text, such as CSV and TSV."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

import polars as pl

from clickscore.errors import BadValue, InputError, quote
from clickscore.tables.formats import base
from clickscore.tables.formats.base import ROW, FormatReader
from clickscore.tables.formats.headers import DOUBLE_COLON, LINES_SEARCHED, SEPARATORS, find_header
from clickscore.tables.formats.quotes import QuotedRowParser, plain_quoting_pattern
from clickscore.tables.formats.text import TextFile, split_lines
from clickscore.values.scalars import PLAIN_NUMBER

BLOCK_BYTES = 2**25  # parsed at a time; more spread the fixed cost of each call, and fewer take less memory
_PYTHON_BATCH_CELLS = 2**20  # the same trade for cells that are parsed in Python

# A last cell counts as cut off if it has fewer decimals, or fewer characters, than all of at least so many cells above
# it. More give fewer false alarms; fewer catch a cut in a shorter file.
_MIN_ROWS_FOR_DECIMALS = 3
_MIN_ROWS_FOR_LENGTH = 20
_TAIL_ROWS = 1000  # kept for that comparison; more give fewer false alarms, and fewer catch more cuts


class DelimitedReader(FormatReader):
    """Reads delimited text. Every cell is read as text, so no type is guessed.

    Every line is a row or is counted in `skipped`: title lines, empty rows and repeats of the header.
    """

    def __init__(self, text: TextFile, expected: Collection[str], columns: Sequence[str] | None) -> None:
        super().__init__()
        self._text = text
        lines = [line.decode() for line in text.first_lines(LINES_SEARCHED)]
        self._header = find_header(lines, expected, columns, text.address)
        self.names, self._separator = self._header.names, self._header.separator
        self._schema = {str(position): pl.String for position in range(len(self.names))}
        self._unterminated_line = b""  # the file's last, if no line end follows it

    def from_offset(self, offset: int) -> FormatReader | None:
        if not (text := self._text.from_offset(offset)):
            return None
        rest = copy(self)
        rest._text, rest._header = text, replace(self._header, lines=0, title_lines=0)
        return rest

    def advice(self) -> str:
        if not self._header.is_written:
            return ""
        if len(self.names) == 1 or self._separator == " ":
            return f"; the separator must be {SEPARATORS}"
        if any(PLAIN_NUMBER.fullmatch(name) for name in self.names):
            return "; if it has no header, add one, or name its columns (`columns`, or --columns)"
        return ""

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        chosen = [pl.col(str(self.names.index(name))).alias(name) for name in names]
        next_row = self._header.lines + 1
        first = pl.col("0").str.strip_chars(" \t\r\ufeff")
        others = pl.exclude(ROW, "0")
        is_empty = (first.fill_null("") == "") & pl.all_horizontal(True, others.is_null() | (others == ""))
        cells_as_names = (
            pl.col(str(index)).str.strip_chars() == name.strip() for index, name in enumerate(self.names) if index
        )
        is_header = pl.all_horizontal(first == self.names[0].strip(), *cells_as_names).fill_null(False)
        skipped = Counter({"above the header": self._header.title_lines})
        tail = pl.DataFrame(schema=self._schema).with_row_index(ROW)
        for cells in self._cells():
            cells = cells.with_row_index(ROW, next_row)
            next_row += len(cells)
            suspects = cells.filter(first.fill_null("").is_in(["", self.names[0].strip()]))
            for reason, test in {"with no cell filled": is_empty, "repeating the header": is_header}.items():
                if len(row_numbers := suspects.filter(test)[ROW]) and (test is is_empty or len(self.names) > 1):
                    skipped[reason] += len(row_numbers)
                    cells, suspects = (
                        frame.filter(~pl.col(ROW).is_in(row_numbers.implode())) for frame in (cells, suspects)
                    )
            tail = pl.concat([tail, cells.tail(_TAIL_ROWS)]).tail(_TAIL_ROWS)
            yield from cells.select(ROW, *chosen).iter_slices(2 * base.CHUNK_ROWS)
        if self._unterminated_line and len(tail) and tail[ROW][-1] == next_row - 1:
            self._refuse_if_truncated(tail)
        self.skipped = skipped

    def _blocks(self) -> Iterator[bytes]:
        """Yield blocks of the lines after the header. Every line ends with a line feed."""
        to_skip, self._unterminated_line = self._header.lines, b""
        for block in self._text.blocks(BLOCK_BYTES):
            while to_skip and block:
                block, to_skip = block.partition(b"\n")[2], to_skip - 1
            if self._separator == DOUBLE_COLON:
                block = block.replace(b"::", DOUBLE_COLON.encode())
            if block and not block.endswith(b"\n"):
                self._unterminated_line = block[block.rfind(b"\n") + 1 :]
                block += b"\n"
            if block:
                yield block

    def _cells(self) -> Iterator[pl.DataFrame]:
        """Yield frames of all the cells, whose columns are named by index.

        Polars parses a block in which each line is plainly one row. Any other goes through Python, since Polars
        misreads irregular quotes and names no row in its errors.
        """
        blocks = self._blocks()
        rows_read = self._header.lines
        parser = QuotedRowParser(self._separator, len(self.names), map(_lines, blocks))
        for block in blocks:
            if (cells := self._parse_with_polars(block)) is not None:
                rows_read += len(cells)
                yield cells
                continue
            parser.lines.extend(_lines(block))
            while parser.lines:
                cells = self._parse_with_python(parser, rows_read + 1)
                rows_read += len(cells)
                yield cells

    def _parse_with_polars(self, block: bytes) -> pl.DataFrame | None:
        """Parse a block, or return None unless each of its lines is plainly one row."""
        if b'"' in block and not pl.Series([block.decode()]).str.contains(plain_quoting_pattern(self._separator))[0]:
            return None
        with suppress(pl.exceptions.PolarsError, OSError):
            cells = pl.scan_csv(
                block, has_header=False, separator=self._separator, schema=self._schema, missing_columns="insert"
            ).collect()
            return cells if len(cells) == block.count(b"\n") else None
        return None

    def _parse_with_python(self, parser: QuotedRowParser, first_row: int) -> pl.DataFrame:
        """Parse some of the parser's pending lines. `first_row` numbers the first of them, for messages."""
        width = len(self.names)
        rows: list[list[str | None]] = []
        try:
            while parser.lines and len(rows) * width < _PYTHON_BATCH_CELLS:
                cells = parser.take()
                if any(cells[width:]):
                    shown = "::" if self._separator == DOUBLE_COLON else self._separator
                    raise BadValue(
                        f"it has {len(cells)} cells for {width} columns; quote any cell that holds {shown!r}"
                    )
                rows.append([cell or None for cell in cells[:width]] + [None] * (width - len(cells)))
        except BadValue as error:
            raise InputError(f"{self._text.address}, row {first_row + len(rows)}: {error}") from None
        return pl.DataFrame(rows, self._schema, orient="row")

    def _refuse_if_truncated(self, last_rows: pl.DataFrame) -> None:
        """Raise InputError if the last row, which has no line end, looks cut off.

        Many whole files have no last line end either, so that alone proves nothing.
        """
        if self._unterminated_line.rstrip().endswith(b'"') and last_rows[-1, -1]:
            return
        width = max(index for index, name in enumerate(self.names, 1) if name.strip() or index == 1)
        column = last_rows[str(width - 1)].fill_null("").str.strip_chars()
        cell = column[-1]
        decimals = column.str.extract(r"^[+-]?[0-9]+[.,]?([0-9]*)$").str.len_bytes()
        outside_quotes = re.sub(rb'"[^"]*"', b"", self._unterminated_line)
        if outside_quotes.count(self._separator.encode()) < width - 1 and b'"' not in outside_quotes:
            cause = "it is short of cells"
        elif _is_below_all(decimals, _MIN_ROWS_FOR_DECIMALS):
            cause = f"{quote(cell)} has fewer decimals than the cells above it"
        elif _is_below_all(column.str.len_chars(), _MIN_ROWS_FOR_LENGTH):
            cause = f"{quote(cell)} is shorter than the cells above it"
        else:
            return
        raise InputError(
            f"{self._text.address}, row {last_rows[ROW][-1]} looks cut off: {cause}, and no line end follows; "
            "copy the file again, or if it is whole, end it with a line break"
        )


def _is_below_all(sizes: pl.Series, min_others: int) -> bool:
    """Whether the last size is less than all the others, of which there are at least `min_others`."""
    others = sizes[:-1].drop_nulls()
    return sizes[-1] is not None and len(others) >= min_others and bool((others > sizes[-1]).all())


def _lines(block: bytes) -> list[str]:
    return [line.decode() for line in split_lines(block)]
