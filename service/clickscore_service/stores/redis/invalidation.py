"""Hear from Redis when an entity's records change, and tell the caches.

This is Redis's client-side caching in broadcast mode: CLIENT TRACKING reports every change under a key prefix.
"""

import asyncio
import math
from contextlib import AsyncExitStack, suppress
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from clickscore_service.observability import logs, metrics
from clickscore_service.stores.base import Watcher
from clickscore_service.stores.redis.topologies import REDIS_ERRORS, Primaries, Topology

# How long a record is cached where Redis refuses tracking or PTTL. Longer saves reads, and serves staler records.
UNTRACKED_SECONDS = 1.0

_CHANNEL = "__redis__:invalidate"  # where Redis publishes the changed keys
_SUBSCRIBE_TIMEOUT_SECONDS = 3  # longer bears with a slower Redis, and can hold up a version's load for longer
# Between pings of a silent connection, and checks of the primaries. Shorter notices sooner, and costs Redis more.
_PING_SECONDS = 0.5
_MAX_SILENT_INTERVALS = 2  # more bears with a longer stall, and trusts the caches for longer on a dead connection
_SECONDS_BEFORE_RETRY = {"lost": 0.2, "not allowed": 30.0}  # by state; shorter recovers sooner, and connects more often


class InvalidationListener:
    """A background task that reports one entity's changes to its caches, and reconnects until it is closed.

    Tracking is `on`, `lost` or `not allowed`, and each change of state empties the caches. Missed messages are not
    replayed, so while it is lost nothing is cached. While it is not allowed, records expire quickly instead.
    """

    def __init__(self, topology: Topology, entity: str) -> None:
        self._topology, self._address, self._entity = topology, topology.address, entity
        self._watchers: set[Watcher] = set()
        self._state, self._max_lifetime = "", 0.0
        self._first_attempt_done = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def add(self, watcher: Watcher) -> None:
        """Add a cache. Waits until the first attempt to track has succeeded or failed."""
        await self._first_attempt_done.wait()
        self._watchers.add(watcher)
        watcher.reset(self._max_lifetime)

    def discard(self, watcher: Watcher) -> None:
        self._watchers.discard(watcher)

    async def close(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    async def _run(self) -> None:
        while True:
            try:
                await self._track()
            except* ResponseError as refusals:
                self._set_state("not allowed", UNTRACKED_SECONDS, refusals.exceptions[0])
            except* REDIS_ERRORS as failures:
                self._set_state("lost", 0, failures.exceptions[0])
            except* Exception as bugs:  # without this task, the caches would stay trusted for ever
                logs.exception("could not track changes", entity=self._entity)
                self._set_state("lost", 0, bugs.exceptions[0])
            await asyncio.sleep(_SECONDS_BEFORE_RETRY[self._state])

    async def _track(self) -> None:
        """Listen to every primary, since each reports only its own keys. It ends only by raising."""
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(_SUBSCRIBE_TIMEOUT_SECONDS):
                primaries = await self._topology.primaries()
                connections = list(map(self._address.connection, primaries))
                for connection in connections:
                    stack.push_async_callback(connection.disconnect, nowait=True)
                    await self._subscribe(connection)
            self._set_state("on", math.inf)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_primaries(primaries))
                for connection in connections:
                    tasks.create_task(self._listen(connection))

    async def _watch_primaries(self, primaries: Primaries) -> None:
        """Raise once the primaries change, as after a failover, so that tracking starts again on the new ones."""
        while await self._topology.primaries() == primaries:
            await asyncio.sleep(_PING_SECONDS)
        raise ConnectionError("the primaries have changed")

    async def _subscribe(self, connection: Any) -> None:
        """Turn tracking on for a connection.

        It uses RESP3, as Redis Cloud and Redis Software need. Where HELLO is refused, it uses RESP2's REDIRECT.
        """

        async def execute(*command: object) -> object:
            await connection.send_command(*command)
            return await connection.read_response()

        async def on_push(message: list[Any]) -> None:
            self._notify_watchers(message[1])

        tracking = "CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", self._address.key_prefix(self._entity)
        await execute("PING")
        try:
            await execute("HELLO", 3)
        except ResponseError:
            await execute(*tracking, "REDIRECT", await execute("CLIENT", "ID"))
            await execute("SUBSCRIBE", _CHANNEL)
        else:
            connection._parser.set_invalidation_push_handler(on_push)
            await execute(*tracking)
            # Only for a subscriber does Redis limit what it buffers while a worker is stalled. Success has no reply.
            await connection.send_command("SUBSCRIBE", _CHANNEL)
            try:
                await execute("PING")
            except ResponseError:  # that was the refusal of SUBSCRIBE, and the reply to PING follows
                await connection.read_response()

    async def _listen(self, connection: AbstractConnection) -> None:
        """Read a connection's messages, and ping it while it is silent. Raises TimeoutError if it stays so."""
        silent_intervals = 0
        while True:
            message = await connection.read_response(timeout=_PING_SECONDS)
            silent_intervals = 0 if message else silent_intervals + 1
            if silent_intervals > _MAX_SILENT_INTERVALS:
                raise TimeoutError
            if not message:
                await connection.send_command("PING")
            elif message[0] == b"message":  # RESP2; over RESP3, the parser calls `on_push`
                self._notify_watchers(message[2])

    def _notify_watchers(self, changed: list[bytes] | None) -> None:
        """Invalidate the `changed` Redis keys in every cache. None stands for FLUSHALL or FLUSHDB."""
        prefix_length = len(self._address.key_prefix(self._entity).encode())
        keys = [key[prefix_length:].decode(errors="replace") for key in changed or ()]
        for watcher in self._watchers:
            if changed is None:
                watcher.reset(self._max_lifetime)
            else:
                watcher.invalidate(keys)

    def _set_state(self, state: str, max_lifetime: float, error: Exception | None = None) -> None:
        """If the state is new, reset the caches to keep records for at most `max_lifetime` seconds, and log it."""
        if state != self._state:
            self._state, self._max_lifetime = state, max_lifetime
            for watcher in self._watchers:
                watcher.reset(max_lifetime)
            metrics.cache_tracking.labels(self._entity).set(error is None)
            if error is None:
                logs.info("Redis tracking is on", entity=self._entity)
            else:
                effect = f"cached records expire after {max_lifetime:g} s" if max_lifetime else "nothing is cached"
                logs.warning(
                    f"Redis tracking is {state}, so {effect}",
                    entity=self._entity,
                    cause=self._address.describe(error),
                )
        self._first_attempt_done.set()
