"""The interface between the table reader and each file format."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

import polars as pl

CHUNK_ROWS = 131_072  # more spread the fixed cost of each call; fewer take less memory
ROW = "\0row"  # the row number's name in a frame; no user's column has it

_CHUNK_CELLS = 2**23  # the same trade for a wide table, whose chunks have fewer rows


class FormatReader(ABC):
    """Reads one file in one format. `names` are its columns, as the file spells them."""

    names: list[str]

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # rows that the latest pass left out, by the reason

    @abstractmethod
    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield the named columns and ROW, a chunk at a time. Each call reads the file from its start."""

    def from_offset(self, offset: int) -> "FormatReader | None":
        """Return a reader of the rows from a byte offset on, or None if they cannot be read without those before."""
        return None

    def advice(self) -> str:
        """Return a clause to add to the error about a missing column, or ""."""
        return ""


def chunk_rows(num_columns: int) -> int:
    """Return the number of rows in a chunk of so many columns."""
    return max(1, min(CHUNK_ROWS, _CHUNK_CELLS // max(num_columns, 1)))
