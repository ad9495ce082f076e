"""Admission and batching, on a fake clock and a fake engine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import wraps

import numpy as np
import pytest

from clickscore.errors import Overloaded
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import probabilities
from clickscore_service.batching import admission as limits
from clickscore_service.batching.admission import AdmissionController
from clickscore_service.batching.batcher import REQUEST_OVERHEAD_SECONDS, Batcher, ClientDisconnected, Job
from clickscore_service.inference.planner import RunPlan, Slice
from clickscore_service.leases import LeaseCounter


def on_a_loop(test):
    @wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class Clock:
    seconds = 100.0

    def __call__(self):
        return self.seconds


@dataclass
class Request:
    logits: np.ndarray

    @property
    def num_rows(self):
        return len(self.logits)


class Engine:
    """Gives each request's own numbers as its logits, and their negatives as a second output."""

    needs_device_thread = False

    def __init__(self, clock, seconds_per_run=0.0):
        self.clock, self.seconds_per_run, self.runs = clock, seconds_per_run, []
        self.leases, self.may_run = LeaseCounter(), threading.Event()
        self.may_run.set()

    def run_batch(self, requests):
        return self._run(np.concatenate([request.logits for request in requests]))

    def run_slice(self, request, indices):
        return self._run(request.logits if indices is None else request.logits[indices])

    def _run(self, logits):
        assert self.may_run.wait(30)
        self.clock.seconds += self.seconds_per_run
        self.runs.append(logits.tolist())
        if np.isnan(logits).any():
            raise RuntimeError("the graph failed")
        return {LOGIT: logits, "second": -logits}


@pytest.fixture
def clock():
    return Clock()


def submit(batcher, engine, logits, max_batch_rows=0, slice_rows=0, seconds=0.001, timeout=1, is_disconnected=bool):
    slices = (Slice(slice(start, start + slice_rows), seconds) for start in range(0, len(logits), slice_rows or 1))
    plan = RunPlan(seconds, max_batch_rows, slices if slice_rows else None)
    job = Job(engine, engine.leases, Request(np.array(logits, float)), plan, is_disconnected, timeout)
    batcher.submit(job)
    return job.done


@on_a_loop
async def test_queued_requests_share_a_batch_and_each_gets_its_own_rows_of_every_output(clock):
    batcher, engine, sent = Batcher(None, clock), Engine(clock), [[1], [2, 3], [4], [5, 6], [7]]
    results = await asyncio.gather(*(submit(batcher, engine, logits, max_batch_rows=5) for logits in sent))
    assert engine.runs == [[1, 2, 3, 4, 7], [5, 6]]
    for logits, result in zip(map(np.array, sent), results, strict=True):
        assert result[LOGIT].tolist() == probabilities(logits).tolist()
        assert result["second"].tolist() == probabilities(-logits).tolist()
    assert clock() == 100  # nothing waited for a timer


@on_a_loop
async def test_a_batch_holds_one_version_and_obeys_its_strictest_limit(clock):
    batcher, old, new = Batcher(None, clock), Engine(clock), Engine(clock)
    queued = [(old, 1, 9), (new, 2, 9), (old, 3, 2), (new, 4, 9), (old, 5, 9)]
    await asyncio.gather(*(submit(batcher, engine, [logit], max_rows) for engine, logit, max_rows in queued))
    assert (old.runs, new.runs) == ([[1, 3], [5]], [[2, 4]])


@on_a_loop
async def test_a_sliced_request_takes_turns_with_whole_ones(clock):
    batcher, engine = Batcher(None, clock), Engine(clock)
    sliced = submit(batcher, engine, [1, 2, 3, 4, 5], slice_rows=2)
    await asyncio.gather(sliced, submit(batcher, engine, [8]), submit(batcher, engine, [9]))
    assert engine.runs == [[1, 2], [8], [3, 4], [9], [5]]
    assert sliced.result()["second"].tolist() == probabilities(-np.arange(1.0, 6)).tolist()


@pytest.mark.parametrize(("queued", "deadline", "runs"), [(2, 1, 1), (9, 1, 3), (100, 1, 6), (100, 0.02, 2)])
@on_a_loop
async def test_a_time_slice_grows_with_the_queue_up_to_8_ms_or_a_tenth_of_the_deadline(clock, queued, deadline, runs):
    batcher, engine = Batcher(None, clock), Engine(clock, seconds_per_run=0.0015)
    jobs = [submit(batcher, engine, [1], timeout=deadline) for _ in range(queued)]
    await asyncio.sleep(0)
    assert len(engine.runs) == runs
    await asyncio.gather(*jobs)
    assert len(engine.runs) == queued


