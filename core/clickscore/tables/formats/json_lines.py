"""JSON Lines: one object a line. A name that a line lacks is missing there."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import msgspec
import polars as pl
from pydantic_core import from_json

from clickscore.errors import InputError
from clickscore.tables.dtypes import series_of
from clickscore.tables.formats.base import ROW, FormatReader
from clickscore.tables.formats.text import TextFile, split_lines
from clickscore.values.names import NameIndex, folded

BLOCK_BYTES = 2**23  # as Python's objects, a block takes about ten times this
_LINES_READ_FOR_NAMES = 100

_decode_object = msgspec.json.Decoder(dict).decode


def looks_like_json(head: bytes) -> bool:
    return bool(re.match(rb'\s*(\[\s*)?\{\s*("(?:[^"\\]|\\.)*"\s*:|\})', head))


class JsonLinesReader(FormatReader):
    """`names` are those of the first lines, and the `expected` ones wherever they first appear; with None, all."""

    def __init__(self, text: TextFile, expected: Collection[str] | None) -> None:
        super().__init__()
        self._text = text
        self.names = self._names_in(text.first_lines(_LINES_READ_FOR_NAMES), 1)
        if expected is None or self._absent(expected):
            for first, block, lines in self._blocks():
                if expected is None or not self.names or self._may_hold(block, self._absent(expected)):
                    self.names = list(dict.fromkeys(self.names + self._names_in(lines, first)))

    def _absent(self, expected: Collection[str]) -> list[str]:
        found = set(NameIndex(self.names).folded)
        return [name for name in NameIndex(expected).folded if name not in found]

    @staticmethod
    def _may_hold(block: bytes, names: list[str]) -> bool:
        """A search of the bytes, at a small part of the cost of parsing them."""
        if not names or not all(name.isascii() and json.dumps(name)[1:-1] == name for name in names):
            return bool(names)
        pattern = f'(?i-u)" *({"|".join(map(pl.escape_regex, names))}) *"\\s*:'
        return bool(pl.Series([block.decode()]).str.contains(pattern)[0])

    def _names_in(self, lines: list[bytes], first: int) -> list[str]:
        return list({name: None for row in self._objects(lines, first).values() for name in row})

    def _blocks(self) -> Iterator[tuple[int, bytes, list[bytes]]]:
        """Each block, between its first line's number and its lines."""
        first = 1
        for block in self._text.blocks(BLOCK_BYTES):
            yield first, block, (lines := split_lines(block))
            first += len(lines)

    def _objects(self, lines: list[bytes], first: int) -> dict[int, dict[str, Any]]:
        """By line number."""
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return dict(enumerate(map(_decode_object, lines), first))
        return {number: self._object(line, number) for number, line in enumerate(lines, first) if not line.isspace()}

    def _object(self, line: bytes, number: int) -> dict[str, Any]:
        """Also reads NaN, which Python writes although it is not JSON."""
        with suppress(ValueError):
            if isinstance(row := from_json(line.decode().removeprefix("\ufeff")), dict):
                return row
        line.decode()  # names that cause, if it is the one
        cut = "; the file may be cut off" if line.startswith(b"{") and not line.endswith(b"\n") else ""
        raise InputError(f"{self._text.address}, row {number}: expected one JSON object on each line{cut}")

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for first, _, lines in self._blocks():
            rows = self._objects(lines, first)
            values = {name: list(map(dict.get, rows.values(), repeat(name))) for name in names}
            if incomplete := [name for name in names if None in values[name]]:
                spellings = NameIndex(set[str]().union(*rows.values())).folded  # some lines may write Price for price
                for name in incomplete:
                    for other in set(spellings.get(folded(name), ())).difference(names):
                        values[name] = [
                            row.get(name, row.get(other, own))
                            for row, own in zip(rows.values(), values[name], strict=True)
                        ]
            columns = {name: series_of(own) for name, own in values.items()}
            yield pl.DataFrame({ROW: pl.Series(list(rows), dtype=pl.Int64), **columns})
