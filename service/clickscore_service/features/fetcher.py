"""Fetch one version's encoded records: from its caches, and all the misses from the store in one read."""

import asyncio
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, count, islice
from operator import not_
from time import monotonic
from typing import Any

from clickscore.config import seconds
from clickscore.errors import StoreDown
from clickscore.history.layout import HistoryLayout
from clickscore.schema import Schema
from clickscore.values.grammar import Grammar
from clickscore.values.scalars import unicode_forms
from clickscore_service.features.history_records import HistoryRecordEncoder
from clickscore_service.features.record_cache import Key, RecordCache
from clickscore_service.features.record_encoder import EncodedRecord, RecordEncoder
from clickscore_service.observability import metrics
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, KeysByEntity, TtlsByEntity

# What is encoded before yielding the event loop. More finishes a large read sooner; less delays other requests less.
_RECORDS_PER_YIELD = 128
_BYTES_PER_YIELD = 64 * 2**10  # of stored JSON


def _cache_modes(schema: Schema) -> dict[str, str]:
    """The mode of each entity that is cached: `tracked`, where the store reports changes, or else a duration.

    By default, candidates' records are tracked and the context's are not cached. A record that holds a map never is.
    A history table is tracked unless it is by user.
    """
    modes = {
        name: entity.cache or ("tracked" if schema.entity_sides[name] == "candidate" else "off")
        for name, entity in schema.entities.items()
    }
    if schema.history:
        layout = HistoryLayout(schema)
        modes |= {table.name: "tracked" for table in layout.tables if not layout.is_by_user(table.record_keys)}
    return {
        name: mode for name, mode in modes.items() if mode != "off" and schema.maps.isdisjoint(schema.columns_of(name))
    }


