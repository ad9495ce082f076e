"""Hear from Redis when an entity's records change, and tell the caches."""

import asyncio
import math
from contextlib import AsyncExitStack, suppress
from typing import Any
from weakref import WeakSet

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from clickscore_service.observability import logs, metrics
from clickscore_service.stores.base import Watcher
from clickscore_service.stores.redis.topologies import REDIS_ERRORS, Primaries, Topology

UNTRACKED_SECONDS = 1.0

_CHANNEL = "__redis__:invalidate"
_PING_SECONDS = 0.5
_SECONDS_BEFORE_RETRY = {"lost": 0.2, "not allowed": 30.0}


class InvalidationListener:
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
            except* Exception as faults:  # without this task, the caches would stay trusted for ever
                logs.exception("could not track changes", entity=self._entity)
                self._enter("lost", 0, faults.exceptions[0])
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

    async def _subscribe(self, connection: Any) -> None:
        """Over RESP3, as Redis Cloud and Redis Software need. Where HELLO is refused, by RESP2's REDIRECT."""

        async def ask(*command: object) -> object:
            await connection.send_command(*command)
            return await connection.read_response()

        async def on_push(message: list[Any]) -> None:
            self._report(message[1])

        tracking = "CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", self._address.key_prefix(self._entity)
        await ask("PING")
        try:
            await ask("HELLO", 3)
        except ResponseError:
            await ask(*tracking, "REDIRECT", await ask("CLIENT", "ID"))
            await ask("SUBSCRIBE", _CHANNEL)
        else:
            connection._parser.set_invalidation_push_handler(on_push)
            await ask(*tracking)
            # Only for a subscriber does Redis limit what it buffers while a worker is stalled. Success has no reply.
            await connection.send_command("SUBSCRIBE", _CHANNEL)
            try:
                await ask("PING")
            except ResponseError:
                await connection.read_response()

    async def _listen(self, connection: AbstractConnection) -> None:
        silences = 0
        while True:
            message = await connection.read_response(timeout=_PING_SECONDS)
            silences = 0 if message else silences + 1
            if silences > 2:
                raise TimeoutError
            if not message:
                await connection.send_command("PING")
            elif message[0] == b"message":
                self._report(message[2])

    def _report(self, changed: list[bytes] | None) -> None:
        """None stands for FLUSHALL or FLUSHDB."""
        start = len(self._address.key_prefix(self._entity).encode())
        keys = [key[start:].decode(errors="replace") for key in changed or ()]
        for watcher in self._watchers:
            if changed is None:
                watcher.reset(self._trusted_seconds)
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
