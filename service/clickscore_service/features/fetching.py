"""Entities' records for one model: from its caches, and what they lack from the store in one read."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from time import monotonic
from typing import Any

from clickscore.errors import StoreDown
from clickscore.schema import Schema
from clickscore.settings import seconds
from clickscore_service import metrics
from clickscore_service.features.cache import RecordCache
from clickscore_service.features.records import Record, RecordCoder
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, Wanted

Keys = list[str | None]

RECORDS_PER_TURN = 128  # encoded before other requests get the event loop


def cache_modes(schema: Schema) -> dict[str, str]:
    """Candidates' records are cached unless the file says otherwise; a record that holds a map never is."""
    modes = {
        name: entity.cache or ("tracked" if schema.entity_sides[name] == "candidate" else "off")
        for name, entity in schema.entities.items()
    }
    return {
        name: mode for name, mode in modes.items() if mode != "off" and schema.maps.isdisjoint(schema.columns_of(name))
    }


class Fetcher:
    def __init__(
        self, schema: Schema, coders: Mapping[str, RecordCoder], store: FeatureStore, settings: CacheSettings
    ) -> None:
        self._coders, self._store = coders, store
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
        self, asked: Sequence[tuple[str, Keys]], give_up_at: float | None
    ) -> tuple[list[list[Record]], bool]:
        """Each key's record, and whether some are blank because the store did not answer by `give_up_at`."""
        answers: list[list[Any]] = []
        wanted: dict[str, dict[str, None]] = {}
        for entity, keys in asked:
            cache = self.caches.get(entity)
            answers.append(cached := cache.get(keys) if cache else [None] * len(keys))
            lacking = [] if all(cached) else [key for key, record in zip(keys, cached, strict=True) if not record]
            if own := dict.fromkeys(filter(None, lacking)):
                wanted.setdefault(entity, {}).update(own)
            if cache:
                self._counters[entity][0].inc(len(keys) - len(lacking))
                if own:
                    self._counters[entity][1].inc(len(own))
        read, degraded = {}, False
        try:
            read = (
                await (self.read(wanted) if give_up_at is None else self._read_until(wanted, give_up_at))
                if wanted
                else {}
            )
        except (StoreDown, TimeoutError):
            if give_up_at is None:
                raise
            degraded = True
        for index, (entity, keys) in enumerate(asked):
            if not all(answers[index]):
                fresh, blank = read.get(entity, {}), self._coders[entity].blank
                answers[index] = [
                    record or fresh.get(key) or blank(key) for key, record in zip(keys, answers[index], strict=True)
                ]
        return answers, degraded

    async def _read_until(self, wanted: Wanted, moment: float) -> dict[str, dict[str | None, Record]]:
        async with asyncio.timeout(moment - monotonic()):
            return await self.read(wanted)

    async def read(self, wanted: Wanted) -> dict[str, dict[str | None, Record]]:
        """Read, encode and cache."""
        this_read, started = object(), monotonic()
        cached = [(self.caches[entity], keys) for entity, keys in wanted.items() if entity in self.caches]
        for cache, keys in cached:
            cache.begin_read(keys, this_read)
        try:
            found = await self._store.read(wanted)
            return {
                entity: await self._encode(entity, keys, found[entity], this_read, started)
                for entity, keys in wanted.items()
            }
        finally:
            for cache, keys in cached:
                cache.end_read(keys, this_read)

    async def _encode(
        self, entity: str, keys: Collection[str], stored: list[bytes | None], read: object, started: float
    ) -> dict[str | None, Record]:
        records: dict[str | None, Record] = {}
        ordered, encode = list(keys), self._coders[entity].encode
        for start in range(0, len(ordered), RECORDS_PER_TURN):
            if start:
                await asyncio.sleep(0)
            turn = slice(start, start + RECORDS_PER_TURN)
            part = list(zip(ordered[turn], map(encode, ordered[turn], stored[turn]), strict=True))
            records.update(part)
            if entity in self.caches:
                self.caches[entity].fill(part, read, started)
        return records
