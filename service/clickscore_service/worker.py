"""One worker's parts, built, started and stopped together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from clickscore.errors import Unavailable
from clickscore.registry.repository import Repository
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.features.drift import publish_drift
from clickscore_service.lifecycle.idle import IdleWaiter
from clickscore_service.lifecycle.manager import ModelManager
from clickscore_service.lifecycle.servable import Resources
from clickscore_service.observability import aggregation, logs, metrics
from clickscore_service.prediction.predictor import Predictor
from clickscore_service.settings import ServiceSettings
from clickscore_service.stores.factory import open_store
from clickscore_service.stores.memory import MemoryStore

_UPKEEP_SECONDS = 1


class Worker:
    def __init__(self, settings: ServiceSettings, runtime: RuntimeOptions, private: Path) -> None:
        self.settings, self.runtime = settings, runtime
        snapshots = settings.inherited and settings.inherited.tables
        self._store = MemoryStore(settings.store.tables, snapshots) if snapshots else open_store(settings.store)
        model_thread = ThreadPoolExecutor(1, "model")
        self.predictor = Predictor(settings.timeout_ms, settings.degrade, model_thread)
        resources = Resources(
            self._store, runtime, settings.cache, model_thread, IdleWaiter(self.predictor.admission.idle)
        )
        self.manager = ModelManager(
            Repository(settings.repository), private, resources, settings.models, settings.poll_seconds
        )
        self.is_draining = False

    async def start(self) -> None:
        await self.manager.start()
        self._upkeep = asyncio.create_task(self._keep_up())
        if self.settings.inherited:
            await asyncio.sleep(0)  # so that the first report has the loaded versions' series
            aggregation.join(self.settings.inherited.aggregator)

    async def stop(self) -> None:
        self._upkeep.cancel()
        if self.settings.inherited:  # a scrape leaves the last counts with the parent
            self.update_metrics()
            with suppress(Unavailable):
                await asyncio.to_thread(aggregation.collect)
        await self.manager.stop()
        await self._store.close()

    def check_ready(self) -> None:
        """A store that is down does not count: it would take every replica out at once."""
        if self.is_draining:
            raise Unavailable("shutting down")
        self.manager.check_ready()

    def update_metrics(self) -> None:
        metrics.publish_tallies()
        loaded = self.manager.loaded()
        publish_drift([version.drift for version in loaded])
        metrics.keep_models(self.manager.models)
        caches = [cache for version in loaded for cache in version.lookup.fetcher.caches.values()]
        for cache in caches:
            cache.evict()
        towers = [version.engine.towers for version in loaded if version.engine.towers]
        for each in towers:
            each.publish_counts()
        metrics.cache_bytes.set(sum(cache.bytes for cache in caches) + sum(each.bytes for each in towers))
        metrics.in_flight.set(self.predictor.admission.in_flight)

    async def _keep_up(self) -> None:
        last_failure = None
        while True:
            try:
                self.update_metrics()
                last_failure = None
            except Exception as error:  # one failure must not end the caches' expiry and the metrics
                if repr(error) != last_failure:
                    logs.exception("could not update the metrics and caches")
                last_failure = repr(error)
            await asyncio.sleep(_UPKEEP_SECONDS)
