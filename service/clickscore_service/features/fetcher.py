"""Entities' records for one model: from its caches, and what they lack from the store in one read."""

import asyncio
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, count, islice
from operator import not_
from time import monotonic
from typing import Any

from clickscore.config import seconds
from clickscore.errors import StoreDown
from clickscore.schema import Schema
from clickscore.values.grammar import Grammar
from clickscore.values.scalars import unicode_forms
from clickscore_service.features.record_cache import Key, RecordCache
from clickscore_service.features.record_encoder import Record, RecordEncoder
from clickscore_service.observability import metrics
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, Lifetimes, Wanted

# Encoded before other requests get the event loop. More costs fewer turns, and holds those requests up for longer.
_RECORDS_PER_TURN, _BYTES_PER_TURN = 128, 64 * 2**10


def cache_modes(schema: Schema) -> dict[str, str]:
    """Candidates' records are cached unless the file says otherwise; a record that holds a map never is."""
    modes = {
        name: entity.cache or ("tracked" if schema.entity_sides[name] == "candidate" else "off")
        for name, entity in schema.entities.items()
    }
    return {
        name: mode for name, mode in modes.items() if mode != "off" and schema.maps.isdisjoint(schema.columns_of(name))
    }


class RecordFetcher:
    def __init__(
        self, schema: Schema, coders: Mapping[str, RecordEncoder], store: FeatureStore, settings: CacheSettings
    ) -> None:
        self._coders, self._store, self._grammar = coders, store, Grammar.of(schema)
        self._modes = {
            entity: mode for entity, mode in cache_modes(schema).items() if settings.bytes and store.has(entity)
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
        for entity, mode in self._modes.items():
            if mode == "tracked":
                await self._store.watch(entity, self.caches[entity])

    async def records(
        self, asked: Sequence[tuple[str, Sequence[Key]]], give_up_at: float | None
    ) -> tuple[list[list[Record]], bool]:
        """Each key's record, and whether some are blank because the store did not answer by `give_up_at`."""
        answers: list[list[Any]] = []
        gaps: list[tuple[str, list[Any], dict[int, str | None]]] = []
        wanted: dict[str, dict[str, None]] = {}
        for entity, keys in asked:
            records, lacking = self._cached(entity, keys)
            answers.append(records)
            if lacking:
                gaps.append((entity, records, lacking))
                if own := dict.fromkeys(filter(None, lacking.values())):
                    wanted.setdefault(entity, {}).update(own)
        read, degraded = {}, False
        try:
            if wanted:
                read = await (self.read(wanted) if give_up_at is None else self._read_until(wanted, give_up_at))
        except (StoreDown, TimeoutError):
            if give_up_at is None:
                raise
            degraded = True
        for entity, records, lacking in gaps:
            fresh, blank = read.get(entity, {}), self._coders[entity].blank
            for at, text in lacking.items():
                records[at] = fresh.get(text) or blank(text)
        return answers, degraded

    def _cached(self, entity: str, keys: Sequence[Key]) -> tuple[list[Record | None], dict[int, str | None]]:
        """The records that are at hand, and by position the canonical text of each other key."""
        cache = self.caches.get(entity)
        if cache is None:
            return [None] * len(keys), dict(enumerate(map(self._grammar.key, keys)))
        records, lacking, (hits, misses) = cache.get(keys), {}, self._counters[entity]
        if not all(records):
            for at in compress(count(), list(map(not_, records))):
                records[at] = cache.peek(text := self._grammar.key(keys[at]))
                if not records[at]:
                    lacking[at] = text
            misses.inc(len(set(lacking.values()) - {None}))
        hits.inc(len(keys) - len(lacking))
        return records, lacking

    async def _read_until(self, wanted: Wanted, moment: float) -> dict[str, dict[str | None, Record]]:
        async with asyncio.timeout(moment - monotonic()):
            return await self.read(wanted)

    async def read(self, wanted: Wanted) -> dict[str, dict[str | None, Record]]:
        """Read, encode and cache."""
        this_read, started = object(), monotonic()
        cached = self.caches.keys() & wanted.keys()
        for entity in cached:
            self.caches[entity].begin_read(wanted[entity], this_read)
        try:
            (found, lifetimes), records = await self._store.read_to_cache(wanted, cached), {}
            for entity, keys in wanted.items():
                if self._grammar.is_strict and None in found[entity]:
                    await self._find_decomposed(entity, keys, found[entity], lifetimes)
                ttls = dict(zip(keys, lifetimes[entity], strict=True)) if entity in lifetimes else None
                records[entity] = await self._encode(entity, keys, found[entity], ttls, this_read, started)
            return records
        finally:
            for entity in cached:
                self.caches[entity].end_read(wanted[entity], this_read)

    async def _find_decomposed(
        self, entity: str, keys: Collection[str], stored: list[bytes | None], lifetimes: Lifetimes
    ) -> None:
        """A key is asked for in Unicode's composed form, and its writer may have used the other."""
        others = {at: form for at, key in enumerate(keys) if stored[at] is None for form in unicode_forms(key)[1:]}
        if others:
            found, own = await self._store.read_to_cache({entity: others.values()}, self.caches)
            for at, record in zip(others, found[entity], strict=True):
                stored[at] = record
            for at, seconds_left in zip(others, own.get(entity, ()), strict=False):
                lifetimes.setdefault(entity, [math.inf] * len(keys))[at] = seconds_left

    async def _encode(
        self,
        entity: str,
        keys: Collection[str],
        stored: list[bytes | None],
        ttls: Mapping[str, float] | None,
        read: object,
        started: float,
    ) -> dict[str | None, Record]:
        records: dict[str | None, Record] = {}
        encoded = zip(keys, map(self._coders[entity].encode, keys, stored), strict=True)
        for length, is_full in _turns(stored):
            records.update(part := list(islice(encoded, length)))
            if entity in self.caches:
                self.caches[entity].fill(part, read, started, ttls)
            if is_full:
                await asyncio.sleep(0)
        return records


def _turns(stored: list[bytes | None]) -> Iterator[tuple[int, bool]]:
    """How many records to encode in each turn of the event loop, and whether they fill it."""
    length = size = 0
    for record in stored:
        length += 1
        size += len(record) if record else 0
        if length == _RECORDS_PER_TURN or size >= _BYTES_PER_TURN:
            yield length, True
            length = size = 0
    if length:
        yield length, False
