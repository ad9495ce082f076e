"""Read a text file, perhaps compressed, as blocks of whole lines."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from copy import copy
from io import BytesIO
from typing import Any, Self

from clickscore.errors import InputError, TooLarge
from clickscore.tables.files import LocalFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_ROW_BYTES = 2**26  # more allow longer lines; fewer give up sooner on a file with no line ends
COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
DECOMPRESSION_ERRORS = (zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError)

_HEAD_BYTES = 2**16  # read to detect the format; more see past a longer first line, and fewer open a file sooner
_SIGNATURES = {".gz": rb"\x1f\x8b", ".bz2": rb"BZh[1-9](1AY|\x17rE)", ".xz": rb"\xfd7zXZ", ".zst": rb"\x28\xb5\x2f\xfd"}
# The first bytes of files that are not read, each with what to tell the user.
_NOT_TEXT = {
    rb"PK\x03\x04.*(xl/|\[Content_Types\]|mimetype)|\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar": "is a compressed archive; unpack it",
    rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x82SNAPPY|\x89LZO|\x1f\x9d|\x78[\x9c\xda]": (
        "is compressed in a way that is not read; use gzip, bzip2, xz or zstd"
    ),
    rb"PAR1": "is a compressed Parquet file; decompress it",
    rb"ORC[\x00-\x1f].*\0": "is an ORC file; save it as Parquet",
    rb"Obj\x01": "is an Avro file; save it as Parquet",
    rb"ARROW1|\xff\xff\xff\xff": "is an Arrow file; save it as Parquet",
    rb"SQLite format 3": "is a SQLite database; export the table as CSV or Parquet (--history takes the log)",
    rb"[^\n]*\0": "is not UTF-8 text; save it as UTF-8, without compression or with gzip, or as Parquet",
}


class TextFile:
    """A text file, perhaps compressed. Construction raises InputError for a format that is known not to be text.

    Compression is detected from the first bytes, since exporters often name a part without a suffix.
    """

    def __init__(self, file: LocalFile) -> None:
        self.address, self._path = file.address, file.path
        with file.path.open("rb") as raw:
            start = raw.read(8)
        self._open = next(
            (COMPRESSORS[suffix] for suffix, magic in _SIGNATURES.items() if re.match(magic, start)), open
        )
        with self._open(self._path, "rb") as content:
            self.head: bytes = content.read(_HEAD_BYTES).removeprefix(BOM_UTF8)
        for signature, cause in _NOT_TEXT.items():
            if re.match(signature, self.head, re.DOTALL):
                raise InputError(f"{self.address} {cause}")
        self._ends_lines_with_cr = bool(re.match(rb"[^\r\n]*\r++[^\n]", self.head))
        self._offset = 0

    def from_offset(self, offset: int) -> Self | None:
        """Return the file's text from a byte offset on. None unless it is uncompressed, and a line starts there."""
        with self._path.open("rb") as raw:
            raw.seek(max(offset - 1, 0))
            if self._open is not open or raw.read(1) != b"\n":
                return None
        rest = copy(self)
        rest._offset = offset
        return rest

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield blocks of about `size` bytes. Each ends with a line feed, except the last of a file that does not.

        Given the path, Polars would map the whole file, and all of it would count as this process's memory.
        """
        with self._open(self._path, "rb") as content:
            content.seek(self._offset)
            block = content.read(len(BOM_UTF8)).removeprefix(BOM_UTF8)
            while True:
                block += content.read(size)
                block = block.replace(b"\r", b"\n") if self._ends_lines_with_cr else block
                if not content.peek(1):
                    break
                if end := block.rfind(b"\n") + 1:
                    yield block[:end]
                    block = block[end:]
                elif len(block) > MAX_ROW_BYTES:
                    raise TooLarge(f"{self.address} has a line over the limit of {MAX_ROW_BYTES // 2**20} MiB")
            if block:
                yield block

    def first_lines(self, count: int) -> list[bytes]:
        """Return the first `count` lines, with their line ends."""
        lines: list[bytes] = []
        for block in self.blocks(_HEAD_BYTES):
            lines += split_lines(block)
            if len(lines) >= count:
                break
        return lines[:count]


def split_lines(block: bytes) -> list[bytes]:
    """Split a block at line feeds only. Each line keeps its own."""
    return BytesIO(block).readlines()
