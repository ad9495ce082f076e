"""A log's events, kept on disk from one refresh to the next, so that a refresh reads only the files that changed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from uuid import uuid4

import polars as pl
from pydantic import BaseModel, ValidationError

from clickscore.cpus import prefetch
from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore.history.events import EventReader, end_of_log, event_columns, keyed_events
from clickscore.history.layout import HistoryLayout
from clickscore.history.spool import in_batches
from clickscore.history_schema import HistoryTable
from clickscore.progress import progress
from clickscore.tables.files import locate
from clickscore.tables.reader import TableFile, TextPosition
from clickscore.work import digest

_INDEX_FILE = "index.json"


class _CachedFile(BaseModel):
    """One file of the log, as it was last read."""

    stamp: str  # of the file
    tables_stamp: str  # of the entity tables that its keys were joined from
    read_until: TextPosition | None  # for plain text, from where rows that were appended can be read alone
    batches: list[str]  # the names of its events' files


class _Index(BaseModel):
    """What the cache's folder holds."""

    definition: str = ""  # of all that decides what a file's events are
    token: str = ""  # in the markers of the tables that were written from these events
    end: int = 0
    files: dict[str, _CachedFile] = {}  # by identity, in the log's order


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
        self._new.end = end_of_log(self._batches(["time"]))
        self.num_rows = sum(map(len, self._batches(["click"])))

    def _read_index(self, definition: str) -> _Index:
        """Return the last refresh's index, or an empty one unless all of its events are there and still hold."""
        with suppress(OSError, ValidationError, pl.exceptions.PolarsError):
            index = _Index.model_validate_json((self._folder / _INDEX_FILE).read_bytes())
            common = [file.identity for file in self._files if file.identity in index.files]
            is_in_order = common == list(
                filter(set(common).__contains__, index.files)
            )  # it decides between equal times
            for name in (name for file in index.files.values() for name in file.batches):
                pl.read_ipc_schema(self._folder / name)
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

    def _save(self, file: TableFile) -> list[str]:
        names = []
        for batch in in_batches(prefetch(self._reader.impressions(file, self._data))):
            names.append(f"{uuid4().hex}.arrow")
            batch.write_ipc(self._folder / names[-1])
            self._advance(len(batch))
        return names

    @property
    def tokens(self) -> tuple[str, str]:
        """What stands for the last refresh's events, and for these."""
        return self._last.token, self._new.token

    @property
    def end(self) -> int:
        """The time just after the last event."""
        return self._new.end

    def batches(self, table: HistoryTable) -> Iterator[pl.DataFrame]:
        """Yield all events, in the log's order, with the columns that a table needs."""
        return self._batches(event_columns(table))

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        return in_batches(self._load(name, columns) for file in self._new.files.values() for name in file.batches)

    def _load(self, name: str, columns: list[str] | None = None) -> pl.DataFrame:
        return pl.read_ipc(self._folder / name, columns=columns)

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
            if windows := list(filter(None, table.all_windows_us)):
                was_passed = pl.any_horizontal(
                    pl.col("time").is_between(ends[0] - window, ends[1] - window, "left") for window in windows
                )
                keys += [keyed_events(batch.filter(was_passed), table)["key"].unique() for batch in self.batches(table)]
        return {table: pl.concat(keys).unique() for table, keys in found.items()}

    def _changed_events(self) -> Iterator[pl.DataFrame]:
        """Yield the old and the new events at each place in a file where the two differ."""
        for identity in self._last.files | self._new.files:
            versions = (
                index.files[identity].batches if identity in index.files else [] for index in (self._last, self._new)
            )
            for names in zip_longest(*versions):
                if names[0] == names[1]:
                    continue
                batches = list(map(self._load, filter(None, names)))
                shared = min(map(len, batches)) if all(names) else 0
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
        kept = {name for file in index.files.values() for name in file.batches}
        for path in self._folder.glob("*.arrow"):
            if path.name not in kept:
                path.unlink()
