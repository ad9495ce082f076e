"""The interface of a feature store, and the format of the records that it returns.

To add a store:

1. Subclass `FeatureStore`, and override `has` and `read`. `MemoryStore` is the smallest example. Return each record as
   the bytes of one JSON object, and raise StoreDown when the backend fails: None means that the key is new.
2. Override `prepare` if it must load something for a model, and `close` if it holds connections.
3. If its records can change while the server runs, override `watch` and `unwatch`. Otherwise a cached record can be
   stale for all of `--cache-seconds`. Override `read_with_ttls` too if they expire, and `unloaded_entities` if it can
   tell which entities were never loaded.
4. Give it a field in `StoreSettings`, an option on the `serve` and `explain` commands, and a branch in `open_store`.

Caching, encoding and the request's deadline are the caller's job.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import msgspec

from clickscore.history.layout import HistoryLayout
from clickscore.history_schema import is_history_table
from clickscore.schema import Schema

KeysByEntity = Mapping[str, Collection[str]]  # each key as its canonical text
StoredByEntity = dict[str, list[bytes | None]]  # each key's JSON, or None if it is absent, in the keys' order
TtlsByEntity = dict[str, list[float]]  # the seconds for which each of those holds; no entry if none of them expires

# More allows larger maps, and holds the event loop for longer, since a record is encoded without yielding.
MAX_RECORD_BYTES = 256 * 2**10

_decode = msgspec.json.Decoder(dict).decode
_decode_any_float = msgspec.json.Decoder(dict, float_hook=float).decode  # slower; reads 1e999 as infinite
_JSON_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"?'
# Everything up to the next NaN or Infinity outside a string, and then that constant, or nothing at the end.
_UP_TO_CONSTANT = re.compile(rb'((?:%b|[^"NI-]+|(?!NaN|-?Infinity)[NI-])*)(NaN|-?Infinity|)' % _JSON_STRING)
_CONSTANT_AS_JSON = {b"NaN": b"null", b"Infinity": b"1e999", b"-Infinity": b"-1e999", b"": b""}
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


class Watcher(Protocol):
    """A cache of one entity's records, as the store that keeps it fresh sees it. Call it on the event loop only."""

    def invalidate(self, keys: list[str]) -> None:
        """Drop these keys, which were written, deleted or expired."""

    def reset(self, max_lifetime: float) -> None:
        """Drop everything, and from now on keep a record for at most this many seconds."""


class FeatureStore:
    """The base class of stores. On its own it is the store with no entity, so that every feature must come inline.

    A worker has one store, which all its models and versions share. The async methods run on the event loop and must
    not block it. Many reads may be in flight, and any may be cancelled.
    """

    def has(self, entity: str) -> bool:
        """Whether to look this entity up here. The answer is cached, so it must not change. Any thread may ask."""
        return False

    def prepare(self, schema: Schema) -> None:
        """Get ready for a version, before its first read. It runs off the event loop, on any thread, and may block."""

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        """Return what is stored under each key, in new lists. Raises StoreDown."""
        return {entity: [None] * len(keys) for entity, keys in wanted.items()}

    async def read_with_ttls(
        self, wanted: KeysByEntity, cached: Collection[str]
    ) -> tuple[StoredByEntity, TtlsByEntity]:
        """Like `read`, and also return how long each answer may be kept, for the entities that are `cached`."""
        return await self.read(wanted), {}

    async def unloaded_entities(self, entities: Collection[str]) -> list[str]:
        """Return those of `entities` that the store shows as not loaded. Raises StoreDown if it cannot tell."""
        return [name for name in entities if is_history_table(name)]

    async def read_markers(self, entities: Collection[str]) -> list[bytes | None]:
        """Return what each entity's or history table's last load recorded, if anything. Raises StoreDown."""
        return [None] * len(entities)

    async def watch(self, entity: str, watcher: Watcher) -> None:
        """Report an entity's changes to `watcher` until `unwatch`."""
        watcher.reset(float("inf"))

    def unwatch(self, entity: str, watcher: Watcher) -> None:
        """Stop reporting to `watcher`, if it was watching."""

    async def close(self) -> None:
        """Release connections and background tasks."""


def stored_entities(schema: Schema) -> list[str]:
    """Name all that a model reads from a store: its entities, and its history tables, which a store treats alike."""
    return [*schema.entities, *(table.name for table in (HistoryLayout(schema).tables if schema.history else ()))]


def parse_record(stored: bytes) -> dict[str, Any] | None:
    """Return a stored record's values by column, or None unless it is a JSON object within the size limit.

    It may hold NaN and Infinity, as Python's `json` writes them; NaN is read as null. Only a record that the strict
    decoder refuses pays for that.
    """
    if len(stored) > MAX_RECORD_BYTES:
        return None
    try:
        return _decode(stored)
    except _DECODE_ERRORS:
        if b"NaN" in stored or b"Infinity" in stored:
            stored = _UP_TO_CONSTANT.sub(lambda match: match[1] + _CONSTANT_AS_JSON[match[2]], stored)
    try:
        return _decode_any_float(stored)
    except _DECODE_ERRORS:
        return None
