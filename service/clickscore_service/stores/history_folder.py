"""History without Redis: the folder that `features refresh --out` writes and `serve --history` reads.

It holds one SQLite database in write-ahead mode, so servers read on during a refresh. Each history table is a table of
records by key. Each write also adds its keys to `changes`, which servers poll to keep their caches fresh.
"""

import asyncio
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
import polars as pl

from clickscore.errors import InputError, StoreDown
from clickscore.history.records import Marker
from clickscore.history_schema import REFRESH_COMMAND
from clickscore_service.observability import metrics
from clickscore_service.stores.base import FeatureStore, KeysByEntity, StoredByEntity, Watcher

_FILE = "history.sqlite"
_TABLES = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS markers (name TEXT PRIMARY KEY, marker BLOB);
    CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, name TEXT, keys TEXT);
"""
_CHANGES_KEPT = 200  # more let a server fall further behind before it must empty its caches; fewer take less disk
_POLL_SECONDS = 0.05  # less shows a refresh sooner, and wakes an idle server more often
_LOCK_SECONDS = 60  # that a refresh waits for another machine's or user's write
_KEYS_PER_YIELD = 500  # invalidated at a time; more finish sooner, and hold up requests for longer


def _read_records(database: sqlite3.Connection, table: str, keys: Sequence[int]) -> list[bytes | None]:
    query = f'SELECT key, record FROM "{table}" WHERE key IN (SELECT value FROM json_each(?))'
    return list(map(dict(database.execute(query, [msgspec.json.encode(keys).decode()])).get, keys))


def _read_markers(database: sqlite3.Connection) -> dict[str, bytes]:
    return dict(database.execute("SELECT name, marker FROM markers"))


def _open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0.1)


class FolderHistoryWriter:
    """A `HistoryWriter` on a folder. Get one from `open_folder_writer`."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database, self.address = database, str(folder.resolve())

    def read_marker(self, table: str) -> Marker | None:
        return Marker.parse(_read_markers(self._database).get(table))

    def write_marker(self, table: str, marker: Marker) -> None:
        with self._database:
            self._database.execute("REPLACE INTO markers VALUES (?, ?)", [table, marker.model_dump_json().encode()])

    def stored_keys(self, tables: Sequence[str]) -> dict[str, pl.Series]:
        keys = {}
        for table in tables:
            self._database.execute(f'CREATE TABLE IF NOT EXISTS "{table}" (key INTEGER PRIMARY KEY, record BLOB)')
            rows = self._database.execute(f'SELECT key FROM "{table}"')
            keys[table] = pl.Series(values=(key for (key,) in rows), dtype=pl.Int64)
        return keys

    def read(self, table: str, keys: list[int]) -> list[bytes | None]:
        return _read_records(self._database, table, keys)

    def write(self, table: str, records: dict[int, bytes], deleted: list[int]) -> None:
        with self._database as database:
            database.executemany(f'REPLACE INTO "{table}" VALUES (?, ?)', records.items())
            database.executemany(f'DELETE FROM "{table}" WHERE key = ?', zip(deleted))
            keys = msgspec.json.encode([*records, *deleted]).decode()
            change = database.execute("INSERT INTO changes (name, keys) VALUES (?, ?)", [table, keys])
            database.execute("DELETE FROM changes WHERE id <= ? - ?", [change.lastrowid, _CHANGES_KEPT])


@contextmanager
def open_folder_writer(folder: Path) -> Iterator[FolderHistoryWriter]:
    """Open a folder for a refresh, and create it if need be."""
    if folder.is_file():
        raise InputError(f"--out takes a folder, and {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # A writer that closes last deletes the write-ahead files, which a server with a read-only mount cannot make
        # again. So a reader stays open for longer.
        with (
            closing(sqlite3.connect(folder / _FILE, timeout=_LOCK_SECONDS)) as database,
            closing(_open_read_only(folder / _FILE)) as last_to_close,
            closing(database),
        ):
            database.executescript(_TABLES)
            _read_markers(last_to_close)
            yield FolderHistoryWriter(database, folder)
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error as error:
        raise InputError(f"{folder / _FILE} cannot be written: {error}") from None


class FolderHistoryStore(FeatureStore):
    """The history tables in a folder, which need not exist yet, and may be replaced while it is served.

    Reads block the event loop, since they are quicker than a hand-over to a thread while the file is in the page cache.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._database: sqlite3.Connection | None = None
        self._inode = self._last_change = 0
        self._loaded: Collection[str] = ()  # tables that are known to have a marker
        self._watchers: list[tuple[str, Watcher]] = []
        self._polling: asyncio.Task[None] | None = None

    def has(self, entity: str) -> bool:
        return True

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Yield the open database. A failure closes it, and raises StoreDown."""
        self._polling = self._polling or asyncio.create_task(self._poll())
        try:
            if not self._database:
                self._inode = self._path.stat().st_ino
                self._database = _open_read_only(self._path)
                self._last_change = self._database.execute("SELECT max(id) FROM changes").fetchone()[0] or 0
            yield self._database
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            cause = (
                "there is no history"
                if isinstance(error, FileNotFoundError)
                else f"the history is unreadable ({error})"
            )
            raise StoreDown(f"{cause} in the folder of --history; run `{REFRESH_COMMAND} --out FOLDER`") from None

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
            self._database, self._loaded = None, ()
            for _, watcher in self._watchers:
                watcher.reset(float("inf"))

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        try:
            with self._connection() as database:
                if not all(map(self._loaded.__contains__, wanted)):
                    self._loaded = _read_markers(database).keys()
                    if wanted.keys() - self._loaded:
                        raise StoreDown(f"this model's history was never loaded; run `{REFRESH_COMMAND} --out FOLDER`")
                return {table: _read_records(database, table, list(map(int, keys))) for table, keys in wanted.items()}
        except StoreDown:
            metrics.store_errors.labels("no_marker").inc()
            raise

    async def read_markers(self, entities: Collection[str]) -> list[bytes | None]:
        with suppress(StoreDown), self._connection() as database:
            return list(map(_read_markers(database).get, entities))
        return [None] * len(entities)

    async def unloaded_entities(self, entities: Collection[str]) -> list[str]:
        return [name for name, marker in zip(entities, await self.read_markers(entities), strict=True) if not marker]

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(StoreDown):
                await self._report_changes()

    async def _report_changes(self) -> None:
        """Tell the watchers of new writes. If the file is another, or some are no longer listed, reset them."""
        with self._connection() as database:
            changes = database.execute(
                "SELECT id, name, keys FROM changes WHERE id > ?", [self._last_change]
            ).fetchall()
            if self._path.stat().st_ino != self._inode or (changes and changes[0][0] != self._last_change + 1):
                return self._disconnect()
        self._last_change = changes[-1][0] if changes else self._last_change
        for _, table, listed in changes:
            keys = listed[1:-1].split(",") if any(name == table for name, _ in self._watchers) else []
            for start in range(0, len(keys), _KEYS_PER_YIELD):
                for watcher in (watcher for name, watcher in self._watchers if name == table):
                    watcher.invalidate(keys[start : start + _KEYS_PER_YIELD])
                await asyncio.sleep(0)
        return None

    async def watch(self, entity: str, watcher: Watcher) -> None:
        await super().watch(entity, watcher)
        self._watchers.append((entity, watcher))

    def unwatch(self, entity: str, watcher: Watcher) -> None:
        with suppress(ValueError):
            self._watchers.remove((entity, watcher))

    async def close(self) -> None:
        if self._polling:
            self._polling.cancel()
        self._disconnect()
