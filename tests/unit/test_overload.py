"""Refusals leave time for answers, and no version's slow work stands in another's way."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from types import SimpleNamespace

import numpy as np
import pytest

from clickscore.errors import Overloaded
from clickscore_service.batching.accept_backoff import accept_backoff
from clickscore_service.features.encoded import EncodedRequest
from clickscore_service.features.warnings import FeatureWarnings
from clickscore_service.http import pacing
from clickscore_service.inference.planner import RunPlan
from clickscore_service.lifecycle.reconciler import RoutingTable
from clickscore_service.messages import PredictRequest
from clickscore_service.prediction.predictor import Predictor, RequestContext


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "monotonic", lambda: now.seconds)
    return (now := SimpleNamespace(seconds=100.0))


def test_refusals_of_a_fixed_pool_take_a_small_share_of_the_time(clock):
    async def refusals_in_a_second():
        pacer, held, count = pacing.RefusalPacer(), [], 0
        for tick in range(200):
            held = [turn for turn in held if not turn.done()]
            while len(held) < 400:  # each connection comes back as soon as it is refused
                held += filter(None, [pacer.turn(0.00001)])
                count += tick >= 100
            clock.seconds += 0.01
            pacer._release()
        return count

    assert 0.05 < asyncio.run(refusals_in_a_second()) * 0.00005 < 0.1


def test_refusals_are_prompt_while_few_and_for_a_pool_that_grows(clock):
    async def check():
        pacer = pacing.RefusalPacer()
        for _ in range(3000):
            clock.seconds += 1 / 3000
            assert pacer.turn(0.00001) is None
        held = list(filter(None, (pacer.turn(0.00001) for _ in range(1000))))
        for opened in (100, 0, 20):  # the first were waiting to be accepted already
            assert held and not any(turn.done() for turn in held)
            accept_backoff.accepted += opened
            pacer._release()
        assert all(turn.done() for turn in held)

    asyncio.run(check())


class Version:
    """Its requests count as half a second each, and run only while `may_run` is set."""

    name, needs_one_thread = "m", False

    def __init__(self, version):
        self.version, self.may_run, self.engine, self.lookup, self.planner = (
            version,
            threading.Event(),
            self,
            self,
            self,
        )
        self.drift = SimpleNamespace(note=lambda *_: None)

    def by_rows(self, rows):
        return RunPlan(0.5)

    async def gather(self, *_):
        return SimpleNamespace(report=FeatureWarnings())

    async def encode(self, _):
        return EncodedRequest({}, {}, {}, {}, 1, None)

    def run_slice(self, *_):
        self.niceness = os.nice(0)
        assert self.may_run.wait(30)
        return np.zeros(1, np.float32)


@pytest.mark.parametrize("as_shadow", [False, True])
def test_a_shadow_or_another_model_that_is_stuck_costs_live_requests_nothing(as_shadow):
    live, stuck, predictor = Version(1), Version(2), Predictor(1200, False, ThreadPoolExecutor(1))
    live.may_run.set()

    def predict(routing, timeout_ms=None):
        model, request = SimpleNamespace(name="m", routing=routing), PredictRequest([1], timeout_ms=timeout_ms)
        return predictor.predict(model, request, RequestContext(monotonic(), lambda: False))

    async def check():
        others = [] if as_shadow else [asyncio.create_task(predict(RoutingTable(stuck), 30_000)) for _ in range(4)]
        await asyncio.sleep(0)
        for _ in range(10):
            assert (await predict(RoutingTable(live, shadow=stuck if as_shadow else None))).scores == [0.5]
        if others:
            with pytest.raises(Overloaded):
                await predict(RoutingTable(stuck))
        stuck.may_run.set()
        await asyncio.gather(*others, *predictor._shadows)

    try:
        asyncio.run(check())
    finally:
        stuck.may_run.set()
    assert os.nice(0) < live.niceness <= stuck.niceness  # the event loop, which has the quick requests, comes first
