"""Coalesce concurrent reads of Redis, so that those that wait at the same moment share one round trip."""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from clickscore.errors import StoreDown
from clickscore_service.observability import logs, metrics
from clickscore_service.stores.redis.topologies import Probe, Topology, Values

# A round trip takes no further read once it has more keys and probes than this. A read is never split.
_MAX_COALESCED_KEYS = 4096  # more needs fewer round trips; fewer keeps a small read from waiting behind large ones
_REFUSAL_RETRY_SECONDS = 30.0  # shorter notices a mended ACL sooner, and sends more commands that fail

_Read = tuple[list[str], list[Probe], "asyncio.Future[tuple[Values, list[Any]]]"]


class CoalescingReader:
    """Sends the reads of one pass of the event loop together, and gives each caller its part of the replies.

    There is no timer: a read waits only for that pass to end, and for the topology to have room. It uses callbacks, so
    it starts no task for a read. It also tracks whether Redis is up and which commands it refuses, to log each once.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._waiting: list[_Read] = []
        self._in_flight = 0
        self._is_up = True
        self.refused_until: dict[str, float] = {}  # command -> when to try it again; kept until such a probe succeeds

    def read(self, keys: list[str], probes: list[Probe]) -> "asyncio.Future[tuple[Values, list[Any]]]":
        """Queue a read. Its future gives the keys' values and the probes' replies, or raises StoreDown.

        The reply to a probe that Redis refuses is None.
        """
        future: asyncio.Future[tuple[Values, list[Any]]] = asyncio.Future()
        self._waiting.append((keys, probes, future))
        if len(self._waiting) == 1:
            future.get_loop().call_soon(self._send_waiting)
        return future

    def allows(self, command: str) -> bool:
        """Whether `command` is worth sending: Redis has not refused it lately."""
        return command not in self.refused_until or self.refused_until[command] < monotonic()

    def report_refusal(self, command: str, error: Exception) -> None:
        """Hold `command` back for a while, and log its first refusal."""
        if command not in self.refused_until:
            cause = self._topology.address.describe(error)
            logs.warning(f"Redis refuses {command}; allow it, as docs/redis.md shows", cause=cause)
        self.refused_until[command] = monotonic() + _REFUSAL_RETRY_SECONDS

    def report_failure(self, error: Exception) -> StoreDown:
        """Count a failure, log it if Redis was up until now, and return the error to raise."""
        cause = self._topology.address.describe(error)
        metrics.store_errors.labels("timeout" if isinstance(error, TimeoutError) else "connection").inc()
        if self._is_up:
            self._is_up = False
            logs.warning("Redis is down", cause=cause)
        return StoreDown(f"the feature store is down: {cause}")

    def _send_waiting(self) -> None:
        """Send the waiting reads in as few round trips as the limits allow, and drop those that were cancelled."""
        while self._waiting and self._in_flight < self._topology.max_in_flight:
            keys: list[str] = []
            probes: list[Probe] = []
            reads, num_taken = [], 0
            for read in self._waiting:
                if len(keys) + len(probes) > _MAX_COALESCED_KEYS:
                    break
                num_taken += 1
                read_keys, read_probes, future = read
                if not future.cancelled():
                    reads.append(read)
                    keys += read_keys
                    probes += read_probes
            del self._waiting[:num_taken]
            if keys or probes:
                self._in_flight += 1
                self._topology.read(keys, probes, partial(self._on_replies, reads, bool(keys)))
            else:
                self._resolve(reads, [], [])

    def _on_replies(self, reads: list[_Read], has_keys: bool, replies: list[Any] | Exception) -> None:
        self._in_flight -= 1
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._send_waiting)
        if isinstance(replies, Exception):
            self._fail(reads, replies)
        elif not isinstance(values := replies.pop(0) if has_keys else [], list):
            self._fail(reads, values if isinstance(values, Exception) else ValueError("unexpected reply to MGET"))
        else:
            if not self._is_up:
                self._is_up = True
                logs.info("Redis answers again")
            self._resolve(reads, values, replies)

    def _resolve(self, reads: list[_Read], values: Values, replies: list[Any]) -> None:
        """Give each read its slice of a round trip's values and of its probes' replies."""
        first_value = first_reply = 0
        for keys, probes, future in reads:
            probe_replies = (
                self._replace_refusals(probes, replies[first_reply : first_reply + len(probes)]) if probes else []
            )
            if not future.cancelled():
                future.set_result((values[first_value : first_value + len(keys)], probe_replies))
            first_value += len(keys)
            first_reply += len(probes)

    def _replace_refusals(self, probes: list[Probe], replies: list[Any]) -> list[Any]:
        """Return `replies` with None for each refusal, and bring `refused_until` up to date."""
        for index, reply in enumerate(replies):
            if isinstance(reply, Exception):
                self.report_refusal(probes[index][0], reply)
                replies[index] = None
            elif self.refused_until:
                self.refused_until.pop(probes[index][0], None)
        return replies

    def _fail(self, reads: list[_Read], error: Exception) -> None:
        message = str(self.report_failure(error))
        for _, _, future in reads:
            if not future.cancelled():
                future.set_exception(StoreDown(message))
