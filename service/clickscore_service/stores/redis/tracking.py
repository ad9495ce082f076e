"""Hear from Redis when an entity's records change, and tell the caches."""

import asyncio
import math
from contextlib import AsyncExitStack, suppress
from weakref import WeakSet

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from clickscore_service import logs, metrics
from clickscore_service.stores.base import Watcher
from clickscore_service.stores.redis.topologies import REDIS_ERRORS, Primaries, Topology

UNTRACKED_SECONDS = 1.0

_PING_SECONDS = 0.5
_SECONDS_BEFORE_RETRY = {"lost": 0.2, "not allowed": 30.0}


class Tracker:
    """Missed messages are not replayed, so while the connection is lost nothing is cached."""

    def __init__(self, topology: Topology, entity: str) -> None:
        self._topology, self._address, self._entity = topology, topology.address, entity
        self._watchers: WeakSet[Watcher] = WeakSet()
        self._state, self._trusted_seconds = "", 0.0
        self._tried = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def add(self, watcher: Watcher) -> None:
        await self._tried.wait()
        self._watchers.add(watcher)
        watcher.reset(self._trusted_seconds)

    async def close(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    async def _run(self) -> None:
        while True:
            try:
                await self._track()
            except* ResponseError as refusals:
                self._enter("not allowed", UNTRACKED_SECONDS, refusals.exceptions[0])
            except* REDIS_ERRORS as failures:
                self._enter("lost", 0, failures.exceptions[0])
            await asyncio.sleep(_SECONDS_BEFORE_RETRY[self._state])

    async def _track(self) -> None:
        """Each primary reports only its own keys. Ends by raising."""
        async with AsyncExitStack() as connected:
            async with asyncio.timeout(3):
                primaries = await self._topology.primaries()
                connections = list(map(self._address.connection, primaries))
                for connection in connections:
                    connected.push_async_callback(connection.disconnect, nowait=True)
                    await self._subscribe(connection)
            self._enter("on", math.inf)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._notice_change_from(primaries))
                for connection in connections:
                    tasks.create_task(self._listen(connection))

    async def _notice_change_from(self, primaries: Primaries) -> None:
        while await self._topology.primaries() == primaries:
            await asyncio.sleep(_PING_SECONDS)
        raise ConnectionError("the primaries have changed")

    async def _subscribe(self, connection: AbstractConnection) -> None:
        async def ask(*command: object) -> object:
            await connection.send_command(*command)
            return await connection.read_response()

        own_id, prefix = await ask("CLIENT", "ID"), self._address.key_prefix(self._entity)
        await ask("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", "PREFIX", prefix)
        await ask("SUBSCRIBE", "__redis__:invalidate")

    async def _listen(self, connection: AbstractConnection) -> None:
        start, silences = len(self._address.key_prefix(self._entity).encode()), 0
        while True:
            message = await connection.read_response(timeout=_PING_SECONDS)
            silences = 0 if message else silences + 1
            if silences > 2:
                raise TimeoutError
            if not message:
                await connection.send_command("PING")
            elif message[0] == b"message":
                keys = message[2] and [key[start:].decode(errors="replace") for key in message[2]]
                for watcher in self._watchers:
                    if keys is None:  # FLUSHALL or FLUSHDB
                        watcher.reset(math.inf)
                    else:
                        watcher.invalidate(keys)

    def _enter(self, state: str, trusted_seconds: float, error: Exception | None = None) -> None:
        if state != self._state:
            self._state, self._trusted_seconds = state, trusted_seconds
            for watcher in self._watchers:
                watcher.reset(trusted_seconds)
            metrics.cache_tracking.labels(self._entity).set(error is None)
            if error is None:
                logs.info("Redis tracking is on", entity=self._entity)
            else:
                effect = (
                    f"cached records expire after {trusted_seconds:g} s" if trusted_seconds else "nothing is cached"
                )
                logs.warning(
                    f"Redis tracking is {state}, so {effect}",
                    entity=self._entity,
                    cause=self._address.describe(error),
                )
        self._tried.set()
