"""The versions of one model that this worker could not load. Each is tried again when its files change, or later."""

from dataclasses import dataclass
from time import monotonic

from clickscore.errors import BundleError
from clickscore.registry.policy import VersionId
from clickscore.registry.repository import Repository

_SECONDS_BEFORE_RETRY = 2  # after a fault of this machine's, such as a full disk
_SECONDS_BEFORE_SECOND_LOOK = 120  # at a broken bundle, in case it was the reading that failed


@dataclass(frozen=True)
class _LoadFailure:
    reason: str
    fingerprint: object
    retry_at: float


class LoadFailures:
    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name = repository, name
        self._refusals: dict[VersionId, _LoadFailure] = {}

    @property
    def reasons(self) -> dict[VersionId, str]:
        """Also of those that are being tried again."""
        return {version: refusal.reason for version, refusal in self._refusals.items()}

    @property
    def standing(self) -> list[VersionId]:
        return [version for version, refusal in self._refusals.items() if monotonic() < refusal.retry_at]

    def fingerprint(self, version: VersionId) -> object:
        """Blocks."""
        try:
            return self._repository.fingerprint(self._name, version.number)
        except OSError:
            return None

    def add(self, version: VersionId, error: Exception, fingerprint: object) -> None:
        """`fingerprint` predates the attempt, so a copy that ends meanwhile is seen."""
        wait = _SECONDS_BEFORE_SECOND_LOOK if isinstance(error, BundleError) else _SECONDS_BEFORE_RETRY
        self._refusals[version] = _LoadFailure(str(error) or type(error).__name__, fingerprint, monotonic() + wait)

    def changed(self, versions: list[VersionId]) -> list[VersionId]:
        """Blocks."""
        return [
            each for each in versions if (own := self._refusals.get(each)) and self.fingerprint(each) != own.fingerprint
        ]

    def forget(self, versions: list[VersionId]) -> None:
        for version in versions:
            self._refusals.pop(version, None)
