"""The stages of one request on one version: admit, look up, encode, queue and run."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import isfinite
from time import monotonic

import numpy as np

from clickscore.errors import BundleError, DeadlinePassed
from clickscore_service.batching.admission import SMALL_LIST_BYTES, AdmissionController, Permit
from clickscore_service.batching.batcher import Job, Probabilities
from clickscore_service.features.assembler import FetchedFeatures
from clickscore_service.features.encoded import ID_BYTES, EncodedRequest, bytes_held
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.inference.planner import RunPlan
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import MAX_TIMEOUT_MS, PredictRequest

# Of the time left, after which --degrade stops waiting for the store. More degrades fewer requests, and leaves the
# model less time.
_STORE_SHARE_OF_DEADLINE = 0.5


@dataclass(slots=True)
class RequestContext:
    """What a transport knows of a request beside its content."""

    arrived: float  # by `monotonic`; the deadline counts from here
    is_disconnected: Callable[[], bool] = bool  # by default, never
    request_id: str | None = None


@dataclass(slots=True)
class Prediction:
    """A scored request, with all that went into its scores."""

    request: PredictRequest
    context: RequestContext
    servable: Servable
    features: FetchedFeatures
    encoded: EncodedRequest
    probabilities: Probabilities  # in the order of the request's candidates
    stage_seconds: tuple[float, ...] = ()  # for each of `metrics.STAGES`; none if there was no candidate


class ScoringPipeline:
    """Scores requests within their deadlines, on the queues of one `admission`.

    With `degrade`, a store that is down or slow gives missing values in place of an error.
    """

    def __init__(self, admission: AdmissionController, default_timeout_ms: float, degrade: bool) -> None:
        self.admission, self._default_timeout_ms, self._degrade = admission, default_timeout_ms, degrade

    async def score(self, servable: Servable, request: PredictRequest, context: RequestContext) -> Prediction:
        """Score a request on a version, on which the caller holds a lease."""
        timeout_ms = min(request.timeout_ms or self._default_timeout_ms, MAX_TIMEOUT_MS)
        started, deadline = monotonic(), context.arrived + timeout_ms / 1000
        seconds_left = deadline - started
        engine, assembler, row_count = servable.engine, servable.assembler, len(request.candidates)
        plan = engine.planner.plan_by_rows(row_count)
        permit = self.admission.admit(engine, plan, row_count, seconds_left)
        count_list_bytes = partial(self.admission.count_list_bytes, permit)
        store_deadline = started + _STORE_SHARE_OF_DEADLINE * seconds_left if self._degrade else None
        try:
            if seconds_left <= 0:
                raise TimeoutError
            async with asyncio.timeout(seconds_left):
                features = await assembler.fetch(request.context, request.candidates, store_deadline, count_list_bytes)
                looked_up = monotonic()
                encoded = await assembler.encode(features)
                if not encoded.num_rows:
                    no_scores = {name: np.empty(0) for name in servable.manifest.outputs}
                    return Prediction(request, context, servable, features, encoded, no_scores)
                if encoded.list_widths:
                    plan = self._admit_lists(permit, engine, encoded, deadline - monotonic())
                queued = monotonic()
                job = Job(engine, servable.leases, encoded, plan, context.is_disconnected, timeout_ms / 1000)
                permit.queue.batcher.submit(job)
                probabilities = await job.done
        except TimeoutError:
            raise DeadlinePassed(
                f"the deadline of {timeout_ms:g} ms passed; raise 'timeout_ms' or send fewer candidates"
            ) from None
        finally:
            self.admission.release(permit)
        for scores in probabilities.values():
            if not isfinite(scores.dot(scores)):  # the quickest test of them all
                raise BundleError(f"version {servable.version} gave a score that is not a number; roll it back")
            if encoded.request_indices is not None:
                scores[encoded.request_indices] = scores.copy()
        stage_seconds = (
            started - context.arrived,
            looked_up - started,
            queued - looked_up,
            job.started - queued,
            monotonic() - job.started,
        )
        return Prediction(request, context, servable, features, encoded, probabilities, stage_seconds)

    def _admit_lists(
        self, permit: Permit, engine: InferenceEngine, encoded: EncodedRequest, seconds_left: float
    ) -> RunPlan:
        """Plan and admit a request again: how long its lists are is known only once it is encoded."""
        if ID_BYTES * encoded.num_rows * sum(encoded.list_widths.values()) > SMALL_LIST_BYTES:
            self.admission.count_list_bytes(permit, bytes_held(encoded.candidate_lists.values()))
        plan = engine.planner.plan_by_cells(encoded)
        self.admission.revise(permit, engine, plan, seconds_left)
        return plan
