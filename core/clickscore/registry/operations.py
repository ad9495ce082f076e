"""The `clickscore models` commands that change a model's rollout state or delete its versions."""

from collections.abc import Callable
from functools import reduce
from itertools import islice

from clickscore.errors import BundleError, InputError
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout

# `prune` goes on remembering that this many deleted versions, newer than the served one, were withdrawn or on trial. A
# server that has not yet seen that may still have one loaded. More covers a longer absence, and enlarges the state.
REMEMBERED_DELETED_VERSIONS = 5


class RolloutCommands:
    """The commands for one model. Each makes its change under the model's lock, and returns a line to print."""

    def __init__(self, repository: Repository, name: str) -> None:
        repository.require(name)
        self._repository, self._name = repository, name

    def promote(self, version: int) -> str:
        """Release a version from any hold, trial or withdrawal. A pin or a newer version still comes first."""
        catalog = self._change(lambda catalog: catalog.rollout.promote(version), using=version)
        if catalog.served == version:
            return _summary(catalog)
        return f"{_summary(catalog)}; to serve {version} instead: clickscore models pin {self._name} {version}"

    def rollback(self) -> str:
        """Withdraw the served version. If damaged versions rank ahead of it, withdraw those instead."""
        damaged: list[int] = []
        withdrawn: list[int] = []

        def change(catalog: Catalog) -> Rollout:
            damaged.extend(catalog.damaged_preferred_versions() if catalog.served else ())
            withdrawn.extend(damaged or [catalog.choose(None)])
            return reduce(Rollout.withdraw, withdrawn, catalog.rollout)

        catalog = self._change(change)
        if not damaged:
            return f"{_summary(catalog)}; withdrew {withdrawn[0]}"
        return (
            f"{_summary(catalog)}; withdrew {_format_versions(damaged)}, whose files are damaged or gone, "
            f"and which servers may still have had. If they were serving {catalog.served} already, roll back again"
        )

    def repair(self, version: int | None) -> str:
        """Replace an unreadable or deleted state file with its backup.

        `version` is pinned, and is needed if there is no backup.
        """
        with self._repository.lock(self._name):
            backup = self._repository.rollout_backup(self._name)
            try:
                stored = self._repository.rollout(self._name)
                is_whole = stored is not None or backup is None  # with neither, no command has set a state yet
            except BundleError:
                stored, is_whole = None, False
            if is_whole and version is None:
                return f"the state is whole; {_summary(Catalog(self._repository, self._name))}"
            rollout = stored or backup
            if rollout is None and version is None:
                raise InputError(
                    f"'{self._name}' has no backup of its state, so which versions were withdrawn is lost; "
                    f"name the one to pin: clickscore models repair {self._name} --pin VERSION"
                )
            self._repository.require(self._name, version)
            rollout = rollout or Rollout()
            self._repository.write_rollout(self._name, rollout.pin(version) if version else rollout)
        return f"repaired; {_summary(Catalog(self._repository, self._name))}"

    def pin(self, version: int | None) -> str:
        """Pin a version, or unpin with None."""
        return _summary(self._change(lambda catalog: catalog.rollout.pin(version), using=version))

    def canary(self, version: int, percent: float) -> str:
        """Send a share of traffic to a version. A `percent` of 0 ends the canary."""
        if not 0 <= percent <= 100:
            raise InputError("PERCENT must be from 0 to 100")
        if percent == 0:
            return self._end_trial(version, "canary", lambda rollout: rollout.with_canary(version, 0))
        return _summary(self._change(lambda catalog: catalog.rollout.with_canary(version, percent), version))

    def shadow(self, version: int, stop: bool) -> str:
        """Make a version the shadow, or end that with `stop`."""
        if stop:
            return self._end_trial(version, "shadow", lambda rollout: rollout.with_shadow(None))
        return _summary(self._change(lambda catalog: catalog.rollout.with_shadow(version), using=version))

    def _end_trial(self, version: int, role: str, end: Callable[[Rollout], Rollout]) -> str:
        def change(catalog: Catalog) -> Rollout:
            if role not in catalog.rollout.roles(version):
                raise InputError(f"version {version} is not the {role}. {_summary(catalog)}")
            return end(catalog.rollout)

        return _summary(self._change(change))

    def prune(self, keep: int) -> str:
        """Delete all but the newest `keep` versions, and those that are in use or that a rollback would need."""
        with self._repository.lock(self._name):
            catalog = Catalog(self._repository, self._name)
            damaged = catalog.damaged_preferred_versions()
            kept = {*catalog.versions[::-1][:keep], *catalog.rollout.in_use, *damaged, *_fallbacks(catalog)}
            to_delete = [version for version in catalog.versions if version not in kept]
            for version in to_delete:
                self._repository.delete(self._name, version)
            abandoned = self._repository.collect_garbage(self._name, damaged)
            ruled_out = (catalog.rollout.withdrawn | catalog.rollout.on_trial) - kept
            newer = sorted(version for version in ruled_out if version > (catalog.served or 0))
            rollout = catalog.rollout.restrict_to({*kept, *newer[-REMEMBERED_DELETED_VERSIONS:]})
            if rollout != catalog.rollout:
                self._repository.write_rollout(self._name, rollout)
        remaining = [version for version in catalog.versions if version in kept]
        unfinished = f"; deleted the unfinished {_format_versions(abandoned)}" if abandoned else ""
        return f"{self._name}: deleted {_format_versions(to_delete)}; kept {_format_versions(remaining)}{unfinished}"

    def _change(self, change: Callable[[Catalog], Rollout], using: int | None = None) -> Catalog:
        """Apply a change, unless the version that it is `using` is broken or it leaves nothing to serve.

        Returns the catalog after the change.
        """
        results = []

        def apply_checked(rollout: Rollout) -> Rollout:
            self._repository.require(self._name, using)
            before = Catalog(self._repository, self._name, rollout)
            if using is not None and (load_failure := before.load_failure(using)):
                raise BundleError(f"version {using} of '{self._name}' cannot be served: {load_failure}")
            after = before.with_rollout(change(before))
            if after.served is None and before.served is not None:
                raise InputError(f"that would leave '{self._name}' with no version to serve; nothing changed")
            results.append(after)
            return after.rollout

        self._repository.change_rollout(self._name, apply_checked)
        return results[0]


def _fallbacks(catalog: Catalog) -> set[int]:
    """The served version, and those that a rollback or a server may need in its place."""
    served, versions = catalog.served, set(islice(catalog.servable(), 2))
    if served is None:
        return versions
    # Under a pin, the next servable version is a newer one, so keep an older one too.
    versions.update(islice(catalog.servable(lambda version: version < served), 1))
    # A server stays on a version without an entity for as long as its store lacks that, which no command can see.
    for entity in catalog.manifests[served].features.entities:
        without = {number for number, manifest in catalog.manifests.items() if entity not in manifest.features.entities}
        versions.update(islice(catalog.servable(without.__contains__), 1))
    return versions


def _summary(catalog: Catalog) -> str:
    rollout = catalog.rollout
    parts = [f"version {catalog.served} is served" if catalog.served else "no version is served"]
    if rollout.pinned:
        parts.append(f"pinned to {rollout.pinned}")
    if rollout.canary:
        parts.append(f"canary {rollout.canary.version} takes {rollout.canary.percent:g}%")
    if rollout.shadow:
        parts.append(f"shadow {rollout.shadow}")
    return f"{catalog.name}: {', '.join(parts)}"


def _format_versions(versions: list[int]) -> str:
    return ", ".join(map(str, versions)) or "none"
