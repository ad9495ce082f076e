"""The reconciler: keeps the versions that one model's rollout asks for loaded, and swaps them."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from clickscore.errors import StoreDown
from clickscore.history_schema import REFRESH_COMMAND, is_history_table
from clickscore.registry.policy import Roles, VersionId, desired_roles, next_step
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout
from clickscore.registry.status import VersionStatus
from clickscore_service.lifecycle.load_failures import LoadFailures
from clickscore_service.lifecycle.local_cache import LocalBundle
from clickscore_service.lifecycle.routing import RoutingTable
from clickscore_service.lifecycle.scan import ModelScan
from clickscore_service.lifecycle.servable import Resources, Servable
from clickscore_service.lifecycle.statuses import difference_from_wanted, statuses
from clickscore_service.observability import logs, metrics

T = TypeVar("T")

_MAX_LOADS = 3  # at once, for a model: with fewer a rollback could wait for obsolete loads, and each takes memory
# How long a new version may warm its caches. Longer spares its first requests more misses, and puts it live later.
_MIN_WARMING_SECONDS = 0.8  # all that it gets after a command such as `rollback`
_SECONDS_TO_GO_LIVE = 2.5  # from the start of its load, if it was only published


class _FinishedLoad(NamedTuple):
    """A version that is loaded and warm, and waits for the next poll."""

    servable: Servable
    ended_at: float  # only a later poll may route to it


class ModelReconciler:
    """One named model in a worker. It acts on the decisions of `registry.policy`, and publishes them as `routing`.

    Loads run beside the polling, so what takes traffic is always decided from the latest scan. `on_load_ended` asks
    for a new one.
    """

    def __init__(
        self,
        name: str,
        repository: Repository,
        resources: Resources,
        loader_threads: Executor,
        on_load_ended: Callable[[], None],
    ) -> None:
        self.name, self._repository, self._resources = name, repository, resources
        self._loader_threads, self._on_load_ended = loader_threads, on_load_ended
        self.routing, self.roles = RoutingTable(), Roles[VersionId]()
        self.statuses: list[VersionStatus] = []
        self.problem: str | None = None  # why it cannot follow the repository
        # A version goes from each of these to the next, or to `_failures`.
        self._loading: set[VersionId] = set()
        self._finished: dict[VersionId, _FinishedLoad] = {}
        self._ready: dict[VersionId, Servable] = {}
        self._failures = LoadFailures(repository, name)
        self._absent_entities: list[str] = []  # that some version needs, and that the store lacks
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_rechecking = False
        self._rollout: Rollout | None = None
        self._rollout_changed_at = -float("inf")
        self._last_reported: object = None

    @property
    def is_loading(self) -> bool:
        """Whether a version is on its way in. Trying a failed one again does not count, since that may never end."""
        return bool(self._loading - self._failures.reasons.keys() or self._finished)

    def reconcile(self, scan: ModelScan, polled_at: float, was_listed: bool) -> None:
        """Take one step toward a scan that is no older than `polled_at`. `was_listed` if its files were looked at."""
        if scan.rollout != self._rollout:
            self._rollout, self._rollout_changed_at = scan.rollout, monotonic()
        for version in [version for version, load in self._finished.items() if load.ended_at <= polled_at]:
            self._ready[version] = self._finished.pop(version).servable
        rollout, readable = scan.rollout or Rollout(), scan.readable_versions
        versions = {VersionId(number, scanned.checksum): scanned.held for number, scanned in readable.items()}
        self._failures.forget([version for version in self._failures.reasons if version not in versions])
        waiting = self._waiting_for_records(scan, rollout)
        step = next_step(rollout, versions, self._ready, {*self._failures.standing, *waiting}, self.roles.served)
        self._route(step.roles, rollout.canary.percent if rollout.canary else 0)
        for version in sorted(step.to_load - self._loading - self._finished.keys(), reverse=True):
            if len(self._loading) < _MAX_LOADS:
                self._loading.add(version)
                self._start_task(self._load(version, readable[version.number].entities))
        if not self._is_rechecking and (waiting or (was_listed and self._failures.standing)):
            self._is_rechecking = True
            self._start_task(self._recheck(was_listed))
        self._report(scan, self._failures.reasons | waiting)

    async def unload(self) -> None:
        """Close every version, also those that are still loading. Returns after their last requests."""
        while True:
            self._ready |= {version: load.servable for version, load in self._finished.items()}
            self._finished.clear()
            self._route(Roles(), 0)
            if not self._tasks:
                return
            await asyncio.wait(self._tasks)

    async def stop(self) -> None:
        """Cancel its background work, as the process ends."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _route(self, roles: Roles[VersionId], canary_percent: float) -> None:
        """Send traffic to these versions, and close all others."""
        served, canary, shadow = (version and self._ready[version] for version in roles)
        self.roles, self.routing = roles, RoutingTable(served, canary, canary_percent, shadow)
        for version in self._ready.keys() - set(roles):
            self._start_task(self._ready.pop(version).close(self._loader_threads))

    async def _load(self, version: VersionId, entities: list[str]) -> None:
        is_commanded = monotonic() - self._rollout_changed_at < _SECONDS_TO_GO_LIVE
        live_at = monotonic() + (0 if is_commanded else _SECONDS_TO_GO_LIVE)
        files = LocalBundle(self._repository, self._resources.cache_dir, self.name, version)
        fingerprint, servable = None, None
        try:
            if await self._finds_absent(entities):
                return
            fingerprint = await self._in_thread(lambda: self._failures.fingerprint(version))
            servable = await self._in_thread(lambda: Servable(self.name, version.number, files, self._resources))
            await servable.warm_caches(self.routing.served, max(_MIN_WARMING_SECONDS, live_at - monotonic()))
        except Exception as error:  # nothing about a new version may stop the old one
            self._failures.add(version, error, fingerprint)
            metrics.loads.labels(self.name, "refused").inc()
            if servable:
                self._start_task(servable.close(self._loader_threads))
        else:
            self._failures.forget([version])
            self._finished[version] = _FinishedLoad(servable, monotonic())
            metrics.loads.labels(self.name, "loaded").inc()
        finally:
            self._loading.discard(version)
            self._on_load_ended()

    async def _recheck(self, was_listed: bool) -> None:
        """Let versions be tried again whose files have changed, or whose entities have reached the store."""
        try:
            if was_listed:
                self._failures.forget(await self._in_thread(partial(self._failures.changed, self._failures.standing)))
            with suppress(StoreDown):
                if self._absent_entities:
                    self._absent_entities = await self._resources.store.unloaded_entities(self._absent_entities)
        finally:
            self._is_rechecking = False

    def _waiting_for_records(self, scan: ModelScan, rollout: Rollout) -> dict[VersionId, str]:
        """The versions that need an entity that the store lacks, with why. They wait only if another can serve."""
        if not (absent := self._new_entities(self._absent_entities)):
            return {}
        readable = scan.readable_versions
        lacking = {number: set(scanned.entities).intersection(absent) for number, scanned in readable.items()}
        holds = {number: scanned.held for number, scanned in readable.items()}
        if not self.roles.served and not desired_roles(rollout, holds, lambda number: not lacking[number]).served:
            return {}
        preferred = takewhile(lambda number: lacking[number], rollout.preference(holds))
        reasons = {}
        for number in {*preferred, *rollout.in_use} & readable.keys():
            version = VersionId(number, readable[number].checksum)
            if lacking[number] and version not in self._ready:
                name = min(lacking[number])
                reasons[version] = (
                    f"its history is not in this server's --redis or --history yet; run `{REFRESH_COMMAND}`"
                    if is_history_table(name)
                    else f"the store has no records of '{name}' yet; run `clickscore features load {name} ...`"
                )
        return reasons

    def _new_entities(self, entities: list[str]) -> list[str]:
        """Those that the served version does not read. The lack of one that it reads too is no reason to prefer it."""
        shared = self.routing.served.stored_entities if self.routing.served else ()
        return [name for name in entities if name not in shared]

    async def _finds_absent(self, entities: list[str]) -> bool:
        """Ask the store for a version's new entities. Whether it lacks one that was not known to be absent."""
        with suppress(StoreDown):
            if unknown := [name for name in self._new_entities(entities) if name not in self._absent_entities]:
                absent = await self._resources.store.unloaded_entities(unknown)
                self._absent_entities += absent
                return bool(absent)
        return False

    def _report(self, scan: ModelScan, refusals: dict[VersionId, str]) -> None:
        """Bring `statuses`, `problem` and the gauges up to date, and log what has changed."""
        state = scan, self.roles, refusals, self.is_loading
        if state == self._last_reported:
            return
        self._last_reported = state
        old_statuses = set(self.statuses)
        self.statuses = statuses(scan, self.roles, refusals)
        difference = difference_from_wanted(scan, self.roles, refusals)
        problem = scan.problem or (None if self.is_loading and not refusals else difference)
        if problem and problem != self.problem:
            logs.warning("cannot follow the repository; what is loaded serves on", model=self.name, cause=problem)
        self.problem = problem
        metrics.repository_readable.labels(self.name).set(scan.problem is None)
        metrics.versions_as_wanted.labels(self.name).set(difference is None)
        metrics.model_version.labels(self.name).set(self.roles.served.number if self.roles.served else 0)
        for status in self.statuses:
            if status not in old_statuses and status.state != "standby":
                log = logs.warning if status.state in ("refused", "held") else logs.info
                log(f"version {status.state}", model=self.name, **status.model_dump(exclude_none=True))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        async def run_and_log() -> None:
            try:
                await work
            except Exception:
                logs.exception("could not load or free a version", model=self.name)

        self._tasks.add(task := asyncio.create_task(run_and_log()))
        task.add_done_callback(self._tasks.discard)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._loader_threads, work)
