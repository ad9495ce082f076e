"""Admission control: refuse at once what could not be answered in time. An idle server refuses nothing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import NamedTuple

from clickscore.errors import Overloaded
from clickscore_service.batching.batcher import REQUEST_OVERHEAD_SECONDS, Batcher
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import TIME_SLICE_SECONDS, RunPlan

# Limits on what is admitted at once. More of each absorbs a larger burst of requests with long deadlines, in as much
# more memory.
MAX_IN_FLIGHT = 4096
MAX_ROWS_IN_FLIGHT = 200_000  # it refuses only requests that run in slices
MAX_LIST_BYTES_IN_FLIGHT = 64 * 2**20
SMALL_LIST_BYTES = 64 * 2**10  # not counted up to this: more spares more requests the counting, and bounds memory less

# Of the time that a request has to spare, the most that it may expect to wait. More refuses fewer, and leaves less
# room for the estimate to be wrong.
_MAX_WAIT_SHARE = 0.6
_TOLERATED_GROWTH = 1.5  # of an estimate, in `revise`: with more, fewer look-ups are wasted, and more deadlines pass


@dataclass
class QueueLoad:
    """The requests that wait for each other on one batcher, counted from admission to reply."""

    batcher: Batcher
    requests: int = 0
    seconds: float = 0  # of expected work

    @property
    def wait(self) -> float:
        """The seconds that a new request can expect to wait."""
        return self.seconds * self.batcher.slowdown if self.requests else 0


class _ThreadQueues(NamedTuple):
    """One version's whole and sliced requests. They alternate on its batcher, so each kind's wait is counted apart."""

    whole: QueueLoad  # requests that one run takes
    sliced: QueueLoad


@dataclass(slots=True)
class Permit:
    """An admitted request's share of the limits, until it is released."""

    queue: QueueLoad
    seconds: float
    row_count: int
    list_bytes: int = 0


class AdmissionController:
    """Admits requests, and assigns each to a batcher. For the event loop only.

    Quick requests of all versions share one batcher on the event loop, which spares them a thread switch. A slow one
    must not block the loop, so each version has a batcher of its own for those, which runs on one of `threads`, or on
    `device_thread` if its engine needs that. Without `runs_on_loop`, all requests count as slow.
    """

    def __init__(
        self,
        threads: Executor,
        device_thread: Executor,
        runs_on_loop: bool = True,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._threads, self._device_thread, self._clock = threads, device_thread, clock
        self._loop_queue = QueueLoad(Batcher(None, clock)) if runs_on_loop else None
        self._thread_queues: dict[InferenceEngine, _ThreadQueues] = {}
        self.in_flight = self._row_count = self._list_bytes = 0
        self.idle = asyncio.Event()  # set while no request is in flight
        self.idle.set()

    @property
    def longest_wait(self) -> float:
        queues = chain([self._loop_queue], *self._thread_queues.values())
        return max((queue.wait for queue in queues if queue), default=0)

    def admit(self, engine: InferenceEngine, plan: RunPlan, row_count: int, seconds_left: float) -> Permit:
        """Count a request in, or raise Overloaded."""
        queue = self._queue_for(engine, plan)
        _check_wait(queue, plan, seconds_left)
        if self.in_flight >= MAX_IN_FLIGHT or (self._row_count + row_count > MAX_ROWS_IN_FLIGHT and plan.slices):
            raise Overloaded("overloaded: too many requests are in flight; retry")
        permit = Permit(queue, plan.seconds + REQUEST_OVERHEAD_SECONDS, row_count)
        self._count(permit, 1)
        return permit

    def revise(self, permit: Permit, engine: InferenceEngine, plan: RunPlan, seconds_left: float) -> None:
        """Count a request by the plan that knows its lists. If that is much longer, it may yet be refused."""
        queue, first_estimate = self._queue_for(engine, plan), permit.seconds
        permit.queue.requests -= 1
        permit.queue.seconds -= first_estimate
        try:
            if plan.seconds > _TOLERATED_GROWTH * first_estimate:
                _check_wait(queue, plan, seconds_left)
        finally:  # the permit is released either way; its work ends at the deadline
            permit.queue, permit.seconds = queue, min(plan.seconds, max(seconds_left, 0)) + REQUEST_OVERHEAD_SECONDS
            queue.requests += 1
            queue.seconds += permit.seconds

    def count_list_bytes(self, permit: Permit, list_bytes: int) -> None:
        """Count the bytes that a request's lists take by now. Refuses it if the others' are over the limit."""
        if list_bytes > max(SMALL_LIST_BYTES, permit.list_bytes):
            if self._list_bytes - permit.list_bytes > MAX_LIST_BYTES_IN_FLIGHT:
                raise Overloaded("overloaded: too many long lists are in flight; retry")
            self._list_bytes += list_bytes - permit.list_bytes
            permit.list_bytes = list_bytes

    def release(self, permit: Permit) -> None:
        self._count(permit, -1)
        self._list_bytes -= permit.list_bytes

    def remove_queues(self, engine: InferenceEngine) -> None:
        """Forget a version that has no request left."""
        self._thread_queues.pop(engine, None)

    def _queue_for(self, engine: InferenceEngine, plan: RunPlan) -> QueueLoad:
        if self._loop_queue and not (plan.slices or plan.seconds > TIME_SLICE_SECONDS or engine.needs_device_thread):
            return self._loop_queue
        if engine not in self._thread_queues:
            batcher = Batcher(self._device_thread if engine.needs_device_thread else self._threads, self._clock)
            self._thread_queues[engine] = _ThreadQueues(QueueLoad(batcher), QueueLoad(batcher))
        queues = self._thread_queues[engine]
        return queues.sliced if plan.slices else queues.whole

    def _count(self, permit: Permit, sign: int) -> None:
        permit.queue.requests += sign
        permit.queue.seconds += sign * permit.seconds
        self.in_flight += sign
        self._row_count += sign * permit.row_count
        if self.in_flight:
            self.idle.clear()
        else:
            self.idle.set()


def _check_wait(queue: QueueLoad, plan: RunPlan, seconds_left: float) -> None:
    if queue.requests and queue.wait > _MAX_WAIT_SHARE * (seconds_left - plan.seconds):
        raise Overloaded(f"overloaded: the queue is about {queue.wait * 1000:.0f} ms long; retry, or allow more time")
