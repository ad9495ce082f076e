"""A log's events, kept on disk from one refresh to the next, so that a refresh reads only the files that changed."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, zip_longest
from pathlib import Path
from uuid import uuid4

import polars as pl
from pydantic import BaseModel, ValidationError

from clickscore.cpus import prefetch
from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore.history.events import EventReader, end_of_log, event_columns, keyed_events
from clickscore.history.layout import HistoryLayout
from clickscore.history.spool import BATCH_ROWS, in_batches
from clickscore.history_schema import HistoryTable
from clickscore.progress import progress
from clickscore.tables.files import locate
from clickscore.tables.reader import TableFile, TextPosition
from clickscore.values.times import SECOND
from clickscore.work import digest

_INDEX_FILE = "index.json"


class _Batch(BaseModel):
    """One file of events. Its range of times spares reading it where they do not matter."""

    name: str
    num_rows: int
    first_time: int
    last_time: int


class _CachedFile(BaseModel):
    """One file of the log, as it was last read."""

    stamp: str  # of the file
    tables_stamp: str  # of the entity tables that its keys were joined from
    read_until: TextPosition | None  # for plain text, from where rows that were appended can be read alone
    batches: list[_Batch]


class _Index(BaseModel):
    """What the cache's folder holds."""

    definition: str = ""  # of all that decides what a file's events are
    token: str = ""  # in the markers of the tables that were written from these events
    end: int = 0
    files: dict[str, _CachedFile] = {}  # by identity, in the log's order

    @property
    def batches(self) -> list[_Batch]:
        return [batch for file in self.files.values() for batch in file.batches]