class RecordFetcher:
    """A read-through cache in front of the feature store. The cached entities share the cache's bytes equally."""

    def __init__(
        self,
        schema: Schema,
        encoders: Mapping[str, RecordEncoder | HistoryRecordEncoder],
        store: FeatureStore,
        settings: CacheSettings,
    ) -> None:
        self._encoders, self._store, self._grammar = encoders, store, Grammar.of(schema)
        self._modes = {
            entity: mode for entity, mode in _cache_modes(schema).items() if settings.bytes and store.has(entity)
        }
        self.caches = {
            entity: RecordCache(
                settings.bytes // len(self._modes), settings.seconds if mode == "tracked" else seconds(mode)
            )
            for entity, mode in self._modes.items()
        }
        self._counters = {
            entity: (metrics.cache_hits.labels(entity), metrics.cache_misses.labels(entity)) for entity in self.caches
        }

    async def watch(self) -> None:
        """Subscribe the tracked caches to the store's changes. Call it before the first request."""
        for entity, mode in self._modes.items():
            if mode == "tracked":
                await self._store.watch(entity, self.caches[entity])

    def unwatch(self) -> None:
        for entity, cache in self.caches.items():
            self._store.unwatch(entity, cache)

    async def fetch(
        self, lookups: Sequence[tuple[str, Sequence[Key]]], degrade_at: float | None
    ) -> tuple[list[list[EncodedRecord]], bool]:
        """Return the records of each (entity, keys) in `lookups`, and whether the result is degraded.

        It is degraded if the store is down or has not answered by `degrade_at`, a `monotonic` time: then the cache
        misses get blank records. Without `degrade_at`, the error is raised. A null key always gets a blank record.
        """
        results: list[list[Any]] = []
        unfilled: list[tuple[str, list[Any], dict[int, str | None]]] = []  # entity, its list in `results`, its misses
        wanted: dict[str, dict[str, None]] = {}  # ordered sets, so that a key is read once
        for entity, keys in lookups:
            records, misses = self._from_cache(entity, keys)
            results.append(records)
            if misses:
                unfilled.append((entity, records, misses))
                if missed_keys := dict.fromkeys(filter(None, misses.values())):
                    wanted.setdefault(entity, {}).update(missed_keys)
        from_store, degraded = {}, False
        try:
            if wanted:
                from_store = await (self.read(wanted) if degrade_at is None else self._read_until(wanted, degrade_at))
        except (StoreDown, TimeoutError):
            if degrade_at is None:
                raise
            degraded = True
        for entity, records, misses in unfilled:
            fresh, blank = from_store.get(entity, {}), self._encoders[entity].blank
            for index, key in misses.items():
                records[index] = fresh.get(key) or blank(key)
        return results, degraded

    def _from_cache(self, entity: str, keys: Sequence[Key]) -> tuple[list[EncodedRecord | None], dict[int, str | None]]:
        """Return each key's cached record or None, and by index the canonical text of each key that missed.

        Keys are first looked up as they were sent. Only those that miss pay for being made canonical.
        """
        cache = self.caches.get(entity)
        if cache is None or not keys:
            return [None] * len(keys), dict(enumerate(map(self._grammar.key, keys)))
        records = cache.get(keys)
        misses = {}
        hit_counter, miss_counter = self._counters[entity]
        if not all(records):
            for index in compress(count(), list(map(not_, records))):  # finds the Nones with no Python loop over hits
                canonical_key = self._grammar.key(keys[index])
                records[index] = cache.peek(canonical_key)
                if not records[index]:
                    misses[index] = canonical_key
            miss_counter.inc(len(set(misses.values()) - {None}))
        hit_counter.inc(len(keys) - len(misses))
        return records, misses

    async def _read_until(self, wanted: KeysByEntity, deadline: float) -> dict[str, dict[str | None, EncodedRecord]]:
        async with asyncio.timeout(deadline - monotonic()):
            return await self.read(wanted)

    async def read(self, wanted: KeysByEntity) -> dict[str, dict[str | None, EncodedRecord]]:
        """Read canonical keys from the store, encode their records and cache them. Returns them by entity and key.

        A key that the store lacks is cached too, as a blank record whose problem is `missing`.
        """
        read_token, started = object(), monotonic()
        cached = self.caches.keys() & wanted.keys()
        for entity in cached:
            self.caches[entity].begin_read(wanted[entity], read_token)
        try:
            found, ttls = await self._store.read_with_ttls(wanted, cached)
            records = {}
            for entity, keys in wanted.items():
                if self._grammar.is_strict and None in found[entity]:
                    await self._retry_decomposed(entity, keys, found[entity], ttls)
                ttl_by_key = dict(zip(keys, ttls[entity], strict=True)) if entity in ttls else None
                records[entity] = await self._encode_and_cache(
                    entity, keys, found[entity], ttl_by_key, read_token, started
                )
            return records
        finally:
            for entity in cached:
                self.caches[entity].end_read(wanted[entity], read_token)

    async def _retry_decomposed(
        self, entity: str, keys: Collection[str], stored: list[bytes | None], ttls: TtlsByEntity
    ) -> None:
        """Read the absent keys again in Unicode's decomposed form, and update `stored` and `ttls` in place.

        A canonical key is in the composed form, and the record's writer may have used the other.
        """
        decomposed = {
            index: spelling
            for index, key in enumerate(keys)
            if stored[index] is None
            for spelling in unicode_forms(key)[1:]
        }
        if decomposed:
            found, found_ttls = await self._store.read_with_ttls({entity: decomposed.values()}, self.caches)
            for index, record in zip(decomposed, found[entity], strict=True):
                stored[index] = record
            for index, seconds_left in zip(decomposed, found_ttls.get(entity, ()), strict=False):
                ttls.setdefault(entity, [math.inf] * len(keys))[index] = seconds_left

    async def _encode_and_cache(
        self,
        entity: str,
        keys: Collection[str],
        stored: list[bytes | None],
        ttls: Mapping[str, float] | None,
        read_token: object,
        started: float,
    ) -> dict[str | None, EncodedRecord]:
        records: dict[str | None, EncodedRecord] = {}
        # This is lazy, so each chunk is encoded only when `islice` takes it.
        encoded = zip(keys, map(self._encoders[entity].encode, keys, stored), strict=True)
        for length, is_full in _chunk_lengths(stored):
            chunk = list(islice(encoded, length))
            records.update(chunk)
            if entity in self.caches:
                self.caches[entity].fill(chunk, read_token, started, ttls)
            if is_full:
                await asyncio.sleep(0)
        return records


def _chunk_lengths(stored: list[bytes | None]) -> Iterator[tuple[int, bool]]:
    """How many records to encode at a time, and whether they are enough work to yield the event loop afterwards."""
    length = num_bytes = 0
    for record in stored:
        length += 1
        num_bytes += len(record) if record else 0
        if length == _RECORDS_PER_YIELD or num_bytes >= _BYTES_PER_YIELD:
            yield length, True
            length = num_bytes = 0
    if length:
        yield length, False
