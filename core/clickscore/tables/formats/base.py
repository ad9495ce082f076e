"""What every file format gives the table reader, and Parquet, which needs little more."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

CHUNK_ROWS = 131_072
ROW = "\0row"  # the row number's name in a frame; no user's column has it

_CHUNK_CELLS = 2**23  # bounds a chunk of a wide table; smaller chunks cost more calls
_CHUNKS_PER_SLICE = 16  # of Parquet; more take more memory, and fewer decode a large row group more often


class FormatReader(ABC):
    """Reads one file in one format. `names` are its columns, as the file spells them."""

    names: list[str]

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # rows that the latest pass left out, by the reason

    @abstractmethod
    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield the named columns and ROW, a chunk at a time. Each call reads the file from its start."""

    def advice(self) -> str:
        """Return a clause to add to the error about a missing column, or ""."""
        return ""


def chunk_rows(num_columns: int) -> int:
    """Return the number of rows in a chunk of so many columns."""
    return max(1, min(CHUNK_ROWS, _CHUNK_CELLS // max(num_columns, 1)))


class ParquetReader(FormatReader):
    """Reads a Parquet file, in bounded memory."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self.names = self._rows.collect_schema().names()

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield chunks. Polars decodes far ahead of a slow consumer, so it is given one slice of the file at a time."""
        size, num_rows = chunk_rows(len(names)), self._rows.select(pl.len()).collect().item()
        columns = [pl.nth(1 + self.names.index(name)) for name in names]
        for start in range(0, num_rows, size * _CHUNKS_PER_SLICE):
            rows = self._rows.slice(start, size * _CHUNKS_PER_SLICE).with_row_index(ROW, 1 + start)
            yield from rows.select(*columns, ROW).collect_batches(chunk_size=size)
