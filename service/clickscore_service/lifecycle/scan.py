"""What the repository says about one model. A read that fails must never look like an empty answer."""

from collections.abc import Callable

from pydantic import Field

from clickscore.bundle.manifest import StoredModel
from clickscore.errors import BundleError
from clickscore.registry.policy import VersionId
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout
from clickscore_service.stores.base import stored_entities

# For a state file, or a model's folder, to count as deleted. More unloads it later; less would act on one
# that is only being replaced.
GRACE_SECONDS = 10


class ScannedVersion(StoredModel):
    """A version, as its manifest describes it."""

    stamp: str  # changes whenever the manifest may have
    checksum: str = ""
    held: list[str] = Field(default_factory=list)
    entities: list[str] = Field(default_factory=list)
    error: str | None = None  # why the manifest cannot be read
    is_lost: bool = False  # the repository no longer has it, but this server has a copy


class ModelScan(StoredModel):
    """One model's versions and rollout, as of a poll. Its times are by `monotonic`, which workers share."""

    rollout: Rollout | None = None  # None until it has been read
    versions: dict[int, ScannedVersion] = Field(default_factory=dict)
    problem: str | None = None
    state_absent_since: float | None = None
    folder_absent_since: float | None = None
    is_deleted: bool = False

    @property
    def readable_versions(self) -> dict[int, ScannedVersion]:
        return {number: version for number, version in self.versions.items() if not version.error}

    @property
    def needs_another_look(self) -> bool:
        """Whether it may change with time alone."""
        has_state = self.rollout not in (None, Rollout())
        return bool(self.problem or (has_state and self.state_absent_since is not None))


def scan_model(
    repository: Repository, name: str, last: ModelScan, has_copy: Callable[[VersionId], bool], now: float
) -> ModelScan:
    """Read a model's state and manifests. Blocks. Where something cannot be read, `last` still holds."""
    try:
        stamps = repository.manifest_stamps(name)
        try:
            stored, problem = repository.rollout(name), None
        except BundleError as error:
            stored, problem = None if last.rollout else repository.rollout_backup(name), str(error)
            if stored is None:
                return last.model_copy(update={"problem": problem})
        found = {number: _scan_version(repository, name, number, repr(stamp), last) for number, stamp in stamps.items()}
        is_absent = not stamps and repository.is_model_deleted(name)
    except OSError as error:
        return last.model_copy(update={"problem": str(error)})
    state_since = _since(stored is None and bool(stamps), last.state_absent_since, now)
    is_state_gone = state_since is not None and now - state_since > GRACE_SECONDS
    rollout = stored or (Rollout() if is_state_gone or last.rollout is None else last.rollout)
    folder_since = _since(is_absent, last.folder_absent_since, now)
    return ModelScan(
        rollout=rollout,
        versions=found
        | _lost_versions(
            last, found, rollout, lambda number: has_copy(VersionId(number, last.versions[number].checksum))
        ),
        problem=problem or (None if stamps else "the repository shows no version of it"),
        state_absent_since=state_since,
        folder_absent_since=folder_since,
        is_deleted=folder_since is not None and now - folder_since > GRACE_SECONDS,
    )


def _since(holds: bool, since: float | None, now: float) -> float | None:
    """Since when a condition has held without a break, or None if it does not."""
    return (now if since is None else since) if holds else None


def _scan_version(repository: Repository, name: str, number: int, stamp: str, last: ModelScan) -> ScannedVersion:
    """Read a version's manifest, unless its stamp shows that it has not changed."""
    known = last.versions.get(number)
    if known and known.stamp == stamp and not known.is_lost:
        return known
    try:
        manifest = repository.manifest(name, number)
    except BundleError as error:
        return ScannedVersion(stamp=stamp, error=str(error))
    except OSError as error:  # with no stamp, it is read again next time
        return ScannedVersion(stamp="", error=str(error))
    return ScannedVersion(
        stamp=stamp, checksum=manifest.checksum, held=manifest.held, entities=stored_entities(manifest.features)
    )


def _lost_versions(
    last: ModelScan, found: dict[int, ScannedVersion], rollout: Rollout, has_copy: Callable[[int], bool]
) -> dict[int, ScannedVersion]:
    """The versions whose files went away, and of which this server has a copy.

    Each serves on until a rollback, or until its number or a lower one is published. One that the rollout has ruled out
    never returns, even once `prune` has made the state forget why.
    """
    if last.rollout and not rollout.withdrawn <= last.rollout.withdrawn:
        return {}
    allowed = {
        *rollout.preference({number: version.held for number, version in last.versions.items()}),
        *rollout.in_use,
    }
    known = {version.checksum for version in last.versions.values()}
    arrived = [number for number, version in found.items() if not version.error and version.checksum not in known]
    return {
        number: version.model_copy(update={"is_lost": True})
        for number, version in last.versions.items()
        if not version.error
        and number in allowed
        and (number not in found or found[number].error)
        and not any(other <= number for other in arrived)
        and has_copy(number)
    }
