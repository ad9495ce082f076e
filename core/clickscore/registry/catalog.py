"""One model's versions as a command sees them: which is served, and why the others are not."""

from collections.abc import Callable, Iterator
from copy import copy
from itertools import takewhile

from clickscore.bundle.bundle import Bundle
from clickscore.bundle.manifest import Manifest
from clickscore.errors import BundleError, NotFound
from clickscore.registry.policy import Holds, desired_roles
from clickscore.registry.repository import Repository
from clickscore.registry.rollout import Rollout
from clickscore.runtime.session import RuntimeOptions


class Catalog:
    """A snapshot of one model's versions and rollout state, for one command.

    A version is checked by loading it, which is slow. So each is checked only when needed, and only once.
    """

    def __init__(self, repository: Repository, name: str, rollout: Rollout | None = None) -> None:
        self._repository, self.name = repository, name
        self.rollout = rollout or repository.rollout(name) or Rollout()
        self.versions = repository.versions(name)
        self.manifests: dict[int, Manifest] = {}
        self._load_failures: dict[int, str | None] = {}
        self._opened: tuple[int, Bundle] | None = None  # by the latest check
        for version in self.versions:
            try:
                self.manifests[version] = repository.manifest(name, version)
            except BundleError as error:
                self._load_failures[version] = str(error)

    def load_failure(self, version: int) -> str | None:
        """Say why a server would refuse this version, or return None. It runs the checks that a server runs."""
        if version not in self._load_failures:
            try:
                self._opened = version, self._open(version, RuntimeOptions())
                self._load_failures[version] = None
            except BundleError as error:
                self._load_failures[version] = str(error)
        return self._load_failures[version]

    @property
    def _holds(self) -> Holds:
        return {version: manifest.held for version, manifest in self.manifests.items()}

    def servable(self, among: Callable[[int], bool] = bool) -> Iterator[int]:
        """Yield the served version, then those that a rollback would fall back to; of those only, that pass `among`."""
        preference = filter(among, self.rollout.preference(self._holds))
        return (version for version in preference if self.load_failure(version) is None)

    def damaged_preferred_versions(self) -> list[int]:
        """List the versions that would be served ahead of the served one, if their files were whole.

        A server that loaded one before the damage still serves it.
        """
        holds = {version: list[str]() for version in self.versions} | self._repository.lost_versions(self.name)
        preference = self.rollout.preference(holds | dict(self._holds))
        return list(takewhile(lambda version: version != self.served, preference))

    def with_rollout(self, rollout: Rollout) -> "Catalog":
        """Return a catalog of the same versions under another rollout state. The two share their checks."""
        changed = copy(self)
        changed.rollout = rollout
        return changed

    @property
    def served(self) -> int | None:
        """The version that a newly started server would serve."""
        return desired_roles(self.rollout, self._holds, lambda number: not self.load_failure(number)).served

    def choose(self, version: int | None) -> int:
        """Return the version asked for, or else the served one. Raises NotFound if there is none."""
        self._repository.require(self.name, version)
        chosen = version or self.served
        if chosen is None:
            raise NotFound(f"no version of '{self.name}' is served; `clickscore models list` says why")
        return chosen

    def open(self, version: int, runtime: RuntimeOptions) -> Bundle:
        """Verify and load a version. The latest check's bundle is reused if it suits."""
        if self._opened and self._opened[0] == version and runtime == RuntimeOptions():
            return self._opened[1]
        try:
            return self._open(version, runtime)
        except BundleError as error:
            raise BundleError(f"version {version} of '{self.name}': {error}") from None

    def _open(self, version: int, runtime: RuntimeOptions) -> Bundle:
        with self._repository.local_copy(self.name, version) as folder:
            return Bundle(folder, runtime)
