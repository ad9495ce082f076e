"""Queues in front of the graphs. A batch is whatever is waiting when its turn comes: there is no timer."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from clickscore.runtime.session import Logits, Scores, probabilities
from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.features.encoded import EncodedRequest, RowIndex
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import RunPlan, Slice

REQUEST_OVERHEAD_SECONDS = 0.0001  # what a request costs beside its model, roughly

# A turn is the model work before the event loop may read and write again. With a short queue each reply should leave
# at once. With a long one, requests that go through each stage together cost a quarter less.
_TURN_SECONDS_PER_JOB, _LONGEST_TURN_SECONDS = 0.0005, 0.008
_TURN_SHARE_OF_DEADLINE = 0.1
_MEMORY = 0.98  # of the measured pace, from one run to the next


class ClientDisconnected(Exception):
    pass


@dataclass(slots=True)
class Job:
    engine: InferenceEngine
    request: EncodedRequest
    plan: RunPlan
    has_left: Callable[[], bool]
    timeout: float  # seconds
    done: "asyncio.Future[Scores]" = field(default_factory=asyncio.Future)
    started: float = 0
    scores: Scores | None = None  # filled in slice by slice
    rows_scored: int = 0


class Batcher:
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
        (self._long if job.plan.slices else self._short).append(job)
        if not self._is_running:
            self._is_running, self._last_end = True, monotonic()
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._thread and self._short and accept_backoff.needs_the_loop(self._short[0].timeout):
            loop.call_soon(self._run)
            return
        began, turn = monotonic(), min(_LONGEST_TURN_SECONDS, _TURN_SECONDS_PER_JOB * (len(self._short) - 1))
        while jobs := self._next_jobs():
            first, now = jobs[0], monotonic()
            turn = min(turn, _TURN_SHARE_OF_DEADLINE * first.timeout)
            for job in jobs:
                job.started = job.started or now
            part = next(first.plan.slices) if first.plan.slices else None
            if first.plan.batch_rows:
                run = partial(first.engine.run_batch, [job.request for job in jobs])
            else:
                run = partial(first.engine.run_slice, first.request, part[0] if part else None)
            if self._thread:
                loop.run_in_executor(self._thread, run).add_done_callback(partial(self._after_thread, jobs, part))
                return
            self._finish(jobs, part, run)
            if self._last_end > began + turn and self._short:
                loop.call_soon(self._run)
                return
        self._is_running = False

    def _after_thread(self, jobs: list[Job], part: Slice | None, outcome: "asyncio.Future[Logits]") -> None:
        self._finish(jobs, part, outcome.result)
        self._run()

    def _next_jobs(self) -> list[Job]:
        self._long_is_next = not self._long_is_next
        for queue in (self._long, self._short) if self._long_is_next else (self._short, self._long):
            while queue:
                job = queue.popleft()
                if _is_wanted(job):
                    return self._batch_with(job) if job.plan.batch_rows else [job]
        return []

    def _batch_with(self, first: Job) -> list[Job]:
        batch, passed_over, rows, most_rows = [first], [], first.request.rows, first.plan.batch_rows
        for _ in range(min(len(self._short), 2 * (most_rows - rows))):
            job = self._short.popleft()
            if job.engine is not first.engine or rows + job.request.rows > min(most_rows, job.plan.batch_rows):
                passed_over.append(job)
            elif _is_wanted(job):
                batch.append(job)
                rows, most_rows = rows + job.request.rows, min(most_rows, job.plan.batch_rows)
        self._short.extendleft(reversed(passed_over))
        return batch

    def _finish(self, jobs: list[Job], part: Slice | None, result: Callable[[], Logits]) -> None:
        try:
            scores = probabilities(result())
        except Exception as error:  # it belongs to the callers; the lane runs on
            for job in jobs:
                if not job.done.done():
                    job.done.set_exception(error)
            return
        start, work = 0, 0.0
        if part:
            self._add_slice(jobs[0], part[0], scores)
            work = part[1] + REQUEST_OVERHEAD_SECONDS
        else:
            for job in jobs:
                if not job.done.done():
                    job.done.set_result(scores[start : start + job.request.rows])
                start, work = start + job.request.rows, work + job.plan.seconds + REQUEST_OVERHEAD_SECONDS
        now = monotonic()
        self._wall, self._work = self._wall * _MEMORY + now - self._last_end, self._work * _MEMORY + work
        self._last_end = now

    def _add_slice(self, job: Job, rows: RowIndex, scores: Scores) -> None:
        if job.scores is None:
            job.scores = np.empty(job.request.rows)
        job.scores[rows] = scores
        job.rows_scored += len(scores)
        if job.rows_scored < job.request.rows:
            self._long.appendleft(job)
        elif not job.done.done():
            job.done.set_result(job.scores)


def _is_wanted(job: Job) -> bool:
    if not job.done.done() and job.has_left():
        job.done.set_exception(ClientDisconnected())
    return not job.done.done()
