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
    names: list[str]

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # rows that the latest pass left out, by the reason

    @abstractmethod
    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """The named columns and ROW, a chunk at a time."""

    def advice(self) -> str:
        """A clause for the error about a column that is not there."""
        return ""


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, _CHUNK_CELLS // max(columns, 1)))


class ParquetReader(FormatReader):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self.names = self._rows.collect_schema().names()

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Polars decodes far ahead of a slow reader, so it is given one slice at a time."""
        size, count = chunk_rows(len(names)), self._rows.select(pl.len()).collect().item()
        columns = [pl.nth(1 + self.names.index(name)) for name in names]
        for start in range(0, count, size * _CHUNKS_PER_SLICE):
            rows = self._rows.slice(start, size * _CHUNKS_PER_SLICE).with_row_index(ROW, 1 + start)
            yield from rows.select(*columns, ROW).collect_batches(chunk_size=size)
