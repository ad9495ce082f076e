"""Refuse at once what could not be answered in time. An idle server refuses nothing."""

import asyncio
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

from clickscore.errors import Overloaded
from clickscore_service.batching.batcher import REQUEST_OVERHEAD_SECONDS, Batcher
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import TIME_SLICE_SECONDS, RunPlan

MAX_IN_FLIGHT = 4096
MAX_ROWS_IN_FLIGHT = 200_000
MAX_LIST_BYTES_IN_FLIGHT = 64 * 2**20  # more lets more requests with long lists wait at once, in as much more memory
SMALL_LIST_BYTES = 64 * 2**10  # a request with no more is never refused for them, and is spared the counting

_WAITED_SHARE = 0.6  # of the time that a request has to spare, leaving room for the estimate to be wrong
_TOLERATED_GROWTH = 1.5  # of an estimate; with more, fewer look-ups are wasted, and more deadlines pass


@dataclass
class QueueLoad:
    """Requests that wait for each other, from admission to reply."""

    lane: Batcher
    requests: int = 0
    seconds: float = 0

    @property
    def wait(self) -> float:
        return self.seconds * self.lane.slowdown if self.requests else 0


@dataclass(slots=True)
class Permit:
    line: QueueLoad
    seconds: float
    rows: int
    list_bytes: int = 0


class AdmissionController:
    """A quick job runs on the event loop, where it costs no thread switch. A slow one must not block the loop.

    Each version has its own queues for slow jobs, and its own thread among `threads`, so that it waits for no other.
    """

    def __init__(self, threads: Executor, device_thread: Executor, uses_loop: bool = True) -> None:
        """`device_thread` is for engines that must all stay on one."""
        self._threads, self._device_thread = threads, device_thread
        self._quick = QueueLoad(Batcher(None)) if uses_loop else None
        self._slow_and_long: WeakKeyDictionary[InferenceEngine, tuple[QueueLoad, QueueLoad]] = WeakKeyDictionary()
        self.in_flight = self._rows = self._list_bytes = 0
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def longest_wait(self) -> float:
        return max((line.wait for line in chain([self._quick], *self._slow_and_long.values()) if line), default=0)

    def admit(self, engine: InferenceEngine, plan: RunPlan, rows: int, seconds_left: float) -> Permit:
        line = self._line(engine, plan)
        _check_wait(line, plan, seconds_left)
        if self.in_flight >= MAX_IN_FLIGHT or (self._rows + rows > MAX_ROWS_IN_FLIGHT and plan.slices):
            raise Overloaded("overloaded: too many requests are in flight; retry")
        ticket = Permit(line, plan.seconds + REQUEST_OVERHEAD_SECONDS, rows)
        self._count(ticket, 1)
        return ticket

    def revise(self, ticket: Permit, engine: InferenceEngine, plan: RunPlan, seconds_left: float) -> None:
        """Count a request by the plan that knows its lists. If that is much longer, it may yet be refused."""
        line, before = self._line(engine, plan), ticket.seconds
        ticket.line.requests -= 1
        ticket.line.seconds -= before
        try:
            if plan.seconds > _TOLERATED_GROWTH * before:
                _check_wait(line, plan, seconds_left)
        finally:  # the ticket is released either way; its work ends at the deadline
            ticket.line, ticket.seconds = line, min(plan.seconds, max(seconds_left, 0)) + REQUEST_OVERHEAD_SECONDS
            line.requests += 1
            line.seconds += ticket.seconds

    def hold(self, ticket: Permit, list_bytes: int) -> None:
        """Count the bytes that a request's lists take by now. Refuses it if the others' are over the limit."""
        if list_bytes > max(SMALL_LIST_BYTES, ticket.list_bytes):
            if self._list_bytes - ticket.list_bytes > MAX_LIST_BYTES_IN_FLIGHT:
                raise Overloaded("overloaded: too many long lists are in flight; retry")
            self._list_bytes += list_bytes - ticket.list_bytes
            ticket.list_bytes = list_bytes

    def _line(self, engine: InferenceEngine, plan: RunPlan) -> QueueLoad:
        if self._quick and not (plan.slices or plan.seconds > TIME_SLICE_SECONDS or engine.needs_one_thread):
            return self._quick
        if engine not in self._slow_and_long:
            lane = Batcher(self._device_thread if engine.needs_one_thread else self._threads)
            self._slow_and_long[engine] = QueueLoad(lane), QueueLoad(lane)
        return self._slow_and_long[engine][bool(plan.slices)]

    def release(self, ticket: Permit) -> None:
        self._count(ticket, -1)
        self._list_bytes -= ticket.list_bytes

    def _count(self, ticket: Permit, sign: int) -> None:
        ticket.line.requests += sign
        ticket.line.seconds += sign * ticket.seconds
        self.in_flight += sign
        self._rows += sign * ticket.rows
        if self.in_flight:
            self.idle.clear()
        else:
            self.idle.set()


def _check_wait(line: QueueLoad, plan: RunPlan, seconds_left: float) -> None:
    if line.requests and line.wait > _WAITED_SHARE * (seconds_left - plan.seconds):
        raise Overloaded(f"overloaded: the queue is about {line.wait * 1000:.0f} ms long; retry, or allow more time")
