"""Read JSON Lines: one object on each line. A name that a line lacks is a missing value there."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from itertools import repeat
from typing import Any

import msgspec
import polars as pl
from pydantic_core import from_json

from clickscore.errors import InputError
from clickscore.tables.dtypes import series_of
from clickscore.tables.formats.base import ROW, FormatReader
from clickscore.tables.formats.text import TextFile, split_lines
from clickscore.values.names import NameIndex, fold_name

BLOCK_BYTES = 2**23  # more mean fewer calls; fewer save memory, since a parsed block takes about ten times this
_LINES_READ_FOR_NAMES = 100  # more find rarer names without a search of the whole file; fewer open it sooner

_decode_object = msgspec.json.Decoder(dict).decode


def looks_like_json(head: bytes) -> bool:
    """Whether a file's first bytes start a JSON object, or an array of them."""
    return bool(re.match(rb'\s*(\[\s*)?\{\s*("(?:[^"\\]|\\.)*"\s*:|\})', head))


class JsonLinesReader(FormatReader):
    """Reads JSON Lines.

    `names` are those in the first lines, and the `expected` ones wherever they first appear. If `expected` is None, the
    whole file is read for its names.
    """

    def __init__(self, text: TextFile, expected: Collection[str] | None) -> None:
        super().__init__()
        self._text = text
        self.names = self._names_in(text.first_lines(_LINES_READ_FOR_NAMES), 1)
        if expected is None or self._absent(expected):
            for first_line, block, lines in self._blocks():
                if expected is None or not self.names or self._may_hold(block, self._absent(expected)):
                    self.names = list(dict.fromkeys(self.names + self._names_in(lines, first_line)))

    def from_offset(self, offset: int) -> FormatReader | None:
        if not (text := self._text.from_offset(offset)):
            return None
        rest = copy(self)
        rest._text = text
        return rest

    def _absent(self, expected: Collection[str]) -> list[str]:
        found = set(NameIndex(self.names).folded)
        return [name for name in NameIndex(expected).folded if name not in found]

    @staticmethod
    def _may_hold(block: bytes, names: list[str]) -> bool:
        """Whether a block may have any of these keys. Searching its bytes costs far less than parsing them."""
        if not names or not all(name.isascii() and json.dumps(name)[1:-1] == name for name in names):
            return bool(names)
        pattern = f'(?i-u)" *({"|".join(map(pl.escape_regex, names))}) *"\\s*:'
        return bool(pl.Series([block.decode()]).str.contains(pattern)[0])

    def _names_in(self, lines: list[bytes], first_line: int) -> list[str]:
        return list({name: None for row in self._objects(lines, first_line).values() for name in row})

    def _blocks(self) -> Iterator[tuple[int, bytes, list[bytes]]]:
        """Yield, for each block, its first line's number, its bytes and its lines."""
        first_line = 1
        for block in self._text.blocks(BLOCK_BYTES):
            lines = split_lines(block)
            yield first_line, block, lines
            first_line += len(lines)

    def _objects(self, lines: list[bytes], first_line: int) -> dict[int, dict[str, Any]]:
        """Parse lines into objects, by line number. Blank lines are left out."""
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return dict(enumerate(map(_decode_object, lines), first_line))
        return {
            number: self._object(line, number) for number, line in enumerate(lines, first_line) if not line.isspace()
        }

    def _object(self, line: bytes, number: int) -> dict[str, Any]:
        """Parse one line leniently. This also reads NaN, which Python writes although it is not JSON."""
        with suppress(ValueError):
            if isinstance(row := from_json(line.decode().removeprefix("\ufeff")), dict):
                return row
        line.decode()  # raises if the cause is that the line is not UTF-8
        cut = "; the file may be cut off" if line.startswith(b"{") and not line.endswith(b"\n") else ""
        raise InputError(f"{self._text.address}, row {number}: expected one JSON object on each line{cut}")

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for first_line, _, lines in self._blocks():
            rows = self._objects(lines, first_line)
            values = {name: list(map(dict.get, rows.values(), repeat(name))) for name in names}
            if incomplete := [name for name in names if None in values[name]]:
                spellings = NameIndex(set[str]().union(*rows.values())).folded  # some lines may write Price for price
                for name in incomplete:
                    for spelling in set(spellings.get(fold_name(name), ())).difference(names):
                        values[name] = [
                            row.get(name, row.get(spelling, column))
                            for row, column in zip(rows.values(), values[name], strict=True)
                        ]
            columns = {name: series_of(column) for name, column in values.items()}
            yield pl.DataFrame({ROW: pl.Series(list(rows), dtype=pl.Int64), **columns})
