"""The dynamic batcher. A batch is whatever is queued when the engine is free: there is no timer."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from clickscore.runtime.session import Scores, Tensors, probabilities
from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.features.encoded import EncodedRequest
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import RunPlan, Slice
from clickscore_service.leases import LeaseCounter

Probabilities = dict[str, Scores]  # by the name of the graph's output

# What a request costs beside its model. More overstates a queue of tiny requests, and less understates it.
REQUEST_OVERHEAD_SECONDS = 0.0001

# A time slice is the model work that is done on the event loop before it may read and write again. A longer one is
# cheaper, since requests that go through each stage together cost a quarter less; with a shorter one, each reply
# leaves sooner. So it grows with the queue, up to two limits.
_TIME_SLICE_SECONDS_PER_JOB = 0.0005
_MAX_TIME_SLICE_SECONDS = 0.008
_MAX_TIME_SLICE_SHARE_OF_DEADLINE = 0.1

_SLOWDOWN_DECAY = 0.98  # from one run to the next: more steadies the estimate, and less follows a change sooner
_INITIAL_SECONDS = 0.01  # of a slowdown of 1, assumed at the start: more takes longer to correct, less trusts one run
_SCANNED_JOBS_PER_FREE_ROW = 2  # more fills a batch from a more mixed queue, and takes longer


class ClientDisconnected(Exception):
    """The caller has gone, so its request was dropped."""


@dataclass(slots=True)
class Job:
    """An encoded request in a queue. Cancelling `done` withdraws it."""

    engine: InferenceEngine
    leases: LeaseCounter  # of the engine's version
    request: EncodedRequest
    plan: RunPlan
    is_disconnected: Callable[[], bool]
    timeout_seconds: float
    done: "asyncio.Future[Probabilities]" = field(default_factory=asyncio.Future)
    started: float = 0  # when its first run began
    partial_result: Probabilities | None = None  # of a sliced job, filled in slice by slice
    rows_scored: int = 0


class Batcher:
    """A queue of jobs, which it runs on the event loop, or one run at a time on `thread`.

    Small jobs of the same version share a run. A large job runs slice by slice, and takes turns with the others.
    """

    def __init__(self, thread: Executor | None, clock: Callable[[], float] = monotonic) -> None:
        self._thread, self._clock = thread, clock
        self._whole_jobs: deque[Job] = deque()
        self._sliced_jobs: deque[Job] = deque()
        self._sliced_is_next = self._is_running = False
        self._last_run_ended = 0.0
        self._elapsed_seconds = self._expected_seconds = _INITIAL_SECONDS  # decaying sums

    @property
    def slowdown(self) -> float:
        """The seconds that pass for each second of expected work, while there is work to do."""
        return self._elapsed_seconds / self._expected_seconds

    def submit(self, job: Job) -> None:
        """Queue a job. Those that arrive in the same iteration of the event loop can share its batch."""
        (self._sliced_jobs if job.plan.slices else self._whole_jobs).append(job)
        if not self._is_running:
            self._is_running, self._last_run_ended = True, self._clock()
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        """Run jobs for one time slice, or start one run on the thread."""
        loop, waiting = asyncio.get_running_loop(), self._whole_jobs
        if not self._thread and waiting and accept_backoff.should_yield(waiting[0].timeout_seconds):
            loop.call_soon(self._run)
            return
        began = self._clock()
        time_slice = min(_MAX_TIME_SLICE_SECONDS, _TIME_SLICE_SECONDS_PER_JOB * (len(waiting) - 1))
        while jobs := self._next_jobs():
            first, now = jobs[0], self._clock()
            time_slice = min(time_slice, _MAX_TIME_SLICE_SHARE_OF_DEADLINE * first.timeout_seconds)
            for job in jobs:
                job.started = job.started or now
            part = next(first.plan.slices) if first.plan.slices else None
            if first.plan.max_batch_rows:
                run = partial(first.engine.run_batch, [job.request for job in jobs])
            else:
                run = partial(first.engine.run_slice, first.request, part.indices if part else None)
            if self._thread:
                first.leases.acquire()  # the run may outlast its requests' deadlines, and so their leases
                loop.run_in_executor(self._thread, run).add_done_callback(partial(self._after_thread, jobs, part))
                return
            self._finish(jobs, part, run)
            if self._last_run_ended > began + time_slice and waiting:
                loop.call_soon(self._run)
                return
        self._is_running = False

    def _after_thread(self, jobs: list[Job], part: Slice | None, run: "asyncio.Future[Tensors]") -> None:
        jobs[0].leases.release()
        self._finish(jobs, part, run.result)
        self._run()

    def _next_jobs(self) -> list[Job]:
        """Take the jobs of the next run, from the two queues in turn. Empty if no job is left."""
        self._sliced_is_next = not self._sliced_is_next
        whole, sliced = self._whole_jobs, self._sliced_jobs
        for queue in (sliced, whole) if self._sliced_is_next else (whole, sliced):
            while queue:
                job = queue.popleft()
                if _is_wanted(job):
                    return self._take_batch(job) if job.plan.max_batch_rows else [job]
        return []

    def _take_batch(self, first: Job) -> list[Job]:
        """`first`, with the queued jobs of its version that fit beside it. The others keep their order."""
        batch, skipped = [first], []
        row_count, max_rows = first.request.num_rows, first.plan.max_batch_rows
        for _ in range(min(len(self._whole_jobs), _SCANNED_JOBS_PER_FREE_ROW * (max_rows - row_count))):
            job = self._whole_jobs.popleft()
            if job.engine is not first.engine or row_count + job.request.num_rows > min(
                max_rows, job.plan.max_batch_rows
            ):
                skipped.append(job)
            elif _is_wanted(job):
                batch.append(job)
                row_count, max_rows = row_count + job.request.num_rows, min(max_rows, job.plan.max_batch_rows)
        self._whole_jobs.extendleft(reversed(skipped))
        return batch

    def _finish(self, jobs: list[Job], part: Slice | None, get_outputs: Callable[[], Tensors]) -> None:
        """Hand a run's results to its jobs, and update the slowdown."""
        try:
            result = {name: probabilities(logits) for name, logits in get_outputs().items()}
        except Exception as error:  # it belongs to the callers; the batcher runs on
            for job in jobs:
                if not job.done.done():
                    job.done.set_exception(error)
            return
        start, expected_seconds = 0, 0.0
        if part:
            self._add_slice(jobs[0], part, result)
            expected_seconds = part.seconds + REQUEST_OVERHEAD_SECONDS
        else:
            for job in jobs:
                end = start + job.request.num_rows
                if not job.done.done():
                    job.done.set_result(_take_rows(result, start, end) if len(jobs) > 1 else result)
                start = end
                expected_seconds += job.plan.seconds + REQUEST_OVERHEAD_SECONDS
        now = self._clock()
        self._elapsed_seconds = self._elapsed_seconds * _SLOWDOWN_DECAY + now - self._last_run_ended
        self._expected_seconds = self._expected_seconds * _SLOWDOWN_DECAY + expected_seconds
        self._last_run_ended = now

    def _add_slice(self, job: Job, part: Slice, result: Probabilities) -> None:
        """Keep a slice's result. The job stays first in its queue until its last slice."""
        if job.partial_result is None:
            job.partial_result = {name: np.empty(job.request.num_rows) for name in result}
        for name, scores in result.items():
            job.partial_result[name][part.indices] = scores
        job.rows_scored += len(scores)
        if job.rows_scored < job.request.num_rows:
            self._sliced_jobs.appendleft(job)
        elif not job.done.done():
            job.done.set_result(job.partial_result)


def _take_rows(result: Probabilities, start: int, end: int) -> Probabilities:
    return {name: scores[start:end] for name, scores in result.items()}


def _is_wanted(job: Job) -> bool:
    """Whether anyone still waits for a job. One whose caller has gone is failed here."""
    if not job.done.done() and job.is_disconnected():
        job.done.set_exception(ClientDisconnected())
    return not job.done.done()
