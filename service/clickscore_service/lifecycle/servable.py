"""A servable: one version that is ready for traffic, with its encoder, caches and graphs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any

from clickscore.bundle.bundle import Bundle
from clickscore.errors import InputError, StoreDown
from clickscore.memory import return_freed_memory
from clickscore.runtime.session import RuntimeOptions
from clickscore.sources import FromRecord
from clickscore_service.features.assembler import FeatureAssembler
from clickscore_service.features.drift import DriftCounter
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.leases import LeaseCounter
from clickscore_service.lifecycle.idle import IdleWaiter
from clickscore_service.lifecycle.local_cache import LocalBundle
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore, stored_entities

_PREFILL_KEYS_PER_STEP = 64  # more fills the caches sooner, and holds a request that arrives meanwhile up for longer
_TOWER_SHARE_OF_CACHE = 0.5  # more keeps more ads' towers, and fewer ads' records

_one_capturing_load = Lock()  # else one load's sessions would put off the captures that another is checking


@dataclass(frozen=True)
class Resources:
    """What all of a worker's servables share."""

    store: FeatureStore
    runtime: RuntimeOptions
    cache: CacheSettings
    cache_dir: Path  # for the private copies of bundles
    device_thread: Executor
    idle: IdleWaiter
    on_closed: Callable[["Servable"], None]


class Servable:
    """A loaded version. Building it copies, verifies and warms its bundle, and blocks.

    Whatever uses it across an `await` holds one of its `leases`, and `close` waits for the last.
    """

    def __init__(self, name: str, version: int, files: LocalBundle, resources: Resources) -> None:
        self.name, self.version, self._resources = name, version, resources
        self.leases = LeaseCounter()
        with ExitStack() as loading:
            bundle, self.engine, record_cache = _open(loading.enter_context(files.use()), resources)
            resources.store.prepare(bundle.schema)
            self.manifest, self._golden = bundle.manifest, bundle.golden[0]
            self.assembler = FeatureAssembler(bundle.encoder, resources.store, record_cache)
            self.stored_entities = stored_entities(bundle.schema)
            self.drift = DriftCounter(name, version, bundle.encoder, bundle.manifest.outputs)
            self._release_files = loading.pop_all().close

    async def warm_caches(self, served: "Servable | None", max_seconds: float) -> None:
        """Start tracking the store, and fill the caches with what `served` is asked for most, between requests."""
        await self.assembler.fetcher.watch()
        await self.update_history_age()
        if served:
            with served.leases, suppress(StoreDown, TimeoutError):
                async with asyncio.timeout(max_seconds):
                    await self._prefill(served)

    async def update_history_age(self) -> None:
        """Read when its history was refreshed, if it has any. A store that is down leaves that as it was."""
        if age := self.assembler.history_age:
            with self.leases, suppress(StoreDown):
                await age.update()

    async def _prefill(self, served: "Servable") -> None:
        assembler, idle = self.assembler, self._resources.idle
        hot_keys = {
            entity: cache.hot_keys()
            for entity, cache in served.assembler.fetcher.caches.items()
            if entity in assembler.fetcher.caches
        }
        while True:
            steps = {entity: list(islice(keys, _PREFILL_KEYS_PER_STEP)) for entity, keys in hot_keys.items()}
            wanted = {entity: keys for entity, keys in steps.items() if keys}
            if not wanted:
                return
            await assembler.fetcher.read(wanted)
            await idle.wait()
            ads = next(filter(None, map(wanted.get, assembler.bare_key_entities)), None)
            if self.engine.towers and ads:
                with suppress(InputError):  # a key is not all that this version's candidates need
                    self.engine.fill_towers(await assembler.encode(await assembler.fetch(self._golden.context, ads)))
                await idle.wait()

    async def close(self, thread: Executor) -> None:
        """Wait for the last lease, and free everything, what blocks on `thread`. No routing table may still have it."""
        await self.leases.wait_until_released()
        self.drift.flush()
        self._resources.on_closed(self)
        self.assembler.fetcher.unwatch()
        for _ in chain(*(cache.release_incrementally() for cache in self.assembler.fetcher.caches.values())):
            await self._resources.idle.wait()
        del self.assembler, self.drift
        for free in (self.engine.close, self._release_files, return_freed_memory):
            await asyncio.get_running_loop().run_in_executor(thread, free)

    def example(self) -> dict[str, Any]:
        """A request that works on this server: by key where the store has the entity, else inline."""
        schema = self.manifest.features

        def is_sent(column: str) -> bool:
            source = schema.sources.get(column)
            if isinstance(source, FromRecord):
                return not self._resources.store.has(source.entity)
            return column in schema.request_columns()

        def sent_part(row: dict[str, Any]) -> dict[str, Any]:
            return {column: value for column, value in row.items() if is_sent(column)}

        return {
            "model": self.name,
            "context": sent_part(self._golden.context),
            "candidates": list(map(sent_part, self._golden.candidates)),
        }


def _open(folder: Path, resources: Resources) -> tuple[Bundle, InferenceEngine, CacheSettings]:
    """A bundle, its warmed engine, and the settings of its record cache, which shares its bytes with the towers."""
    with ExitStack() as loading:
        if resources.runtime.cuda_graphs:
            # A CUDA graph belongs to the thread that captured it, so each run takes its turn there among the requests.
            loading.enter_context(_one_capturing_load)
            bundle = Bundle(folder, resources.runtime, lambda run: resources.device_thread.submit(run).result())
        else:
            bundle = Bundle(folder, resources.runtime)
        tower_bytes = int(resources.cache.bytes * _TOWER_SHARE_OF_CACHE) if bundle.tower_split else 0
        engine = InferenceEngine(bundle, resources.runtime, tower_bytes)
    return bundle, engine, replace(resources.cache, bytes=resources.cache.bytes - tower_bytes)
