"""No version's slow work stands in another's way."""

import asyncio
import os
import threading
from time import monotonic
from types import SimpleNamespace

import numpy as np
import pytest

from clickscore.errors import Overloaded
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.features.encoded import EncodedRequest
from clickscore_service.features.warnings import FeatureWarnings
from clickscore_service.inference.planner import RunPlan
from clickscore_service.leases import LeaseCounter
from clickscore_service.lifecycle.routing import RoutingTable
from clickscore_service.messages import PredictRequest
from clickscore_service.prediction.pipeline import RequestContext
from clickscore_service.settings import ServiceSettings
from clickscore_service.worker import Worker


class Version:
    """Its requests count as half a second each, and run only while `may_run` is set."""

    needs_device_thread = False

    def __init__(self, name, version):
        self.name, self.version, self.may_run, self.leases = name, version, threading.Event(), LeaseCounter()
        self.engine = self.assembler = self.planner = self
        self.drift = SimpleNamespace(observe=lambda *_: None)

    def plan_by_rows(self, rows):
        return RunPlan(0.5)

    async def fetch(self, *_):
        return SimpleNamespace(warnings=FeatureWarnings())

    async def encode(self, _):
        return EncodedRequest({}, {}, {}, {}, 1, None)

    def run_slice(self, *_):
        self.niceness = os.nice(0)
        assert self.may_run.wait(30)
        return {LOGIT: np.zeros(1, np.float32)}


@pytest.mark.parametrize("as_shadow", [False, True])
def test_a_shadow_or_another_model_that_is_stuck_costs_live_requests_nothing(as_shadow, tmp_path):
    live, stuck = Version("live", 1), Version("stuck", 2)
    worker = Worker(ServiceSettings(str(tmp_path), timeout_ms=1200), RuntimeOptions(), tmp_path)
    for name, routing in (
        ("live", RoutingTable(live, shadow=stuck if as_shadow else None)),
        ("stuck", RoutingTable(stuck)),
    ):
        worker.manager.models[name] = SimpleNamespace(name=name, routing=routing)
    live.may_run.set()

    def predict(model, timeout_ms=None):
        return worker.predictor.predict(PredictRequest([1], model, timeout_ms=timeout_ms), RequestContext(monotonic()))

    async def check():
        others = [] if as_shadow else [asyncio.create_task(predict("stuck", 30_000)) for _ in range(4)]
        await asyncio.sleep(0)
        for _ in range(10):
            assert (await predict("live")).scores == [0.5]
        if others:
            with pytest.raises(Overloaded):
                await predict("stuck")
        stuck.may_run.set()
        await asyncio.gather(*others, *worker._shadows.tasks)

    try:
        asyncio.run(check())
    finally:
        stuck.may_run.set()
    assert os.nice(0) < live.niceness <= stuck.niceness  # the event loop, which has the quick requests, comes first
