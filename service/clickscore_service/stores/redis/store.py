"""Records in Redis. Reads that wait at the same moment share one MGET."""

import asyncio
from collections.abc import Collection
from functools import partial

from clickscore.errors import StoreDown
from clickscore_service import logs, metrics
from clickscore_service.stores.base import FeatureStore, Found, Wanted, Watcher
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.topologies import Values, topology_of
from clickscore_service.stores.redis.tracking import Tracker

Read = tuple[Wanted, "asyncio.Future[Found]"]

_MOST_SHARED_KEYS = 4096


class NotLoaded(StoreDown):
    """Redis answers, and lacks an entity."""


class RedisStore(FeatureStore):
    def __init__(self, address: RedisAddress, timeout_ms: float) -> None:
        self._address, self._topology = address, topology_of(address, timeout_ms / 1000)
        self._waiting: list[Read] = []
        self._in_flight = 0
        self._trackers: dict[str, Tracker] = {}
        self._is_up = True

    def has(self, entity: str) -> bool:
        return True

    async def read(self, wanted: Wanted) -> Found:
        found: asyncio.Future[Found] = asyncio.Future()
        self._waiting.append((wanted, found))
        if len(self._waiting) == 1:
            found.get_loop().call_soon(self._send)
        return await found

    async def absent(self, entities: Collection[str]) -> list[str]:
        absent = []
        for entity in entities:
            try:
                await self.read({entity: ()})
            except NotLoaded:
                absent.append(entity)
        return absent

    def _send(self) -> None:
        while self._waiting and self._in_flight < self._topology.most_in_flight:
            keys, reads = self._next_reads()
            if reads:
                self._in_flight += 1
                self._topology.mget(keys, partial(self._answered, reads))

    def _next_reads(self) -> tuple[list[str], list[Read]]:
        keys: list[str] = []
        reads, taken = [], 0
        for wanted, found in self._waiting:
            if len(keys) > _MOST_SHARED_KEYS:
                break
            taken += 1
            if not found.cancelled():
                reads.append((wanted, found))
                for entity, own in wanted.items():
                    keys.append(self._address.marker(entity))
                    keys += map(self._address.key_prefix(entity).__add__, own)
        del self._waiting[:taken]
        return keys, reads

    def _answered(self, reads: list[Read], reply: object) -> None:
        self._in_flight -= 1
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._send)
        if isinstance(reply, list):
            self._hand_out(reads, reply)
        else:
            self._fail(reads, reply if isinstance(reply, Exception) else ValueError("unexpected reply to MGET"))

    def _hand_out(self, reads: list[Read], values: Values) -> None:
        if not self._is_up:
            self._is_up = True
            logs.info("Redis answers again")
        start = 0
        for wanted, future in reads:
            found, unmarked = {}, None
            for entity, own in wanted.items():
                unmarked = entity if values[start] is None else unmarked
                found[entity] = values[start + 1 : start + 1 + len(own)]
                start += 1 + len(own)
            if unmarked and not future.cancelled():
                future.set_exception(self._no_marker(unmarked))
            elif not future.cancelled():
                future.set_result(found)

    def _fail(self, reads: list[Read], error: Exception) -> None:
        cause = self._address.describe(error)
        metrics.store_errors.labels("timeout" if isinstance(error, TimeoutError) else "connection").inc()
        if self._is_up:
            self._is_up = False
            logs.warning("Redis is down", cause=cause)
        for _, future in reads:
            if not future.cancelled():
                future.set_exception(StoreDown(f"the feature store is down: {cause}"))

    def _no_marker(self, entity: str) -> StoreDown:
        metrics.store_errors.labels("no_marker").inc()
        marker = self._address.marker(entity)
        return NotLoaded(
            f"Redis has no marker {marker}, so it may have been emptied; run `clickscore features load {entity} ...`, "
            f"or if another pipeline writes these records: SET {marker} '{{}}'"
        )

    async def watch(self, entity: str, watcher: Watcher) -> None:
        if entity not in self._trackers:
            self._trackers[entity] = Tracker(self._topology, entity)
        await self._trackers[entity].add(watcher)

    async def close(self) -> None:
        for tracker in self._trackers.values():
            await tracker.close()
        await self._topology.close()
