"""One worker process's parts, built, connected, started and stopped together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from clickscore.cpus import lower_thread_priority
from clickscore.errors import Unavailable
from clickscore.registry.repository import Repository
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.batching.admission import AdmissionController
from clickscore_service.features.drift import publish_drift
from clickscore_service.lifecycle.idle import IdleWaiter
from clickscore_service.lifecycle.manager import ModelManager
from clickscore_service.lifecycle.servable import Resources, Servable
from clickscore_service.observability import aggregation, logs, metrics
from clickscore_service.prediction.pipeline import Prediction, ScoringPipeline
from clickscore_service.prediction.predictor import Predictor
from clickscore_service.prediction.shadow import ShadowScorer
from clickscore_service.settings import ServiceSettings
from clickscore_service.stores.factory import open_store

_UPKEEP_SECONDS = 1  # less frees expired records and refreshes the gauges sooner, and takes more of the event loop
_MAX_SCORING_THREADS = 16  # one for each version with slow requests; with fewer, versions wait for each other
# Of the threads for slow requests. On a full core, 6 leaves them a fifth; with less, they get quick ones refused.
_SLOW_NICENESS = 6
_SHADOW_NICENESS = 19  # the lowest priority that there is


class Worker:
    """All that one process needs to serve, except a transport. `cache_dir` is for its copies of bundles."""

    def __init__(self, settings: ServiceSettings, runtime: RuntimeOptions, cache_dir: Path) -> None:
        self.settings, self.runtime = settings, runtime
        self.is_draining = False
        self._store = open_store(settings.store, settings.shared.tables if settings.shared else None)

        device_thread = ThreadPoolExecutor(1, "model")
        slow_threads = _thread_pool("scoring", _MAX_SCORING_THREADS, _SLOW_NICENESS)
        self._admission = AdmissionController(slow_threads, device_thread)
        shadow_thread = _thread_pool("shadow", 1, _SHADOW_NICENESS)
        self._shadow_admission = AdmissionController(shadow_thread, device_thread, runs_on_loop=False)

        idle = IdleWaiter(self._admission.idle)
        resources = Resources(self._store, runtime, settings.cache, cache_dir, device_thread, idle, self._on_closed)
        self.manager = ModelManager(Repository(settings.repository), resources, settings.models, settings.poll_seconds)

        pipeline = partial(ScoringPipeline, default_timeout_ms=settings.timeout_ms, degrade=settings.degrade)
        self._shadows = ShadowScorer(pipeline(self._shadow_admission), self._admission)
        self.predictor = Predictor(self.manager, pipeline(self._admission), self._on_scored, settings.log_requests)

    def _on_scored(self, prediction: Prediction) -> None:
        """Do all that follows a live prediction: count it, and offer it to the shadow."""
        servable, scores = prediction.servable, prediction.probabilities
        if not len(scores[LOGIT]):
            return
        servable.drift.observe(prediction.encoded, scores)
        metrics.observe_stages(prediction.stage_seconds)
        model = self.manager.models.get(servable.name)
        if model and (shadow := model.routing.shadow) and shadow is not servable:
            self._shadows.offer(shadow, prediction)

    def _on_closed(self, servable: Servable) -> None:
        for admission in (self._admission, self._shadow_admission):
            admission.remove_queues(servable.engine)

    async def start(self) -> None:
        """Load the models, and keep following the repository."""
        await self.manager.start()
        self._upkeep = asyncio.create_task(self._keep_up())
        if self.settings.shared:
            await asyncio.sleep(0)  # so that the first report has the loaded versions' series
            aggregation.join(self.settings.shared.aggregator)

    async def stop(self) -> None:
        self._upkeep.cancel()
        if self.settings.shared:  # a scrape leaves the last counts with the parent
            self.update_metrics()
            with suppress(Unavailable):
                await asyncio.to_thread(aggregation.collect)
        await self.manager.stop()
        await self._store.close()

    def check_ready(self) -> None:
        """Raise Unavailable unless it should get traffic.

        A store that is down does not count: that would take every replica out at once.
        """
        if self.is_draining:
            raise Unavailable("shutting down")
        self.manager.check_ready()

    def update_metrics(self) -> None:
        """Publish what is counted in bulk, set the gauges, and drop the caches' expired records."""
        servables = self.manager.servables()
        publish_drift([servable.drift for servable in servables])
        caches = [cache for servable in servables for cache in servable.assembler.fetcher.caches.values()]
        for cache in caches:
            cache.evict()
        tower_caches = [servable.engine.towers for servable in servables if servable.engine.towers]
        for towers in tower_caches:
            towers.publish_counts()
        metrics.cache_bytes.set(sum(cache.bytes for cache in caches) + sum(towers.bytes for towers in tower_caches))
        metrics.in_flight.set(self._admission.in_flight)
        metrics.set_history_ages(
            {
                name: (age.stale_seconds() is not None, age.refreshed, age.last_impression)
                for name, model in self.manager.models.items()
                if model.routing.served and (age := model.routing.served.assembler.history_age) and age.refreshed
            }
        )

    async def _keep_up(self) -> None:
        last_failure = None
        while True:
            try:
                self.update_metrics()
                await asyncio.gather(*(servable.update_history_age() for servable in self.manager.servables()))
                last_failure = None
            except Exception as error:  # one failure must not end the caches' expiry and the metrics
                if repr(error) != last_failure:
                    logs.exception("could not update the metrics and caches")
                last_failure = repr(error)
            await asyncio.sleep(_UPKEEP_SECONDS)


def _thread_pool(name: str, max_threads: int, niceness: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_threads, name, partial(lower_thread_priority, niceness))
