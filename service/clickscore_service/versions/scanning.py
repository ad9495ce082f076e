"""What the repository says about one model. A read that fails must never look like an empty answer."""

from dataclasses import dataclass, field
from time import monotonic

from clickscore.bundles.repository import Repository
from clickscore.bundles.rollout import Rollout
from clickscore.errors import BundleError

_SECONDS_BEFORE_RETRY = 2  # after a fault of this machine's, such as a full disk
_SECONDS_BEFORE_SECOND_LOOK = 120  # at a broken bundle, in case it was the reading that failed
_SECONDS_BEFORE_STATE_IS_GONE = 10


@dataclass(frozen=True)
class Refusal:
    reason: str
    fingerprint: object
    retry_at: float


@dataclass(frozen=True)
class Scan:
    rollout: Rollout = field(default_factory=Rollout)
    holds: dict[int, list[str]] = field(default_factory=dict)  # of each version whose manifest was read
    refusals: dict[int, str] = field(default_factory=dict)


class Scanner:
    """Blocks, and is called from one thread at a time."""

    def __init__(self, repository: Repository, copies: Repository, name: str) -> None:
        self._repository, self._copies, self._name = repository, copies, name
        self._holds: dict[int, list[str]] = {}
        self._refusals: dict[int, Refusal] = {}
        self._rollout, self._state_seen_at = Rollout(), -float("inf")
        self.found_versions = False

    def scan(self) -> Scan:
        """Versions that only the private copies still have count too: another worker may be serving one."""
        sources = dict.fromkeys(self._repository.versions(self._name), self._repository)
        if rollout := self._repository.rollout(self._name):
            self._rollout, self._state_seen_at = rollout, monotonic()
        elif not sources:
            self._state_seen_at = monotonic()
        elif monotonic() - self._state_seen_at > _SECONDS_BEFORE_STATE_IS_GONE:
            self._rollout = Rollout()
        self.found_versions = bool(sources)
        sources |= dict.fromkeys(self._copies.versions(self._name), self._copies)
        for version, refusal in list(self._refusals.items()):
            if (
                version not in sources
                or monotonic() > refusal.retry_at
                or self.fingerprint(version) != refusal.fingerprint
            ):
                del self._refusals[version]
                self._holds.pop(version, None)
        self._holds = {version: holds for version, holds in self._holds.items() if version in sources}
        for version in sources.keys() - self._holds.keys() - self._refusals.keys():
            fingerprint = self.fingerprint(version)
            try:
                self._holds[version] = sources[version].manifest(self._name, version).held
            except (BundleError, OSError) as error:
                self.refuse(version, error, fingerprint)
        return self.latest()

    def latest(self) -> Scan:
        return Scan(
            self._rollout,
            dict(self._holds),
            {version: each.reason for version, each in self._refusals.items()},
        )

    def fingerprint(self, version: int) -> object:
        try:
            return self._repository.fingerprint(self._name, version)
        except OSError:
            return None

    def refuse(self, version: int, error: Exception, fingerprint: object) -> None:
        """Until its files change. `fingerprint` predates the attempt, so a copy that ends meanwhile is seen."""
        retry_at = monotonic() + (
            _SECONDS_BEFORE_SECOND_LOOK if isinstance(error, BundleError) else _SECONDS_BEFORE_RETRY
        )
        self._refusals[version] = Refusal(str(error) or type(error).__name__, fingerprint, retry_at)