class EventCache:
    """A log's events in `folder`, which the caller has locked. Construction brings them up to date.

    Until `commit`, the folder keeps the last refresh's events too, so an interruption loses nothing.
    """

    def __init__(
        self,
        layout: HistoryLayout,
        data: DataConfig,
        files: Sequence[TableFile],
        tables: Mapping[str, list[str]],
        folder: Path,
    ) -> None:
        self._layout, self._data, self._files, self._folder = layout, data, files, folder
        schema, columns = layout.schema, [*layout.key_columns, *layout.listed_columns]
        entities = {
            entity: schema.entities[entity] for name in columns for entity in sorted(schema.entities_behind(name))
        }
        self._tables = {entity: tables[entity] for entity in entities if entity in tables}
        self._tables_stamp = digest([file.stamp for patterns in self._tables.values() for file in locate(patterns)])
        settings = data.model_dump(exclude={"train", "valid", "test"})
        definition = digest([table.name for table in layout.tables], settings, entities, schema.time_format)
        self._last = self._read_index(definition)
        self._delete_all_but(self._last)  # what a failed refresh has left
        with progress("reading for history") as self._advance:
            cached = {file.identity: self._update(file) for file in files}
        self._new = _Index(definition=definition, token=uuid4().hex, files=cached)
        self.num_rows = sum(batch.num_rows for batch in self._new.batches)
        latest = min(max((batch.last_time for batch in self._new.batches), default=0), round(time.time() * SECOND))
        self._new.end = end_of_log(self._batches(["time"], since=latest), self.num_rows)

    def _read_index(self, definition: str) -> _Index:
        """Return the last refresh's index, or an empty one unless all of its events are there and still hold."""
        with suppress(OSError, ValidationError, pl.exceptions.PolarsError):
            index = _Index.model_validate_json((self._folder / _INDEX_FILE).read_bytes())
            common = [file.identity for file in self._files if file.identity in index.files]
            # The files' order decides between rows with equal times.
            is_in_order = common == list(filter(set(common).__contains__, index.files))
            for batch in index.batches:
                pl.read_ipc_schema(self._folder / batch.name)
            if index.definition == definition and is_in_order:
                return index
        return _Index()

    @cached_property
    def _reader(self) -> EventReader:
        return EventReader(self._layout, self._files, self._tables)

    def _update(self, file: TableFile) -> _CachedFile:
        """Read what is new of a file: nothing, its end, or all of it."""
        last = self._last.files.get(file.identity)
        if last and last.tables_stamp != self._tables_stamp:
            last = None
        if last and last.stamp == file.stamp:
            return last
        batches = None
        if last and last.read_until and (appended := file.rows_after(last.read_until)):
            with suppress(InputError):  # only a reading from the start can name the bad row
                batches = last.batches + self._save(appended)
        if batches is None:
            batches = self._save(file)
        return _CachedFile(
            stamp=file.stamp, tables_stamp=self._tables_stamp, read_until=file.end_position(), batches=batches
        )

    def _save(self, file: TableFile) -> list[_Batch]:
        saved = []
        for events in in_batches(prefetch(self._reader.impressions(file, self._data))):
            name, times = f"{uuid4().hex}.arrow", events["time"].to_numpy()
            events.write_ipc(self._folder / name)
            saved.append(_Batch(name=name, num_rows=len(times), first_time=times.min(), last_time=times.max()))
            self._advance(len(times))
        return saved

    @property
    def tokens(self) -> tuple[str, str]:
        """What stands for the last refresh's events, and for these."""
        return self._last.token, self._new.token

    @property
    def end(self) -> int:
        """The time just after the last event."""
        return self._new.end

    def batches(self, tables: Sequence[HistoryTable]) -> Iterator[pl.DataFrame]:
        """Yield the events that some tables' records are computed from, in the log's order.

        If all that they have is in windows, older events count for nothing but the size of a map.
        """
        windows = [window for table in tables for window in (table.all_windows_us if not table.map_keys else [0])]
        return self._batches(event_columns(*tables), since=self.end - max(windows) if all(windows) else -math.inf)

    def _batches(self, columns: list[str], since: float, until: float = math.inf) -> Iterator[pl.DataFrame]:
        """Yield some columns of the batches that have an event from `since` to `until`, small ones together."""
        wanted = [batch for batch in self._new.batches if batch.last_time >= since and batch.first_time <= until]
        for is_small, run in groupby(wanted, lambda batch: batch.num_rows < BATCH_ROWS // 2):
            frames = (self._load(batch, columns) for batch in run)
            yield from in_batches(frames) if is_small else frames

    def _load(self, batch: _Batch, columns: list[str] | None = None) -> pl.DataFrame:
        return pl.read_ipc(self._folder / batch.name, columns=columns)

    def changed_keys(self, tables: Sequence[HistoryTable]) -> dict[HistoryTable, pl.Series]:
        """Find each table's keys whose records may differ from the last refresh's.

        They are those of the events that came, went or changed, and of those that a window has moved past.
        """
        found: dict[HistoryTable, list[pl.Series]] = {table: [pl.Series(dtype=pl.Int64)] for table in tables}
        for events in self._changed_events() if tables else ():
            for table, keys in found.items():
                keys.append(keyed_events(events, table)["key"].unique())
        ends = sorted([self._last.end, self.end])
        for table, keys in found.items() if ends[0] < ends[1] else ():
            for window in filter(None, table.all_windows_us):
                since, until = ends[0] - window, ends[1] - window
                for events in self._batches(event_columns(table), since, until):
                    passed = events.filter(pl.col("time").is_between(since, until, "left"))
                    keys.append(keyed_events(passed, table)["key"].unique())
        return {table: pl.concat(keys).unique() for table, keys in found.items()}

    def _changed_events(self) -> Iterator[pl.DataFrame]:
        """Yield the old and the new events at each place in a file where the two differ."""
        for identity in self._last.files | self._new.files:
            versions = (
                index.files[identity].batches if identity in index.files else [] for index in (self._last, self._new)
            )
            for pair in zip_longest(*versions):
                if pair[0] == pair[1]:
                    continue
                batches = list(map(self._load, filter(None, pair)))
                shared = min(map(len, batches)) if all(pair) else 0
                pairs = zip(batches[0].head(shared), batches[-1].head(shared), strict=True)
                differs = pl.select(pl.any_horizontal(old.ne_missing(new) for old, new in pairs)).to_series()
                for batch in batches:
                    yield pl.concat([batch.head(shared).filter(differs), batch.slice(shared)])

    def commit(self) -> None:
        """Make these events the last refresh's, and delete all others."""
        (partial := self._folder / f"{_INDEX_FILE}.partial").write_text(self._new.model_dump_json(), encoding="utf-8")
        partial.replace(self._folder / _INDEX_FILE)
        self._delete_all_but(self._new)

    def _delete_all_but(self, index: _Index) -> None:
        kept = {batch.name for batch in index.batches}
        for path in self._folder.glob("*.arrow"):
            if path.name not in kept:
                path.unlink()
