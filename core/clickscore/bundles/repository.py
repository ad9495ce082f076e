"""Where models are kept: `<name>/<version>/` for bundles and `<name>/state.json` for the rollout."""

import re
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from clickscore.bundles.manifest import MANIFEST_FILE, Manifest, parse_stored
from clickscore.bundles.rollout import STATE_FORMAT_VERSION, Rollout
from clickscore.errors import InputError, NotFound, quoted
from clickscore.storage import open_storage

MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"

_STATE_FILE, _LOCK_FILE = "state.json", ".lock"
_CLAIMS = ".claims"  # an empty file for each number ever given out, so that none is given out twice
_ABANDONED_LOCK_SECONDS = 60


class Repository:
    def __init__(self, address: str | Path) -> None:
        self._storage = open_storage(address)
        self.address, self.poll_seconds = self._storage.address, self._storage.poll_seconds

    def require_root(self) -> None:
        if not self._storage.exists():
            raise NotFound(f"there is no repository at {self.address}; train a model, or see --repository")

    def names(self, except_for: Container[str] = ()) -> list[str]:
        named = [entry for entry in self._storage.children("") if re.fullmatch(MODEL_NAME, entry)]
        return [name for name in sorted(named) if name not in except_for and self.versions(name)]

    def versions(self, name: str) -> list[int]:
        """Published versions, oldest first. A folder without a manifest is not one yet."""
        return _numbers(self._storage.children(_path(name), holding=MANIFEST_FILE))

    def require(self, name: str, version: int | None = None) -> None:
        versions = self.versions(name)
        if not versions:
            raise NotFound(f"no model {quoted(name)} in {self.address}; it has: {', '.join(self.names()) or 'none'}")
        if version is not None and version not in versions:
            raise NotFound(f"'{name}' has no version {version}; it has: {', '.join(map(str, versions))}")

    def manifest(self, name: str, version: int) -> Manifest:
        return Manifest.parse(self._storage.read(_path(name, version, MANIFEST_FILE)))

    def fingerprint(self, name: str, version: int) -> object:
        """Changes whenever one of a version's files does."""
        return self._storage.files(_path(name, version))

    def fetch(self, name: str, version: int, destination: Path, also: Iterable[str] = ()) -> None:
        """Copy what a server needs into an empty folder, and verify the copy."""
        self._storage.download(_path(name, version, MANIFEST_FILE), destination / MANIFEST_FILE)
        manifest, present = Manifest.read(destination), self._storage.files(_path(name, version))
        wanted = [*manifest.serving_files, *also]
        for file in present.keys() & wanted:
            self._storage.download(_path(name, version, file), destination / file)
        manifest.verify(destination, wanted)

    @contextmanager
    def copied(self, name: str, version: int, also: Iterable[str] = ()) -> Iterator[Path]:
        """A copy that no change to the repository can reach. What is mapped from it outlives it."""
        with TemporaryDirectory(prefix="clickscore-") as folder:
            self.fetch(name, version, Path(folder), also)
            yield Path(folder)

    def publish(self, name: str, bundle: Path) -> int:
        """Add a finished bundle as the next version. It exists once its manifest does."""
        taken = _numbers([*self._storage.children(_path(name)), *self._storage.children(_path(name, _CLAIMS))])
        numbers = count(max(taken, default=0) + 1)
        version = next(number for number in numbers if self._storage.create(_path(name, _CLAIMS, number)))
        try:
            for file in [*Manifest.read(bundle).files, MANIFEST_FILE]:
                self._storage.write(_path(name, version, file), bundle / file)
        except OSError:
            with suppress(OSError):
                if version not in self.versions(name):  # a write that reports failure may still have happened
                    self._storage.delete(_path(name, version))
            raise
        return version

    def delete(self, name: str, version: int) -> None:
        self._storage.create(_path(name, _CLAIMS, version))
        self._storage.delete(_path(name, version, MANIFEST_FILE))
        self._storage.delete(_path(name, version))

    def rollout(self, name: str) -> Rollout | None:
        """None if no command has set one."""
        try:
            return parse_stored(
                Rollout, self._storage.read(_path(name, _STATE_FILE)), _STATE_FILE, STATE_FORMAT_VERSION
            )
        except FileNotFoundError:
            return None

    def change_rollout(self, name: str, change: Callable[[Rollout], Rollout]) -> None:
        with self.locked(name):
            changed = change(self.rollout(name) or Rollout())
            self._storage.write(_path(name, _STATE_FILE), changed.model_dump_json(indent=1).encode())

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keep other commands from changing this model's rollout."""
        while not self._storage.create(_path(name, _LOCK_FILE)):
            lock = self._storage.files(_path(name)).get(_LOCK_FILE)
            if lock and time.time() - lock.changed > _ABANDONED_LOCK_SECONDS:
                self._storage.delete(_path(name, _LOCK_FILE))
            time.sleep(0.05)
        try:
            yield
        finally:
            self._storage.delete(_path(name, _LOCK_FILE))


def _path(name: str, *inner: str | int) -> str:
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f"{quoted(name)} is not a model name; use letters, digits, '_', '-' and '.'")
    return "/".join(map(str, [name, *inner]))


def _numbers(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in names if re.fullmatch(r"[1-9][0-9]{0,14}", name))
