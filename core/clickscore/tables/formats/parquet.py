"""Read Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clickscore.tables.formats.base import ROW, FormatReader, chunk_rows

_CHUNKS_PER_SLICE = 16  # more take more memory; fewer decode a large row group more often


class ParquetReader(FormatReader):
    """Reads a Parquet file, in bounded memory."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self.names = self._rows.collect_schema().names()

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield chunks. Polars decodes far ahead of a slow consumer, so it is given one slice of the file at a time."""
        size = chunk_rows(len(names))
        num_rows = self._rows.select(pl.len()).collect().item()
        columns = [pl.nth(1 + self.names.index(name)) for name in names]
        for start in range(0, num_rows, size * _CHUNKS_PER_SLICE):
            rows = self._rows.slice(start, size * _CHUNKS_PER_SLICE).with_row_index(ROW, 1 + start)
            yield from rows.select(*columns, ROW).collect_batches(chunk_size=size)
