"""Read Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from clickscore.tables.formats.base import ROW, FormatReader, chunk_rows

_CHUNKS_PER_SLICE = 16  # more take more memory; fewer decode a large row group more often
_ROWS_READ_FOR_SIZE = 1000  # more find a vector that is mostly missing; fewer start to read sooner


class ParquetReader(FormatReader):
    """Reads a Parquet file, in bounded memory."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._rows = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self._dtypes = self._rows.collect_schema()
        self.names = self._dtypes.names()

    def _cells_per_row(self, name: str) -> int:
        """Count a column as one cell, unless it holds vectors. Then its first rows give their size."""
        dtype = self._dtypes[name]
        if not (isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float()):
            return 1
        first = self._rows.select(pl.nth(self.names.index(name))).head(_ROWS_READ_FOR_SIZE).collect().to_series()
        return int(first.cast(pl.List(dtype.inner)).list.len().fill_null(1).to_numpy().max(initial=1))

    def frames(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Yield chunks. Polars decodes far ahead of a slow consumer, so it is given one slice of the file at a time."""
        size = chunk_rows(sum(map(self._cells_per_row, names)))
        num_rows = self._rows.select(pl.len()).collect().item()
        columns = [pl.nth(1 + self.names.index(name)) for name in names]
        for start in range(0, num_rows, size * _CHUNKS_PER_SLICE):
            rows = self._rows.slice(start, size * _CHUNKS_PER_SLICE).with_row_index(ROW, 1 + start)
            yield from rows.select(*columns, ROW).collect_batches(chunk_size=size)
