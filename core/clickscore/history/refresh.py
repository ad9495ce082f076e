"""`clickscore features refresh`: bring the stored history up to date with an experiment's log.

Each table's marker holds a token for the events that it was written from. If those are the cached ones, only the keys
whose events have changed are computed again. Otherwise all are. Either way, a record is written only if it differs.
"""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import polars as pl

from clickscore.errors import InputError
from clickscore.experiment.file import read_sections
from clickscore.experiment.settings import ExperimentData, resolve_patterns
from clickscore.history.changes import EventCache
from clickscore.history.layout import HistoryLayout
from clickscore.history.records import Marker, compute_records
from clickscore.memory import reuse_freed_memory
from clickscore.progress import progress, say
from clickscore.tables.reader import describe_skipped, open_table
from clickscore.values.times import SECOND, to_datetime
from clickscore.work import digest, work_root

_TRAINING_SECTIONS = ("model", "training", "serving")  # history does not depend on them, and only training reads them
_RECORDS_PER_STEP = 20_000  # compared and written together; more need fewer round trips, and fewer take less memory


class HistoryWriter(Protocol):
    """Where a refresh writes. A table is known by its name, and a key is a 64-bit integer."""

    @property
    def address(self) -> str:
        """What tells this destination from others. It is only hashed."""

    def read_marker(self, table: str) -> Marker | None: ...

    def write_marker(self, table: str, marker: Marker) -> None:
        """Write a table's marker. With that the table counts as loaded, and all its records must be readable."""

    def stored_keys(self, tables: Sequence[str]) -> dict[str, pl.Series]:
        """List the keys that have a record, by table."""

    def read(self, table: str, keys: list[int]) -> list[bytes | None]: ...

    def write(self, table: str, records: dict[int, bytes], deleted: list[int]) -> None:
        """Store some keys' records, and delete others'."""


def refresh(config: Path, overrides: Sequence[str], writer: HistoryWriter, work: Path | None, full: bool) -> str:
    """Refresh the history of an experiment file, and return a summary to print. `full` compares every record."""
    sections = {key: value for key, value in read_sections(config, overrides).items() if key not in _TRAINING_SECTIONS}
    experiment = ExperimentData.parse(sections, str(config))
    schema, data = experiment.features, experiment.data
    if not schema.history:
        raise InputError(f"{config} has no history feature: none has type impressions, click_rate or clicked")
    layout = HistoryLayout(schema)
    patterns = resolve_patterns([*data.train, *(data.valid or ()), *(data.test or ())], config.parent)
    with _locked(work_root(work) / f"history-{experiment.name}-{digest(writer.address)}") as folder:
        files = open_table(patterns, [data.label, *filter(None, [data.time]), *schema.column_sides], data.columns)
        cache = EventCache(layout, data, files, experiment.tables(config.parent), folder)
        last_token, token = cache.tokens
        markers = {table: writer.read_marker(table.name) for table in layout.tables}
        current = [table for table, marker in markers.items() if marker and marker.token == last_token and not full]
        changed_keys = cache.changed_keys(current)
        stored_keys = writer.stored_keys([table.name for table in layout.tables if table not in current])
        num_written = num_records = 0
        with progress("refreshing") as advance, reuse_freed_memory():
            for tables in layout.table_groups:
                updates = {
                    table: _TableUpdate(writer, table.name, markers[table], token, stored_keys.get(table.name))
                    for table in tables
                }
                keys = {table: changed_keys.get(table) for table in tables}
                if any(some is None or len(some) for some in keys.values()):
                    for table, records in compute_records(
                        keys, cache.batches(tables), cache.num_rows, cache.end, folder
                    ):
                        updates[table].write(records)
                        advance(len(records))
                for table, update in updates.items():
                    update.finish(changed_keys[table] if table in current else stored_keys[table.name], cache.end)
                    num_written, num_records = num_written + update.num_written, num_records + update.num_records
        cache.commit()
    for line in describe_skipped(files):
        say(line)
    return (
        f"refreshed {len(schema.history.features)} history features of {experiment.name} from {cache.num_rows:,} rows, "
        f"up to {to_datetime(cache.end - 1):%Y-%m-%d %H:%M:%S} UTC: {num_written:,} records changed, of {num_records:,}"
    )


class _TableUpdate:
    """Writes one table's records where they differ. `stored_keys` are all that it has, if all are to be compared.

    While it runs, the marker's token matches no cache. So after an interruption, or if another machine's refresh ran
    at the same time, the next refresh compares every record.
    """

    def __init__(
        self, writer: HistoryWriter, table: str, marker: Marker | None, token: str, stored_keys: pl.Series | None
    ) -> None:
        self._writer, self._table, self._token = writer, table, token
        self._is_empty = stored_keys is not None and stored_keys.is_empty()
        self._computed_keys = [pl.Series(dtype=pl.Int64)]
        self.num_written = 0
        self.num_records = len(stored_keys) if stored_keys is not None else marker.records if marker else 0
        self._was_alone = writer.read_marker(table) == marker
        self._unfinished = marker and marker.model_copy(update={"token": f"unfinished {token}"})
        if self._unfinished:
            writer.write_marker(table, self._unfinished)

    def write(self, records: pl.DataFrame) -> None:
        """Write a frame of `key` and `record`, in which a null record deletes its key."""
        self._computed_keys.append(records["key"])
        for part in records.with_columns(pl.col("record").cast(pl.Binary)).iter_slices(_RECORDS_PER_STEP):
            stored = [None] * len(part) if self._is_empty else self._writer.read(self._table, part["key"].to_list())
            changed = part.filter(part["record"].ne_missing(pl.Series(stored, dtype=pl.Binary)))
            if len(changed):
                deleted = changed["key"].filter(changed["record"].is_null()).to_list()
                self._writer.write(self._table, dict(changed.drop_nulls().iter_rows()), deleted)
            self.num_written += len(changed)
            self.num_records += stored.count(None) - part["record"].null_count()

    def finish(self, candidates: pl.Series, end: int) -> None:
        """Delete the records of those `candidates` for which none was computed, and write the marker."""
        gone = candidates.filter(~candidates.is_in(pl.concat(self._computed_keys).implode()))
        self.write(pl.DataFrame({"key": gone}).with_columns(record=None))
        was_alone = self._was_alone and self._writer.read_marker(self._table) == self._unfinished
        marker = Marker(
            refreshed=time.time(),
            last_impression=(end - 1) / SECOND,
            records=self.num_records,
            may_be_empty=not self.num_records,
            token=self._token if was_alone else "interleaved",
        )
        self._writer.write_marker(self._table, marker)


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """Create a private folder, and wait until no other refresh has it."""
    folder.mkdir(exist_ok=True, mode=0o700)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
