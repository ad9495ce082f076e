"""All served models, following the repository."""

import asyncio
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from clickscore.bundles.repository import Repository
from clickscore.errors import InputError, NotFound, Unavailable, quoted
from clickscore_service import logs
from clickscore_service.versions.loaded import LoadedVersion, Resources
from clickscore_service.versions.model import Model


def _yield_to_requests() -> None:
    """On Linux this lowers one thread's priority. ONNX Runtime's own threads, if any, would inherit it."""
    if sys.platform == "linux":
        os.nice(8)


class Manager:
    def __init__(self, repository: Repository, private: Path, resources: Resources, only: Sequence[str]) -> None:
        self._repository, self._private, self._resources, self._only = repository, private, resources, only
        self._threads = ThreadPoolExecutor(2, "loader", _yield_to_requests if resources.hardware.threads == 1 else None)
        self._tasks: list[asyncio.Task[None]] = []
        self.models: dict[str, Model] = {}

    async def start(self) -> None:
        """Returns once every model found now is warm or refused."""
        for model in self._new_models(self._names()):
            await self._refresh(model)
            self._tasks.append(asyncio.create_task(self._follow(model)))
        if not self._only:
            self._tasks.append(asyncio.create_task(self._discover()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _names(self) -> list[str]:
        with suppress(OSError):
            return list(self._only) or [
                *self._repository.names(self.models),
                *Repository(self._private).names(self.models),
            ]
        return []

    def _new_models(self, names: list[str]) -> Iterator[Model]:
        for name in names:
            if name not in self.models:
                self.models[name] = Model(name, self._repository, self._private, self._resources, self._threads)
                yield self.models[name]

    async def _discover(self) -> None:
        while True:
            await asyncio.sleep(self._repository.poll_seconds)
            names = await asyncio.get_running_loop().run_in_executor(self._threads, self._names)
            self._tasks += [asyncio.create_task(self._follow(model)) for model in self._new_models(names)]

    async def _follow(self, model: Model) -> None:
        while True:
            await self._refresh(model)
            await asyncio.sleep(self._repository.poll_seconds)

    async def _refresh(self, model: Model) -> None:
        try:
            await model.refresh()
        except Exception:  # one bad poll must not be the last
            logs.exception("could not follow the repository", model=model.name)

    def find(self, name: str | None) -> Model:
        if name is None and not self._only:
            raise InputError(f"'model' is required, unless the server is started with --model; {self._available()}")
        model = self.models.get(self._only[0] if name is None else name)
        if model is None:
            raise NotFound(f"no model {quoted(name)}; {self._available()}")
        return model

    def _available(self) -> str:
        return f"available: {', '.join(self.models) or 'none'}"

    def loaded(self) -> list[LoadedVersion]:
        return [version for model in self.models.values() for version in model.lineup.loaded.values()]

    def check_ready(self) -> None:
        serving = [model.lineup.served is not None for model in self.models.values()]
        if not (all(serving) if self._only else any(serving)):
            raise Unavailable("no version of a model is served yet; GET /models says why")
