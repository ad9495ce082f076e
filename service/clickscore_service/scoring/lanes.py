"""Queues in front of the graphs. A batch is whatever is waiting when its turn comes: there is no timer."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from clickscore.bundles.runtime import Logits, Scores, probabilities
from clickscore_service.features.lookup import Encoded
from clickscore_service.scoring.doorway import doorway
from clickscore_service.versions.engine import Engine

PLUMBING_SECONDS = 0.0001  # what a request costs beside its model, roughly

# A turn is the model work before the event loop may read and write again. With a short queue each reply should leave
# at once. With a long one, requests that go through each stage together cost a quarter less.
_TURN_SECONDS_PER_JOB, _LONGEST_TURN_SECONDS = 0.0005, 0.008
_TURN_SHARE_OF_DEADLINE = 0.1
_MEMORY = 0.98  # of the measured pace, from one run to the next


class CallerLeft(Exception):
    pass


@dataclass(slots=True)
class Job:
    engine: Engine
    request: Encoded
    has_left: Callable[[], bool]
    timeout: float  # seconds
    done: "asyncio.Future[Scores]" = field(default_factory=asyncio.Future)
    started: float = 0
    slices: list[Scores] = field(default_factory=list)


class Lane:
    """Runs jobs on the event loop, or one at a time on `thread`.

    A long job runs slice by slice, and takes turns with the short ones.
    """

    def __init__(self, thread: Executor | None) -> None:
        self._thread = thread
        self._short: deque[Job] = deque()
        self._long: deque[Job] = deque()
        self._long_is_next, self._is_running = False, False
        self._last_end, self._wall, self._work = 0.0, 0.01, 0.01

    @property
    def slowdown(self) -> float:
        """Seconds that pass for each second of expected work, while there is work to do."""
        return self._wall / self._work

    def add(self, job: Job) -> None:
        (self._long if job.request.rows > job.engine.slice_rows else self._short).append(job)
        if not self._is_running:
            self._is_running, self._last_end = True, monotonic()
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._thread and doorway.needs_the_loop():
            loop.call_soon(self._run)
            return
        began, turn = monotonic(), min(_LONGEST_TURN_SECONDS, _TURN_SECONDS_PER_JOB * (len(self._short) - 1))
        while jobs := self._next_jobs():
            first, now = jobs[0], monotonic()
            turn = min(turn, _TURN_SHARE_OF_DEADLINE * first.timeout)
            for job in jobs:
                job.started = job.started or now
            if first.request.rows > first.engine.most_batched:
                run = partial(first.engine.run_slice, first.request, len(first.slices) * first.engine.slice_rows)
            else:
                run = partial(first.engine.run_batch, [job.request for job in jobs])
            if self._thread:
                loop.run_in_executor(self._thread, run).add_done_callback(partial(self._after_thread, jobs))
                return
            self._finish(jobs, run)
            if self._last_end > began + turn and self._short:
                loop.call_soon(self._run)
                return
        self._is_running = False

    def _after_thread(self, jobs: list[Job], outcome: "asyncio.Future[Logits]") -> None:
        self._finish(jobs, outcome.result)
        self._run()

    def _next_jobs(self) -> list[Job]:
        self._long_is_next = not self._long_is_next
        for queue in (self._long, self._short) if self._long_is_next else (self._short, self._long):
            while queue:
                job = queue.popleft()
                if _is_wanted(job):
                    return self._batch_with(job) if job.request.rows <= job.engine.most_batched else [job]
        return []

    def _batch_with(self, first: Job) -> list[Job]:
        batch, passed_over, room = [first], [], first.engine.batch_rows - first.request.rows
        for _ in range(min(len(self._short), 2 * room)):
            job = self._short.popleft()
            if job.engine is not first.engine or job.request.rows > min(room, job.engine.most_batched):
                passed_over.append(job)
            elif _is_wanted(job):
                batch.append(job)
                room -= job.request.rows
        self._short.extendleft(reversed(passed_over))
        return batch

    def _finish(self, jobs: list[Job], result: Callable[[], Logits]) -> None:
        try:
            scores = probabilities(result())
        except Exception as error:  # it belongs to the callers; the lane runs on
            for job in jobs:
                if not job.done.done():
                    job.done.set_exception(error)
            return
        start, work = 0, 0.0
        for job in jobs:
            own = scores[start : start + job.request.rows]
            start, work = start + len(own), work + job.engine.seconds(len(own)) + PLUMBING_SECONDS
            job.slices.append(own)
            if len(job.slices) * job.engine.slice_rows < job.request.rows:
                self._long.appendleft(job)
            elif not job.done.done():
                job.done.set_result(np.concatenate(job.slices) if job.slices[1:] else own)
        now = monotonic()
        self._wall, self._work = self._wall * _MEMORY + now - self._last_end, self._work * _MEMORY + work
        self._last_end = now


def _is_wanted(job: Job) -> bool:
    if not job.done.done() and job.has_left():
        job.done.set_exception(CallerLeft())
    return not job.done.done()
