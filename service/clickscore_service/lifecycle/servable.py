"""A version that is ready for traffic: encoder, caches and graphs as one unit."""

import asyncio
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any

from clickscore.bundle.bundle import Bundle
from clickscore.errors import InputError, StoreDown
from clickscore.runtime.session import RuntimeOptions
from clickscore.sources import FromRecord
from clickscore_service.features.assembler import FeatureAssembler
from clickscore_service.features.drift import DriftCounter
from clickscore_service.inference.engine import InferenceEngine
from clickscore_service.lifecycle.idle import IdleWaiter
from clickscore_service.lifecycle.local_cache import LocalBundle
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore

_KEYS_PER_STEP = 64


async def prefill(
    lookup: FeatureAssembler,
    engine: InferenceEngine,
    context: dict[str, Any],
    served: FeatureAssembler,
    gaps: IdleWaiter,
) -> None:
    """`context` is any that has every feature inline. It may be cut short at any point."""
    hot = {entity: own.hottest() for entity, own in served.fetcher.caches.items() if entity in lookup.fetcher.caches}
    while wanted := {entity: keys for entity in hot if (keys := list(islice(hot[entity], _KEYS_PER_STEP)))}:
        await lookup.fetcher.read(wanted)
        await gaps.next()
        if engine.towers and (ads := next(filter(None, map(wanted.get, lookup.bare_entities)), None)):
            with suppress(InputError):  # a key is not all that this version's candidates need
                engine.fill_towers(await lookup.encode(await lookup.gather(context, ads)))
            await gaps.next()


_one_capturing_load = Lock()  # else one load's sessions would put off the captures that another is checking


@dataclass(frozen=True)
class Resources:
    store: FeatureStore
    runtime: RuntimeOptions
    cache: CacheSettings
    model_thread: Executor
    gaps: IdleWaiter


def _open(folder: Path, resources: Resources) -> tuple[Bundle, InferenceEngine, CacheSettings]:
    """Also the settings of the records' cache, which shares its bytes with the towers."""
    if not resources.runtime.cuda_graphs:
        return _warmed(Bundle(folder, resources.runtime), resources)
    # A CUDA graph belongs to the thread that captured it, so each run takes its turn there among the requests.
    with _one_capturing_load:
        bundle = Bundle(folder, resources.runtime, lambda run: resources.model_thread.submit(run).result())
        return _warmed(bundle, resources)


def _warmed(bundle: Bundle, resources: Resources) -> tuple[Bundle, InferenceEngine, CacheSettings]:
    tower_bytes = resources.cache.bytes // 2 if bundle.tower_split else 0
    engine = InferenceEngine(bundle, resources.runtime, tower_bytes)
    return bundle, engine, replace(resources.cache, bytes=resources.cache.bytes - tower_bytes)


class Servable:
    """A request keeps its reference from encoding to reply; the graphs are freed when the last one goes."""

    def __init__(self, name: str, version: int, copy: LocalBundle, resources: Resources) -> None:
        """Copies, verifies, checks and warms. Blocks, so it is built off the event loop."""
        self.name, self.version, self._store, self._gaps = name, version, resources.store, resources.gaps
        with ExitStack() as loading:
            bundle, self.engine, cache = _open(loading.enter_context(copy.use()), resources)
            resources.store.prepare(bundle.schema)
            self.manifest, self._golden = bundle.manifest, bundle.golden[0]
            self.lookup = FeatureAssembler(bundle.encoder, resources.store, cache)
            self.drift = DriftCounter(name, version, bundle.encoder)
            self.release_files = loading.pop_all().close

    async def fill_caches(self, served: "Servable | None", most_seconds: float) -> None:
        await self.lookup.fetcher.watch()
        if served:
            with suppress(StoreDown, TimeoutError):
                async with asyncio.timeout(most_seconds):
                    await prefill(self.lookup, self.engine, self._golden.context, served.lookup, self._gaps)

    async def empty_caches(self) -> None:
        """Freed all at once, a large cache would stall every request."""
        for _ in chain(self.lookup.forgetting(), self.engine.towers.forgetting() if self.engine.towers else ()):
            await self._gaps.next()

    def example(self) -> dict[str, Any]:
        """A request that works on this server: by key where the store has the entity, else inline."""
        schema = self.manifest.features

        def sent(row: dict[str, Any]) -> dict[str, Any]:
            def is_sent(column: str) -> bool:
                source = schema.sources.get(column)
                if isinstance(source, FromRecord):
                    return not self._store.has(source.entity)
                return column in schema.request_columns()

            return {column: value for column, value in row.items() if is_sent(column)}

        return {
            "model": self.name,
            "context": sent(self._golden.context),
            "candidates": list(map(sent, self._golden.candidates)),
        }
