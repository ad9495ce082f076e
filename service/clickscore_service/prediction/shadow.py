"""Shadow traffic: live requests scored again on the shadow version, off the reply path."""

import asyncio
from time import monotonic

import numpy as np

from clickscore.errors import ClickscoreError, DeadlinePassed, Overloaded
from clickscore_service.batching.admission import AdmissionController
from clickscore_service.batching.batcher import Probabilities
from clickscore_service.lifecycle.servable import Servable
from clickscore_service.messages import PredictRequest
from clickscore_service.observability import logs, metrics
from clickscore_service.prediction.pipeline import Prediction, RequestContext, ScoringPipeline

_MAX_IN_FLIGHT = 4  # more compares a larger share of a burst, and holds as many requests in memory
_MAX_LIVE_WAIT_SECONDS = 0.005  # of the live queues: more drops fewer shadow requests, and delays live ones more
_TIMEOUT_MS = 10_000  # nobody waits for it: longer lets a slower shadow finish, and holds its request for longer


class ShadowScorer:
    """Compares a shadow's scores with the live ones, in the metrics. Under load it drops its work.

    `pipeline` has queues of its own, so that no live request waits behind a shadow's. `live` is the live admission.
    """

    def __init__(self, pipeline: ScoringPipeline, live: AdmissionController) -> None:
        self._pipeline, self._live = pipeline, live
        self.tasks: set[asyncio.Task[None]] = set()

    def offer(self, shadow: Servable, live: Prediction) -> None:
        """Start scoring a live request on `shadow`, if there is time to spare."""
        if len(self.tasks) >= _MAX_IN_FLIGHT or self._live.longest_wait > _MAX_LIVE_WAIT_SECONDS:
            metrics.shadow_requests.labels(shadow.name, "dropped").inc()
            return
        shadow.leases.acquire()  # now, since it may be unloaded before the task starts
        task = asyncio.create_task(self._compare(shadow, live.request, live.probabilities))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        task.add_done_callback(shadow.leases.release)

    async def _compare(self, shadow: Servable, live_request: PredictRequest, live: Probabilities) -> None:
        request = PredictRequest(live_request.candidates, context=live_request.context, timeout_ms=_TIMEOUT_MS)
        try:
            prediction = await self._pipeline.score(shadow, request, RequestContext(monotonic()))
        except (Overloaded, DeadlinePassed):
            metrics.shadow_requests.labels(shadow.name, "dropped").inc()
        except Exception as error:
            metrics.shadow_requests.labels(shadow.name, "failed").inc()
            if not isinstance(error, ClickscoreError):
                logs.exception("the shadow failed", model=shadow.name)
        else:
            scores = prediction.probabilities
            shadow.drift.observe(None, scores)
            metrics.shadow_requests.labels(shadow.name, "scored").inc()
            for name in scores.keys() & live.keys():
                metrics.shadow_differences[name].labels(shadow.name).observe(np.abs(scores[name] - live[name]).mean())
