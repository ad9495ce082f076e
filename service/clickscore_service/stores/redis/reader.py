"""Round trips to Redis. Reads that wait at the same moment share one."""

import asyncio
from functools import partial
from time import monotonic
from typing import Any

from clickscore.errors import StoreDown
from clickscore_service.observability import logs, metrics
from clickscore_service.stores.redis.topologies import Probe, Topology, Values

_MOST_SHARED_KEYS = 4096  # more needs fewer round trips; fewer keeps a small read from waiting behind large ones
_SECONDS_REFUSED = 30.0  # shorter notices a mended ACL sooner, and sends more commands that fail


_Read = tuple[list[str], list[Probe], "asyncio.Future[tuple[Values, list[Any]]]"]


class Reader:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._waiting: list[_Read] = []
        self._in_flight = 0
        self._is_up = True
        self.refused_until: dict[str, float] = {}  # by command, until it next succeeds

    def read(self, keys: list[str], probes: list[Probe]) -> "asyncio.Future[tuple[Values, list[Any]]]":
        """The keys' values, and then each probe's reply, or None if Redis refuses it. Raises StoreDown."""
        future: asyncio.Future[tuple[Values, list[Any]]] = asyncio.Future()
        self._waiting.append((keys, probes, future))
        if len(self._waiting) == 1:
            future.get_loop().call_soon(self._send)
        return future

    def allows(self, command: str) -> bool:
        return command not in self.refused_until or self.refused_until[command] < monotonic()

    def note_refusal(self, command: str, error: Exception) -> None:
        if command not in self.refused_until:
            cause = self._topology.address.describe(error)
            logs.warning(f"Redis refuses {command}; allow it, as docs/redis.md shows", cause=cause)
        self.refused_until[command] = monotonic() + _SECONDS_REFUSED

    def store_down(self, error: Exception) -> StoreDown:
        cause = self._topology.address.describe(error)
        metrics.store_errors.labels("timeout" if isinstance(error, TimeoutError) else "connection").inc()
        if self._is_up:
            self._is_up = False
            logs.warning("Redis is down", cause=cause)
        return StoreDown(f"the feature store is down: {cause}")

    def _send(self) -> None:
        while self._waiting and self._in_flight < self._topology.most_in_flight:
            keys: list[str] = []
            probes: list[Probe] = []
            reads, taken = [], 0
            for read in self._waiting:
                if len(keys) + len(probes) > _MOST_SHARED_KEYS:
                    break
                taken += 1
                own_keys, own_probes, future = read
                if not future.cancelled():
                    reads.append(read)
                    keys += own_keys
                    probes += own_probes
            del self._waiting[:taken]
            if keys or probes:
                self._in_flight += 1
                self._topology.read(keys, probes, partial(self._answered, reads, bool(keys)))
            else:
                self._hand_out(reads, [], [])

    def _answered(self, reads: list[_Read], has_keys: bool, replies: list[Any] | Exception) -> None:
        self._in_flight -= 1
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._send)
        if isinstance(replies, Exception):
            self._fail(reads, replies)
        elif not isinstance(values := replies.pop(0) if has_keys else [], list):
            self._fail(reads, values if isinstance(values, Exception) else ValueError("unexpected reply to MGET"))
        else:
            if not self._is_up:
                self._is_up = True
                logs.info("Redis answers again")
            self._hand_out(reads, values, replies)

    def _hand_out(self, reads: list[_Read], values: Values, replies: list[Any]) -> None:
        first_value = first_reply = 0
        for keys, probes, future in reads:
            own = self._checked(probes, replies[first_reply : first_reply + len(probes)]) if probes else []
            if not future.cancelled():
                future.set_result((values[first_value : first_value + len(keys)], own))
            first_value += len(keys)
            first_reply += len(probes)

    def _checked(self, probes: list[Probe], replies: list[Any]) -> list[Any]:
        """With None for each refusal."""
        for at, reply in enumerate(replies):
            if isinstance(reply, Exception):
                self.note_refusal(probes[at][0], reply)
                replies[at] = None
            elif self.refused_until:
                self.refused_until.pop(probes[at][0], None)
        return replies

    def _fail(self, reads: list[_Read], error: Exception) -> None:
        message = str(self.store_down(error))
        for _, _, future in reads:
            if not future.cancelled():
                future.set_exception(StoreDown(message))
