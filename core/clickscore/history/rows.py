"""History features for each row of some files, as of that row's time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.cpus import prefetch
from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore.history.as_of import AsOfIndex
from clickscore.history.events import EventReader, end_of_log, event_columns, keyed_events, slices
from clickscore.history.layout import HistoryLayout
from clickscore.history.spool import BATCH_ROWS, Partitions, Spool, in_batches
from clickscore.history_schema import HistoryTable
from clickscore.memory import reuse_freed_memory
from clickscore.progress import progress
from clickscore.schema import Schema
from clickscore.tables.reader import TableFile, TableSource
from clickscore.values.chunks import Chunk
from clickscore.work import work_root


class EventLog:
    """Events on disk in `folder`, numbered in the order added."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.num_rows = folder, 0
        self._spool = Spool(folder)

    def extend(self, files: Mapping[str, Iterable[pl.DataFrame]]) -> dict[str, range]:
        """Add each file's events, and return their numbers, by the file's identity."""
        numbers: dict[str, range] = {}

        def numbered() -> Iterator[pl.DataFrame]:
            for identity, frames in files.items():
                first = self.num_rows
                for frame in frames:
                    yield frame.with_row_index("row", self.num_rows)
                    self.num_rows += len(frame)
                    advance(len(frame))
                numbers[identity] = range(first, self.num_rows)

        with progress("reading for history") as advance:
            for batch in in_batches(prefetch(numbered())):
                self._spool.add(None, batch)
        return numbers

    def batches(self, *tables: HistoryTable) -> Iterator[pl.DataFrame]:
        """Yield the events, with their `row` and the columns that these tables need."""
        return self._spool.frames(None, ["row", *event_columns(*tables)])


