"""One named model: keep the versions that its rollout asks for loaded, and swap them."""

import asyncio
import gc
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TypeVar

from clickscore.bundles.repository import Repository
from clickscore.bundles.status import VersionStatus, status_of
from clickscore.errors import BundleError
from clickscore.memory import return_freed_memory
from clickscore_service import logs, metrics
from clickscore_service.versions.copies import Copies
from clickscore_service.versions.loaded import LoadedVersion, Resources
from clickscore_service.versions.scanning import Scan, Scanner

T = TypeVar("T")

_SECONDS_TO_FILL = 0.8  # a new version's caches, after a command such as `rollback`
_SECONDS_TO_GO_LIVE = 2.5  # for a version that was only published, and whose caches can use the time


@dataclass(frozen=True)
class Lineup:
    """Replaced as a whole, so a request never sees half of a change."""

    served: LoadedVersion | None = None
    canary: LoadedVersion | None = None
    canary_percent: float = 0
    shadow: LoadedVersion | None = None

    @property
    def loaded(self) -> dict[int, LoadedVersion]:
        return {each.version: each for each in (self.served, self.canary, self.shadow) if each}


class Model:
    def __init__(
        self, name: str, repository: Repository, private: Path, resources: Resources, threads: Executor
    ) -> None:
        self.name, self._resources, self._threads = name, resources, threads
        self._copies = Copies(repository, private, name)
        self._scanner = Scanner(repository, self._copies.repository, name)
        self.lineup = Lineup()
        self._freeing: set[asyncio.Task[None]] = set()
        self.statuses: list[VersionStatus] = []
        self.problem: str | None = None
        self._reported: tuple[Scan, int | None] | None = None

    async def refresh(self) -> None:
        try:
            scan = await self._in_thread(self._scanner.scan)
        except (BundleError, OSError) as error:
            self._note_problem(str(error))
            return
        self._note_problem(None if self._scanner.found_versions else "the repository shows no version of it")
        ready = self.lineup.loaded
        served = await self._first_good(scan.rollout.preference(scan.holds), scan, ready) or self.lineup.served
        trial, shadowed = scan.rollout.canary, scan.rollout.shadow
        canary = await self._first_good([trial.version] if trial else [], scan, ready)
        shadow = await self._first_good([shadowed] if shadowed else [], scan, ready)
        self.lineup = Lineup(served, canary, trial.percent if trial else 0, shadow)
        self._report(self._scanner.latest())
        for version in ready.keys() - self.lineup.loaded.keys():
            ready[version].drift.retire()
            await self._in_thread(ready[version].release_files)
            self._freeing.add(task := asyncio.create_task(self._free([ready.pop(version)])))
            task.add_done_callback(self._freeing.discard)

    async def _free(self, retired: list[LoadedVersion]) -> None:
        """The version comes in a list, so that this task can let go of it."""
        await retired[0].empty_caches()
        is_held, parts = weakref.ref(retired[0].engine), [*retired[0].engine.graphs, retired.pop()]
        while parts:  # one at a time, since each takes a millisecond or so
            await self._resources.gaps.next()
            parts.pop()
        if is_held():
            gc.collect()  # the traceback of a request that failed may hold it in a cycle
        await self._in_thread(return_freed_memory)

    async def _first_good(
        self, versions: list[int], scan: Scan, ready: dict[int, LoadedVersion]
    ) -> LoadedVersion | None:
        for version in versions:
            is_untried = version not in ready and version in scan.holds and version not in scan.refusals
            if is_untried and (loaded := await self._load(version, scan)):
                ready[version] = loaded
            if version in ready:
                return ready[version]
        return None

    async def _load(self, version: int, scan: Scan) -> LoadedVersion | None:
        is_commanded = self._reported is None or self._reported[0].rollout != scan.rollout
        due = monotonic() + (0 if is_commanded else _SECONDS_TO_GO_LIVE)
        fingerprint = await self._in_thread(lambda: self._scanner.fingerprint(version))
        try:
            loaded = await self._in_thread(lambda: LoadedVersion(self.name, version, self._copies, self._resources))
        except Exception as error:  # nothing about a new version may stop the old one
            self._scanner.refuse(version, error, fingerprint)
            metrics.loads.labels(self.name, "refused").inc()
            return None
        await loaded.fill_caches(self.lineup.served, max(_SECONDS_TO_FILL, due - monotonic()))
        metrics.loads.labels(self.name, "loaded").inc()
        return loaded

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _note_problem(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            logs.warning("cannot read the model's repository; what is loaded serves on", model=self.name, cause=problem)
        self.problem = problem
        metrics.repository_readable.labels(self.name).set(problem is None)

    def _report(self, scan: Scan) -> None:
        served = self.lineup.served.version if self.lineup.served else None
        if (scan, served) == self._reported:
            return
        self._reported, before = (scan, served), set(self.statuses)
        self.statuses = [
            status_of(version, scan.rollout, served, scan.holds.get(version, []), scan.refusals.get(version))
            for version in sorted({*scan.holds, *scan.refusals, *self.lineup.loaded}, reverse=True)
        ]
        metrics.model_version.labels(self.name).set(served or 0)
        for status in self.statuses:
            if status not in before and status.state != "standby":
                log = logs.warning if status.state in ("refused", "held") else logs.info
                log(f"version {status.state}", model=self.name, **status.model_dump(exclude_none=True))
