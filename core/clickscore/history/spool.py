"""Data frames that wait on disk, so that memory does not grow with the log."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock

import polars as pl

from clickscore.cpus import parallel_map

# Rows that are handled together, as a batch or as a partition. More make fewer, larger pieces on disk; fewer take less
# memory, and fit the CPU's cache better.
BATCH_ROWS = 2**20


class Spool:
    """Frames in one temporary file in `folder`, filed under labels. Any thread may use it.

    The file has no name, so it goes with the process even if that is killed.
    """

    def __init__(self, folder: Path | None) -> None:
        self._file = TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: dict[Hashable, list[tuple[int, int]]] = {}  # by label, each frame's size and offset
        self._size = 0
        self._lock = Lock()

    def add(self, label: Hashable, frame: pl.DataFrame) -> None:
        frame.write_ipc(buffer := BytesIO())
        content = buffer.getbuffer()
        with self._lock:
            self._spans.setdefault(label, []).append((len(content), self._size))
            self._size += len(content)
            while content:
                content = content[self._file.write(content) :]

    def frames(self, label: Hashable, columns: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """Read a label's frames, in the order added, with all their columns or only some."""
        return (
            pl.read_ipc(os.pread(self._file.fileno(), *span), columns=columns) for span in self._spans.get(label, ())
        )


def in_batches(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Cut the same rows into frames of exactly `BATCH_ROWS`, but for the last."""
    pending: list[pl.DataFrame] = []
    num_pending = 0
    for frame in frames:
        pending.append(frame)
        num_pending += len(frame)
        while num_pending >= BATCH_ROWS:
            rows = pl.concat(pending)
            yield rows.head(BATCH_ROWS).rechunk()
            pending, num_pending = [rows.slice(BATCH_ROWS)], num_pending - BATCH_ROWS
    if num_pending:
        yield pl.concat(pending, rechunk=True)


class Partitions:
    """Frames with a column `key`, regrouped on disk so that all of a key's rows are in one partition, in their order.

    `max_rows` sets how many partitions there are. One is larger than a batch only by the rows of its commonest keys.
    """

    def __init__(self, frames: Iterable[pl.DataFrame], max_rows: int, folder: Path | None) -> None:
        self._spool = Spool(folder)
        bits = (max(max_rows - 1, 0) // BATCH_ROWS).bit_length()
        self._sizes: Counter[int] = Counter()
        for batch in in_batches(frames):
            # By the key's top bits, so that sorted partitions are in the order of their keys.
            numbered = batch.with_columns(partition=pl.col("key") // 2 ** (64 - max(bits, 2)) if bits else 0)
            for (number,), rows in numbered.partition_by("partition", as_dict=True, include_key=False).items():
                self._spool.add(number, rows)
                self._sizes[number] += len(rows)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self._read, sorted(self._sizes))

    def for_each(self, work: Callable[[pl.DataFrame], None]) -> None:
        """Call `work` with each partition: on several threads, and then with the large ones in turn."""
        large = [number for number, size in self._sizes.items() if size > 2 * BATCH_ROWS]
        parallel_map(lambda number: work(self._read(number)), self._sizes.keys() - large)
        for number in large:
            work(self._read(number))

    def _read(self, number: int) -> pl.DataFrame:
        return pl.concat(self._spool.frames(number), rechunk=True)
