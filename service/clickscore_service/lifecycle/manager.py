"""The model manager: all of a worker's models, following the repository."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from clickscore.cpus import lower_thread_priority
from clickscore.errors import InputError, NotFound, Unavailable, quote
from clickscore.registry.repository import Repository
from clickscore_service.lifecycle.poller import RepositoryPoller
from clickscore_service.lifecycle.reconciler import ModelReconciler
from clickscore_service.lifecycle.servable import Resources, Servable
from clickscore_service.observability import logs, metrics

_MAX_LOADER_THREADS = 16  # made as they are needed: more takes more memory at once; with few, slow loads delay others
_LOADER_NICENESS = 8  # more disturbs requests less, and makes a busy server load more slowly
_MAX_TICK_SECONDS = 0.125  # between looks at another worker's poll: less obeys a command sooner, and takes more CPU


class ModelManager:
    """Keeps a reconciler for each model, and feeds it the repository's scans. For the event loop only.

    With names in `only`, it serves just those, and the first is the default.
    """

    def __init__(
        self, repository: Repository, resources: Resources, only: Sequence[str], poll_seconds: float | None = None
    ) -> None:
        self._repository, self._resources, self._only = repository, resources, only
        # With more threads, ONNX Runtime starts its own from the loading one, and they would score at its priority.
        lower_priority = partial(lower_thread_priority, _LOADER_NICENESS) if resources.runtime.threads == 1 else None
        self._loader_threads = ThreadPoolExecutor(_MAX_LOADER_THREADS, "loader", lower_priority)
        self._poller_thread = ThreadPoolExecutor(1, "poller")
        self._poller = RepositoryPoller(repository, resources.cache_dir, only, poll_seconds)
        self._load_ended = asyncio.Event()
        self._listed_at: float | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.models: dict[str, ModelReconciler] = {}

    async def start(self) -> None:
        """Start following the repository. Returns once every model found now is warm or refused."""
        await self._reconcile(poll_now=True)
        while self._load_ended.is_set() or any(model.is_loading for model in self.models.values()):
            await self._wait_and_reconcile()
        self._start_task(self._follow())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *(model.stop() for model in self.models.values()), return_exceptions=True)

    def find(self, name: str | None) -> ModelReconciler:
        """The model of this name, or with None the default one."""
        if name is None and not self._only:
            raise InputError(f"'model' is required, unless the server is started with --model; {self._available()}")
        model = self.models.get(self._only[0] if name is None else name)
        if model is None:
            raise NotFound(f"no model {quote(name)}; {self._available()}")
        return model

    def servables(self) -> list[Servable]:
        """Every version that takes traffic, of every model."""
        return [servable for model in self.models.values() for servable in model.routing.loaded.values()]

    def check_ready(self) -> None:
        """Raise Unavailable unless some model is served; with `only`, unless all are."""
        serving = [model.routing.served is not None for model in self.models.values()]
        if not (all(serving) if self._only else any(serving)):
            raise Unavailable("no version of a model is served yet; GET /models says why")

    def _available(self) -> str:
        return f"available: {', '.join(self.models) or 'none'}"

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _follow(self) -> None:
        while True:
            try:
                await self._wait_and_reconcile()
            except Exception:  # one bad poll must not be the last
                logs.exception("could not follow the repository")

    async def _wait_and_reconcile(self) -> None:
        """Reconcile at the next tick, or as soon as a load ends.

        A version that has just loaded takes traffic only after a new poll: a command may have landed meanwhile.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._poller.seconds, _MAX_TICK_SECONDS)):
                await self._load_ended.wait()
        poll_now = self._load_ended.is_set()
        self._load_ended.clear()
        await self._reconcile(poll_now)

    async def _reconcile(self, poll_now: bool) -> None:
        polled_at = monotonic() if poll_now else -float("inf")
        latest = await asyncio.get_running_loop().run_in_executor(self._poller_thread, self._poller.poll, poll_now)
        was_listed = latest.listed_at is None or latest.listed_at != self._listed_at
        self._listed_at = latest.listed_at
        scans = {name: scan for name, scan in latest.models.items() if self._only or not scan.is_deleted}
        for name, scan in scans.items():
            if name not in self.models:
                self.models[name] = ModelReconciler(
                    name, self._repository, self._resources, self._loader_threads, self._load_ended.set
                )
            self.models[name].reconcile(scan, polled_at, was_listed)
        for name in self.models.keys() - scans.keys():
            logs.info("model deleted", model=name)
            self._start_task(self._unload(self.models.pop(name)))
            metrics.keep_models(self.models)

    async def _unload(self, model: ModelReconciler) -> None:
        await model.unload()
        metrics.keep_models(self.models)  # again, since its last requests have been counted meanwhile
