"""The versions of one model that this worker could not load. Each is tried again when its files change, or later."""

from dataclasses import dataclass
from time import monotonic

from clickscore.errors import BundleError
from clickscore.registry.policy import VersionId
from clickscore.registry.repository import Repository

# The wait before a version is tried again. Less recovers sooner, and repeats a hopeless load more often.
_FIRST_RETRY_SECONDS = 2  # after a fault of this machine's, such as a full disk; it doubles with each failure
_MAX_RETRY_SECONDS = 120  # also the wait after a broken bundle, in case it was the reading that failed


@dataclass(frozen=True)
class _LoadFailure:
    """One failed load, with the fingerprint that the version's files had."""

    reason: str
    fingerprint: object
    wait_seconds: float
    retry_at: float


class LoadFailures:
    """One model's failed loads, by version."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name = repository, name
        self._failures: dict[VersionId, _LoadFailure] = {}

    @property
    def reasons(self) -> dict[VersionId, str]:
        """Why each version failed, also those that are being tried again."""
        return {version: failure.reason for version, failure in self._failures.items()}

    @property
    def standing(self) -> list[VersionId]:
        """The versions that are not to be tried yet."""
        return [version for version, failure in self._failures.items() if monotonic() < failure.retry_at]

    def fingerprint(self, version: VersionId) -> object:
        """A value that changes whenever a version's files do. Blocks."""
        try:
            return self._repository.fingerprint(self._name, version.number)
        except OSError:
            return None

    def add(self, version: VersionId, error: Exception, fingerprint: object) -> None:
        """Record a failure. `fingerprint` predates the attempt, so a copy that ends meanwhile is seen."""
        last = self._failures.get(version)
        wait = min(2 * last.wait_seconds, _MAX_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
        if isinstance(error, BundleError):
            wait = _MAX_RETRY_SECONDS
        self._failures[version] = _LoadFailure(
            str(error) or type(error).__name__, fingerprint, wait, monotonic() + wait
        )

    def changed(self, versions: list[VersionId]) -> list[VersionId]:
        """Those of `versions` whose files have changed since they failed. Blocks."""
        return [
            version
            for version in versions
            if (failure := self._failures.get(version)) and self.fingerprint(version) != failure.fingerprint
        ]

    def forget(self, versions: list[VersionId]) -> None:
        for version in versions:
            self._failures.pop(version, None)