class RowHistory:
    """Each table's counts and lists for the events from `first_row` on. Construction computes them, onto disk.

    They do not depend on the prior, so any layout with the same tables and delay can read them. In memory it keeps
    only four bytes for each click that is listed.
    """

    def __init__(self, layout: HistoryLayout, events: EventLog, first_row: int = 0) -> None:
        self._tables, self._delay_us, self._first_row = layout.tables, layout.history.delay_us, first_row
        self._num_rows = events.num_rows
        self._values = Spool(events.folder)  # by table and batch
        self._clicks: dict[tuple[HistoryTable, str], pl.Series] = {}  # by table and listed column
        self._lock = Lock()
        self._cached: tuple[HistoryLayout, int, pl.DataFrame] = layout, -1, pl.DataFrame()  # the batch last read
        for table in layout.tables:
            self._clicks |= {(table, listed.of): pl.Series(dtype=pl.Categorical) for listed in table.lists}
        with progress("history", len(layout.table_groups) * events.num_rows) as advance, reuse_freed_memory():
            for tables in layout.table_groups:
                self._compute(tables, events)
                advance(events.num_rows)
        self._clicks = {key: clicks.rechunk() for key, clicks in self._clicks.items()}

    def suits(self, layout: HistoryLayout) -> bool:
        """Whether it has all that another layout's features are computed from."""
        return layout.history.delay_us == self._delay_us and set(layout.tables) <= set(self._tables)

    def _compute(self, tables: list[HistoryTable], events: EventLog) -> None:
        def compute_all(partition: pl.DataFrame) -> None:
            for table in tables:
                self._compute_partition(table, AsOfIndex(table, partition))

        keyed = prefetch(keyed_events(batch, tables[0]) for batch in events.batches(*tables))
        Partitions(keyed, events.num_rows, events.folder).for_each(compute_all)

    def _compute_partition(self, table: HistoryTable, index: AsOfIndex) -> None:
        offset = 0  # of the partition's clicks among the table's
        with self._lock:
            for name, clicks in index.clicks.items():
                offset = len(self._clicks[table, name])
                self._clicks[table, name].append(clicks)
        for start in range(0, len(index.events), BATCH_ROWS):
            part = index.events.slice(start, BATCH_ROWS).select("row", "time").with_row_index("index", start)
            part = part.filter(pl.col("row") >= self._first_row)
            values = pl.DataFrame(index.values(part["index"].to_numpy(), part["time"].to_numpy() - self._delay_us))
            values = values.with_columns(
                pl.col("^.* (start|end)$") + offset, part["row"] % BATCH_ROWS, batch=part["row"] // BATCH_ROWS
            )
            for (batch,), rows in values.partition_by("batch", as_dict=True, include_key=False).items():
                self._values.add((table, batch), rows)

    def _read_batch(self, table: HistoryTable, batch: int) -> dict[str, NDArray[np.float64]]:
        """Return a table's values for each of a batch's rows. Counts are summed over a list, and NaN without a key."""
        names = table.count_fields + [f"{name} {bound}" for name in table.list_fields for bound in ("start", "end")]
        frames = list(self._values.frames((table, batch)))
        found = pl.concat(frames) if frames else pl.DataFrame(schema=dict.fromkeys(["row", *names], pl.UInt32))
        rows, size = found["row"].to_numpy().astype(np.intp), min(BATCH_ROWS, self._num_rows - batch * BATCH_ROWS)
        sums = {name: np.bincount(rows, found[name].to_numpy(), size).astype(np.float64, copy=False) for name in names}
        has_no_key = np.bincount(rows, minlength=size) == 0
        for name in table.count_fields:
            sums[name][has_no_key] = np.nan
        return sums

    def _features(self, layout: HistoryLayout, batch: int) -> pl.DataFrame:
        """Return a batch's features. A list is still its bounds, since all of a batch's lists would be large."""
        columns: dict[str, pl.Series] = {}
        for table, names in layout.features_by_table.items():
            values = self._read_batch(table, batch)
            for name in names:
                if layout.history.features[name].of:
                    field = table.list_fields[layout.list_index(name)]
                    bounds = {bound: values[f"{field} {bound}"].astype(np.int64) for bound in ("start", "end")}
                    columns[name] = pl.DataFrame(bounds).to_struct()
                else:
                    counts = [values[field] for field in table.count_fields]
                    columns[name] = pl.Series(layout.number(name, counts), nan_to_null=True)
        return pl.DataFrame(columns)

    def add_to(self, chunks: Iterable[Chunk], rows: range, layout: HistoryLayout) -> Iterator[Chunk]:
        """Add a column for each of a layout's features to the chunks of one file, whose events were `rows`."""
        start = rows.start
        for chunk in chunks:
            end = start + len(chunk)
            if end > rows.stop:
                raise InputError(f"{chunk.source} has changed while it was being read; use a finished file")
            parts = []
            for batch in range(start // BATCH_ROWS, (end - 1) // BATCH_ROWS + 1):
                cached = self._cached
                if cached[:2] != (layout, batch):
                    cached = self._cached = layout, batch, self._features(layout, batch)
                parts.append(cached[2][max(start - batch * BATCH_ROWS, 0) : end - batch * BATCH_ROWS])
            for column in pl.concat(parts, rechunk=True):
                if listed := layout.history.features[column.name].of:
                    clicks = self._clicks[layout.table_of[column.name], listed]
                    chunk.columns[column.name] = slices(clicks, *column.struct.unnest().to_numpy().T)
                else:
                    chunk.columns[column.name] = column
            yield chunk
            start = end


def with_history(
    chunks: Mapping[TableFile, Iterable[Chunk]],
    schema: Schema,
    data: DataConfig,
    log: Sequence[TableFile],
    tables: Mapping[str, TableSource],
) -> dict[TableFile, Iterator[Chunk]]:
    """Add history features to each file's chunks, counted from another `log`, which is written as `data` says.

    A row with no time gets the history as of the log's end, which is what a refresh stores.
    """
    layout, events = HistoryLayout(schema), EventLog(work_root())
    log_reader, reader = EventReader(layout, log, tables), EventReader(layout, list(chunks), tables, is_log=False)
    events.extend({file.identity: log_reader.impressions(file, data) for file in log})
    first_row, default_time = events.num_rows, end_of_log(events.batches(), events.num_rows) + layout.history.delay_us
    rows = events.extend({file.identity: reader.queries(file, default_time) for file in chunks})
    history = RowHistory(layout, events, first_row)
    return {file: history.add_to(file_chunks, rows[file.identity], layout) for file, file_chunks in chunks.items()}
