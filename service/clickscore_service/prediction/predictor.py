"""Walk one request through the stages, on one version."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import isfinite
from time import monotonic

import numpy as np

from clickscore.cpus import lower_thread_priority
from clickscore.errors import BundleError, ClickscoreError, DeadlinePassed, InputError, Overloaded, StoreDown
from clickscore.runtime.session import Scores
from clickscore_service.batching.admission import SMALL_LIST_BYTES, AdmissionController, Permit
from clickscore_service.batching.batcher import Job
from clickscore_service.features.encoded import ID_BYTES, EncodedRequest, bytes_held
from clickscore_service.features.warnings import FeatureWarnings
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import RunPlan
from clickscore_service.lifecycle.reconciler import ModelReconciler
from clickscore_service.lifecycle.routing import route
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import MAX_TIMEOUT_MS, PredictReply, PredictRequest
from clickscore_service.observability import logs, metrics

_MAX_SCORING_THREADS = 16  # one for each version with slow work; past that, they take turns
# Of the threads for slow requests. On a full core, 6 leaves them a fifth; with less, they get quick ones refused.
_SLOW_NICENESS = 6
_MOST_SHADOWS = 4
_SHADOW_TIMEOUT_MS = 10_000  # nobody waits for it: longer lets a slower shadow finish, and holds its request longer
_SHADOW_SECONDS_OF_QUEUE = 0.005  # with a longer queue, live requests need the time
_STORE_SHARE = 0.5  # of the time left, after which --degrade stops waiting for the store


@dataclass(slots=True)
class RequestContext:
    arrived: float
    has_left: Callable[[], bool]


def _admit_lists(
    admission: AdmissionController,
    ticket: Permit,
    engine: InferenceEngine,
    encoded: EncodedRequest,
    seconds_left: float,
) -> RunPlan:
    """The second half of admission: how long a request's lists are is known only once it is encoded."""
    if ID_BYTES * encoded.rows * sum(encoded.widths.values()) > SMALL_LIST_BYTES:
        admission.hold(ticket, bytes_held(encoded.lists.values()))
    plan = engine.planner.by_cells(encoded)
    admission.revise(ticket, engine, plan, seconds_left)
    return plan


class Predictor:
    def __init__(self, timeout_ms: float, degrade: bool, model_thread: Executor) -> None:
        self._timeout_ms, self._degrade = timeout_ms, degrade
        threads = ThreadPoolExecutor(_MAX_SCORING_THREADS, "scoring", partial(lower_thread_priority, _SLOW_NICENESS))
        self.admission = AdmissionController(threads, model_thread)
        # Shadows stand in no live request's queue, and get only the CPU time that those leave.
        idle_thread = ThreadPoolExecutor(1, "shadow", partial(lower_thread_priority, 19))
        self._shadow_admission = AdmissionController(idle_thread, model_thread, uses_loop=False)
        self._shadows: set[asyncio.Task[None]] = set()
        self._parse, self._lookup, self._encode, self._queue, self._model = (
            metrics.stage_duration.labels(stage).tally for stage in ("parse", "lookup", "encode", "queue", "model")
        )

    async def predict(self, model: ModelReconciler, request: PredictRequest, caller: RequestContext) -> PredictReply:
        routing = model.routing
        version = route(model.name, routing, request)
        try:
            scores, report = await self._score(version, request, caller)
        except (InputError, Overloaded, StoreDown):
            if version is routing.served or request.version or not routing.served:
                raise
            version = routing.served  # callers, or the store, may not have what the canary needs yet
            scores, report = await self._score(version, request, caller)
            metrics.canary_fallbacks.labels(model.name).inc()
        if routing.shadow and routing.shadow is not version and len(scores):
            self._offer_to_shadow(routing.shadow, request, scores)
        return PredictReply(model.name, version.version, scores.tolist(), **report.notes())

    async def _score(
        self, version: Servable, request: PredictRequest, caller: RequestContext, is_live: bool = True
    ) -> tuple[Scores, FeatureWarnings]:
        timeout_ms, started = min(request.timeout_ms or self._timeout_ms, MAX_TIMEOUT_MS), monotonic()
        seconds_left = caller.arrived + timeout_ms / 1000 - started
        engine, rows = version.engine, len(request.candidates)
        plan = engine.planner.by_rows(rows)
        admission = self.admission if is_live else self._shadow_admission
        ticket = admission.admit(engine, plan, rows, seconds_left)
        hold = partial(admission.hold, ticket)
        give_up_at = started + _STORE_SHARE * seconds_left if self._degrade else None
        try:
            if seconds_left <= 0:
                raise TimeoutError
            async with asyncio.timeout(seconds_left):
                gathered = await version.lookup.gather(request.context, request.candidates, give_up_at, hold)
                looked_up = monotonic()
                encoded = await version.lookup.encode(gathered)
                if not encoded.rows:
                    return np.empty(0), gathered.report
                if encoded.widths:
                    plan = _admit_lists(admission, ticket, engine, encoded, started + seconds_left - monotonic())
                queued, job = monotonic(), Job(engine, encoded, plan, caller.has_left, timeout_ms / 1000)
                ticket.line.lane.add(job)
                scores = await job.done
        except TimeoutError:
            raise DeadlinePassed(
                f"the deadline of {timeout_ms:g} ms passed; raise 'timeout_ms' or send fewer candidates"
            ) from None
        finally:
            admission.release(ticket)
        if not isfinite(scores.dot(scores)):
            raise BundleError(f"version {version.version} gave a score that is not a number; roll it back")
        if encoded.positions is not None:
            scores[encoded.positions] = scores.copy()
        if is_live:
            version.drift.note(encoded, scores)
            self._parse(started - caller.arrived)
            self._lookup(looked_up - started)
            self._encode(queued - looked_up)
            self._queue(job.started - queued)
            self._model(monotonic() - job.started)
        else:
            version.drift.note(None, scores)
        return scores, gathered.report

    def _offer_to_shadow(self, shadow: Servable, request: PredictRequest, live: Scores) -> None:
        if len(self._shadows) >= _MOST_SHADOWS or self.admission.longest_wait > _SHADOW_SECONDS_OF_QUEUE:
            metrics.shadow_requests.labels(shadow.name, "dropped").inc()
            return
        task = asyncio.create_task(self._compare(shadow, request, live))
        self._shadows.add(task)
        task.add_done_callback(self._shadows.discard)

    async def _compare(self, shadow: Servable, request: PredictRequest, live: Scores) -> None:
        patient = PredictRequest(request.candidates, context=request.context, timeout_ms=_SHADOW_TIMEOUT_MS)
        try:
            scores, _ = await self._score(shadow, patient, RequestContext(monotonic(), lambda: False), is_live=False)
        except (Overloaded, DeadlinePassed):
            metrics.shadow_requests.labels(shadow.name, "dropped").inc()
        except Exception as error:
            metrics.shadow_requests.labels(shadow.name, "failed").inc()
            if not isinstance(error, ClickscoreError):
                logs.exception("the shadow failed", model=shadow.name)
        else:
            metrics.shadow_requests.labels(shadow.name, "scored").inc()
            metrics.shadow_difference.labels(shadow.name).observe(np.abs(scores - live).mean())