@on_a_loop
async def test_work_that_nobody_waits_for_is_dropped_and_a_failure_stays_with_its_run(clock):
    batcher, engine = Batcher(None, clock), Engine(clock)
    submit(batcher, engine, [1]).cancel()
    jobs = [submit(batcher, engine, [2], is_disconnected=lambda: True), submit(batcher, engine, [np.nan])]
    results = await asyncio.gather(*jobs, submit(batcher, engine, [4]), return_exceptions=True)
    assert list(map(type, results)) == [ClientDisconnected, RuntimeError, dict]
    assert len(engine.runs) == 2 and engine.runs[1] == [4]


@on_a_loop
async def test_a_run_on_a_thread_keeps_its_version_open_after_its_request_has_timed_out(clock):
    engine = Engine(clock)
    engine.may_run.clear()
    with ThreadPoolExecutor(1) as thread:
        with engine.leases:
            job = submit(Batcher(thread, clock), engine, [1])
            await asyncio.sleep(0)
            job.cancel()
        closing = asyncio.create_task(engine.leases.wait_until_released())
        for _ in range(5):
            await asyncio.sleep(0)
        was_open = not closing.done()
        engine.may_run.set()
        await asyncio.wait_for(closing, 30)
    assert was_open and engine.runs == [[1]]


def admit_all(admission, engine, plan, seconds_left, row_count=1):
    permits = []
    with pytest.raises(Overloaded):
        while True:
            permits.append(admission.admit(engine, plan, row_count, seconds_left))
    return permits


def test_a_request_is_refused_once_it_would_wait_most_of_its_time_and_an_idle_server_refuses_none(clock):
    admission, engine = AdmissionController(None, None, clock=clock), Engine(clock)
    plan = RunPlan(0.001 - REQUEST_OVERHEAD_SECONDS)
    permits = admit_all(admission, engine, plan, seconds_left=0.05)
    assert len(permits) == admission.in_flight == 30 and not admission.idle.is_set()
    permits.append(admission.admit(engine, plan, 1, seconds_left=1))
    for permit in permits:
        admission.release(permit)
    assert admission.idle.is_set() and admission.longest_wait == 0
    assert admission.admit(engine, RunPlan(10), 1, seconds_left=0.001)


@on_a_loop
async def test_admission_learns_that_the_machine_is_slower_than_planned(clock):
    admission, engine = AdmissionController(None, None, clock=clock), Engine(clock, seconds_per_run=0.003)
    plan = RunPlan(0.001 - REQUEST_OVERHEAD_SECONDS)
    for _ in range(300):
        permit = admission.admit(engine, plan, 1, 1)
        await submit(permit.queue.batcher, engine, [1], seconds=plan.seconds)
        admission.release(permit)
        clock.seconds += 5  # idle time is not slowness
    assert permit.queue.batcher.slowdown == pytest.approx(3, rel=0.01)
    assert len(admit_all(admission, engine, plan, seconds_left=0.05)) == 10


def test_each_versions_slow_requests_and_its_sliced_ones_wait_apart(clock):
    admission, busy, other = AdmissionController(None, None, clock=clock), Engine(clock), Engine(clock)
    sliced = RunPlan(0.1, 0, iter([None]))
    assert len(admit_all(admission, busy, sliced, seconds_left=1)) == 6
    for engine, plan in [(busy, RunPlan(0.001)), (busy, RunPlan(0.1)), (other, sliced)]:
        assert admission.admit(engine, plan, 1, seconds_left=0.15).queue.requests == 1


def test_requests_and_rows_in_flight_are_limited_whatever_the_deadline(clock):
    admission, engine = AdmissionController(None, None, clock=clock), Engine(clock)
    large = admit_all(admission, engine, RunPlan(0, 0, iter([None])), 60, row_count=10_000)
    assert len(large) == limits.MAX_ROWS_IN_FLIGHT // 10_000
    assert len(admit_all(admission, engine, RunPlan(0), 60)) == limits.MAX_IN_FLIGHT - len(large)


def test_a_request_whose_lists_make_it_slow_changes_queue_and_may_yet_be_refused(clock):
    admission, engine = AdmissionController(None, None, clock=clock), Engine(clock)
    first, second = (admission.admit(engine, RunPlan(0.001), 1, 1) for _ in range(2))
    quick_queue = first.queue
    admission.revise(first, engine, RunPlan(0.5), 1)
    with pytest.raises(Overloaded):
        admission.revise(second, engine, RunPlan(0.5), 1)
    assert quick_queue.requests == 0 and first.queue.requests == 2
    for permit in (first, second):
        admission.release(permit)
    assert (first.queue.requests, first.queue.seconds, quick_queue.seconds) == pytest.approx((0, 0, 0), abs=1e-12)
