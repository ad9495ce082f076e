"""One named model: keep the versions that its rollout asks for loaded, and swap them."""

import asyncio
import gc
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from clickscore.errors import StoreDown
from clickscore.memory import return_freed_memory
from clickscore.registry.policy import Roles, VersionId, next_step, wanted
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout
from clickscore.registry.status import VersionStatus
from clickscore_service.lifecycle.load_failures import LoadFailures
from clickscore_service.lifecycle.local_cache import LocalBundle
from clickscore_service.lifecycle.scan import ModelScan
from clickscore_service.lifecycle.servable import Resources, Servable
from clickscore_service.lifecycle.statuses import difference_from_wanted, statuses
from clickscore_service.observability import logs, metrics

T = TypeVar("T")

_MAX_LOADS = 3  # at once, for a model: with fewer a rollback could wait for obsolete loads, and each takes memory
_SECONDS_TO_FILL = 0.8  # a new version's caches, after a command such as `rollback`
_SECONDS_TO_GO_LIVE = 2.5  # for a version that was only published, and whose caches can use the time


@dataclass(frozen=True)
class RoutingTable:
    """Replaced as a whole, so a request never sees half of a change."""

    served: Servable | None = None
    canary: Servable | None = None
    canary_percent: float = 0
    shadow: Servable | None = None

    @property
    def loaded(self) -> dict[int, Servable]:
        return {each.version: each for each in (self.served, self.canary, self.shadow) if each}


