"""Records in Redis. Reads that wait at the same moment share one MGET."""

import asyncio

from clickscore.errors import StoreDown
from clickscore_service import logs, metrics
from clickscore_service.stores.base import FeatureStore, Found, Wanted, Watcher
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.topologies import topology_of
from clickscore_service.stores.redis.tracking import Tracker

Read = tuple[Wanted, "asyncio.Future[Found]"]

_MOST_SHARED_KEYS = 4096


class RedisStore(FeatureStore):
    """One task owns the connection, so a caller who gives up can never leave a reply for the next one."""

    def __init__(self, address: RedisAddress, timeout_ms: float) -> None:
        self._address, self._timeout = address, timeout_ms / 1000
        self._topology = topology_of(address)
        self._waiting: list[Read] = []
        self._reader: asyncio.Task[None] | None = None
        self._trackers: dict[str, Tracker] = {}
        self._is_up = True

    def has(self, entity: str) -> bool:
        return True

    async def read(self, wanted: Wanted) -> Found:
        found: asyncio.Future[Found] = asyncio.Future()
        self._waiting.append((wanted, found))
        if self._reader is None:
            self._reader = asyncio.create_task(self._serve_reads())
        return await found

    async def _serve_reads(self) -> None:
        try:
            while self._waiting:
                keys, reads = self._next_reads()
                if reads:
                    await self._answer(keys, reads)
        finally:
            self._reader = None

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

    async def _answer(self, keys: list[str], reads: list[Read]) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                values = await self._topology.mget(keys)
        except Exception as error:  # whatever went wrong, nobody may be left waiting
            await self._topology.drop()
            self._fail(reads, error)
            return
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
        return StoreDown(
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
        await self._topology.drop()
