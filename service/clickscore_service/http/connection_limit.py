"""Keep a worker's connections within its limit on open files, with files to spare for loads and the store."""

import asyncio
import heapq
import resource
from collections.abc import Collection
from contextlib import suppress
from typing import Protocol

from clickscore_service.observability import metrics

_WANTED_FILES = 65_536  # more keeps more idle connections open, in more memory
_SPARE_FILES = 256  # more suits a larger Redis cluster and more models, and leaves fewer for clients
_SHARE_CLOSED = 1 / 16  # of the idle connections, at once: more makes the search rarer, and more clients reconnect

_evictions = metrics.counter("connections_evicted", "Idle connections closed to stay within the limit on open files.")


class ClientConnection(Protocol):
    """What eviction needs of a connection."""

    transport: asyncio.Transport
    last_active: float

    @property
    def is_idle(self) -> bool: ...


def raise_file_limit() -> None:
    """Raise the soft limit on open files. It is often 1,024, for the sake of `select`, which is not used here."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def evict_idle_connections(connections: Collection[ClientConnection]) -> None:
    """Past the limit, close the connections that have been idle longest. If all others are busy, that is the newest."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY or len(connections) <= files - min(_SPARE_FILES, files // 2):
        return
    idle = [connection for connection in connections if connection.is_idle]
    for connection in heapq.nsmallest(
        1 + int(_SHARE_CLOSED * len(idle)), idle, key=lambda connection: connection.last_active
    ):
        _evictions.inc(not connection.transport.is_closing())
        connection.transport.abort()