class ModelReconciler:
    """Loads run beside the polling, so what takes traffic is always decided from the latest scan."""

    def __init__(
        self,
        name: str,
        repository: Repository,
        private: Path,
        resources: Resources,
        threads: Executor,
        on_loaded: Callable[[], None],
    ) -> None:
        self.name, self._repository, self._private, self._resources = name, repository, private, resources
        self._threads, self._on_loaded, self._refusals = threads, on_loaded, LoadFailures(repository, name)
        self.routing, self.roles = RoutingTable(), Roles[VersionId]()
        self._ready: dict[VersionId, Servable] = {}
        self._loading: set[VersionId] = set()
        self._finished: dict[VersionId, tuple[Servable, float]] = {}  # and when: only a later poll may use it
        self._absent_entities: list[str] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_checking = False
        self.statuses: list[VersionStatus] = []
        self.problem: str | None = None
        self._rollout: Rollout | None = None
        self._commanded_at = -float("inf")
        self._reported: object = None

    @property
    def is_loading(self) -> bool:
        return bool(self._loading or self._finished)

    def follow(self, scan: ModelScan, polled_at: float, was_listed: bool) -> None:
        """Take one step toward a scan that is no older than `polled_at`."""
        if scan.rollout != self._rollout:
            self._rollout, self._commanded_at = scan.rollout, monotonic()
        for version in [version for version, (_, at) in self._finished.items() if at <= polled_at]:
            self._ready[version] = self._finished.pop(version)[0]
        rollout, readable = scan.rollout or Rollout(), {n: each for n, each in scan.versions.items() if not each.error}
        versions = {VersionId(number, each.checksum): each.held for number, each in readable.items()}
        self._refusals.forget([version for version in self._refusals.reasons if version not in versions])
        unfed = self._lacking_records(scan, rollout)
        step = next_step(rollout, versions, self._ready, {*self._refusals.standing, *unfed}, self.roles.served)
        self._route(step.roles, rollout.canary.percent if rollout.canary else 0)
        for version in sorted(step.to_load - self._loading - self._finished.keys(), reverse=True):
            if len(self._loading) < _MAX_LOADS:
                self._loading.add(version)
                self._start(self._load(version, readable[version.number].entities))
        if not self._is_checking and (unfed or (was_listed and self._refusals.standing)):
            self._is_checking = True
            self._start(self._check_again(was_listed))
        self._report(scan, self._refusals.reasons | unfed)

    def _lacking_records(self, scan: ModelScan, rollout: Rollout) -> dict[VersionId, str]:
        """Versions that need an entity that the store lacks, with why. They wait, if another can serve meanwhile."""
        if not (absent := self._not_read_already(self._absent_entities)):
            return {}
        usable = {number: each for number, each in scan.versions.items() if not each.error}
        lacking = {number: set(each.entities).intersection(absent) for number, each in usable.items()}
        holds = {number: each.held for number, each in usable.items()}
        if not self.roles.served and not wanted(rollout, holds, lambda number: not lacking[number]).served:
            return {}
        preferred = takewhile(lambda number: lacking[number], rollout.preference(holds))
        of_interest = {*preferred, *rollout.in_use}
        return {
            version: f"the store has no records of '{min(own)}' yet; run `clickscore features load {min(own)} ...`"
            for number, own in lacking.items()
            if own
            and number in of_interest
            and (version := VersionId(number, usable[number].checksum)) not in self._ready
        }

    def _route(self, roles: Roles[VersionId], canary_percent: float) -> None:
        served, canary, shadow = (version and self._ready[version] for version in roles)
        self.roles, self.routing = roles, RoutingTable(served, canary, canary_percent, shadow)
        for version in self._ready.keys() - set(roles):
            self._start(self._free([self._ready.pop(version)]))

    async def unload(self) -> None:
        await self.stop()
        self._ready |= {version: loaded for version, (loaded, _) in self._finished.items()}
        self._route(Roles(), 0)
        await asyncio.sleep(0)  # its last counts are made now; the freeing goes on

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def logged() -> None:
            try:
                await work
            except Exception:
                logs.exception("could not load or free a version", model=self.name)

        self._tasks.add(task := asyncio.create_task(logged()))
        task.add_done_callback(self._tasks.discard)

    async def _check_again(self, was_listed: bool) -> None:
        try:
            if was_listed:
                self._refusals.forget(await self._in_thread(partial(self._refusals.changed, self._refusals.standing)))
            with suppress(StoreDown):
                if self._absent_entities:
                    self._absent_entities = await self._resources.store.absent(self._absent_entities)
        finally:
            self._is_checking = False

    def _not_read_already(self, entities: list[str]) -> list[str]:
        """The lack of an entity that the served version reads too is no reason to prefer it."""
        shared = self.routing.served.manifest.features.entities if self.routing.served else ()
        return [name for name in entities if name not in shared]

    async def _newly_absent(self, entities: list[str]) -> bool:
        with suppress(StoreDown):
            if unknown := [name for name in self._not_read_already(entities) if name not in self._absent_entities]:
                absent = await self._resources.store.absent(unknown)
                self._absent_entities += absent
                return bool(absent)
        return False

    async def _load(self, version: VersionId, entities: list[str]) -> None:
        is_commanded = monotonic() - self._commanded_at < _SECONDS_TO_GO_LIVE
        due, fingerprint = monotonic() + (0 if is_commanded else _SECONDS_TO_GO_LIVE), None
        copy = LocalBundle(self._repository, self._private, self.name, version)
        try:
            if await self._newly_absent(entities):
                return
            fingerprint = await self._in_thread(lambda: self._refusals.fingerprint(version))
            loaded = await self._in_thread(lambda: Servable(self.name, version.number, copy, self._resources))
            await loaded.fill_caches(self.routing.served, max(_SECONDS_TO_FILL, due - monotonic()))
        except Exception as error:  # nothing about a new version may stop the old one
            self._refusals.add(version, error, fingerprint)
            metrics.loads.labels(self.name, "refused").inc()
        else:
            self._refusals.forget([version])
            self._finished[version] = loaded, monotonic()
            metrics.loads.labels(self.name, "loaded").inc()
        finally:
            self._loading.discard(version)
            self._on_loaded()

    async def _free(self, retired: list[Servable]) -> None:
        """The version comes in a list, so that this task can let go of it."""
        retired[0].drift.retire()
        await self._in_thread(retired[0].release_files)
        await retired[0].empty_caches()
        is_held, parts = weakref.ref(retired[0].engine), [*retired[0].engine.graphs, retired.pop()]
        while parts:  # one at a time, since each takes a millisecond or so
            await self._resources.gaps.next()
            parts.pop()
        if is_held():
            gc.collect()  # the traceback of a request that failed may hold it in a cycle
        await self._in_thread(return_freed_memory)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _report(self, scan: ModelScan, refusals: dict[VersionId, str]) -> None:
        if (facts := (scan, self.roles, refusals, self.is_loading)) == self._reported:
            return
        self._reported, before = facts, set(self.statuses)
        self.statuses, difference = (
            statuses(scan, self.roles, refusals),
            difference_from_wanted(scan, self.roles, refusals),
        )
        problem = scan.problem or (None if self.is_loading and not refusals else difference)
        if problem and problem != self.problem:
            logs.warning("cannot follow the repository; what is loaded serves on", model=self.name, cause=problem)
        self.problem = problem
        metrics.repository_readable.labels(self.name).set(scan.problem is None)
        metrics.versions_as_wanted.labels(self.name).set(difference is None)
        metrics.model_version.labels(self.name).set(self.roles.served.number if self.roles.served else 0)
        for status in self.statuses:
            if status not in before and status.state != "standby":
                log = logs.warning if status.state in ("refused", "held") else logs.info
                log(f"version {status.state}", model=self.name, **status.model_dump(exclude_none=True))
