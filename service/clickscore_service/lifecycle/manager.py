"""All served models, following the repository."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from clickscore.cpus import lower_thread_priority
from clickscore.errors import InputError, NotFound, Unavailable, quoted
from clickscore.registry.repository import Repository
from clickscore_service.lifecycle.poller import RepositoryPoller
from clickscore_service.lifecycle.reconciler import ModelReconciler
from clickscore_service.lifecycle.servable import Resources, Servable
from clickscore_service.observability import logs, metrics

_LOADING_THREADS = 16  # made as they are needed; with few, slow loads would delay other models'
_MAX_TICK_SECONDS = 0.125  # between looks at what another worker's poll has found


class ModelManager:
    def __init__(
        self,
        repository: Repository,
        private: Path,
        resources: Resources,
        only: Sequence[str],
        poll_seconds: float | None = None,
    ) -> None:
        self._repository, self._private, self._resources, self._only = repository, private, resources, only
        # With more threads, ONNX Runtime starts its own from the loading one, and they would score at its priority.
        lowered = partial(lower_thread_priority, 8) if resources.runtime.threads == 1 else None
        self._loaders, self._polling = (
            ThreadPoolExecutor(_LOADING_THREADS, "loader", lowered),
            ThreadPoolExecutor(1, "poller"),
        )
        self._poller, self._load_ended = RepositoryPoller(repository, private, only, poll_seconds), asyncio.Event()
        self._listed_at: float | None = None
        self.models: dict[str, ModelReconciler] = {}

    async def start(self) -> None:
        """Returns once every model found now is warm or refused."""
        await self._step(at_once=True)
        while self._load_ended.is_set() or any(model.is_loading for model in self.models.values()):
            await self._next_step()
        self._following = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        self._following.cancel()
        await asyncio.gather(self._following, *(model.stop() for model in self.models.values()), return_exceptions=True)

    async def _follow(self) -> None:
        while True:
            try:
                await self._next_step()
            except Exception:  # one bad poll must not be the last
                logs.exception("could not follow the repository")

    async def _next_step(self) -> None:
        """A version that has just loaded takes traffic only after a new poll: a command may have landed meanwhile."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._poller.seconds, _MAX_TICK_SECONDS)):
                await self._load_ended.wait()
        at_once = self._load_ended.is_set()
        self._load_ended.clear()
        await self._step(at_once)

    async def _step(self, at_once: bool) -> None:
        polled_at = monotonic() if at_once else -float("inf")
        snapshot = await asyncio.get_running_loop().run_in_executor(self._polling, self._poller.poll, at_once)
        was_listed, self._listed_at = (
            snapshot.listed_at is None or snapshot.listed_at != self._listed_at,
            snapshot.listed_at,
        )
        scans = {name: scan for name, scan in snapshot.models.items() if self._only or not scan.is_deleted}
        for name, scan in scans.items():
            if name not in self.models:
                self.models[name] = ModelReconciler(
                    name, self._repository, self._private, self._resources, self._loaders, self._load_ended.set
                )
            self.models[name].follow(scan, polled_at, was_listed)
        for name in self.models.keys() - scans.keys():
            logs.info("model deleted", model=name)
            await self.models.pop(name).unload()
            metrics.forget_model(name)

    def find(self, name: str | None) -> ModelReconciler:
        if name is None and not self._only:
            raise InputError(f"'model' is required, unless the server is started with --model; {self._available()}")
        model = self.models.get(self._only[0] if name is None else name)
        if model is None:
            raise NotFound(f"no model {quoted(name)}; {self._available()}")
        return model

    def _available(self) -> str:
        return f"available: {', '.join(self.models) or 'none'}"

    def loaded(self) -> list[Servable]:
        return [version for model in self.models.values() for version in model.routing.loaded.values()]

    def check_ready(self) -> None:
        serving = [model.routing.served is not None for model in self.models.values()]
        if not (all(serving) if self._only else any(serving)):
            raise Unavailable("no version of a model is served yet; GET /models says why")
