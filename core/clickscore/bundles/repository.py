"""The folder of models: `<name>/<version>/` for bundles and `<name>/state.json` for the rollout.

It relies only on listing, reading, writing, deleting and creating a file if it is absent.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from clickscore.bundles.manifest import MANIFEST_FILE, Manifest, read_versioned
from clickscore.bundles.rollout import STATE_FORMAT_VERSION, Rollout
from clickscore.errors import BundleError, InputError, NotFound, quoted
from clickscore.settings import first_problem

MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"

_STATE_FILE = "state.json"
_CLAIMS = ".claims"  # an empty file for each number ever given out, so that none is given out twice
_ABANDONED_LOCK_SECONDS = 30


class Repository:
    def __init__(self, root: Path) -> None:
        self.root, self.address = root, str(root.resolve())

    def names(self, except_for: Container[str] = ()) -> list[str]:
        named = [entry for entry in _entries(self.root) if re.fullmatch(MODEL_NAME, entry) and entry not in except_for]
        return [name for name in sorted(named) if self.versions(name)]

    def versions(self, name: str) -> list[int]:
        """Published versions, oldest first. A folder without a manifest is not one yet."""
        folder = self._model_folder(name)  # servers poll this, and building a Path costs more than the call
        return [number for number in _numbers(folder) if os.path.isfile(f"{folder}/{number}/{MANIFEST_FILE}")]  # noqa: PTH113

    def require(self, name: str, version: int | None = None) -> None:
        versions = self.versions(name)
        if not versions:
            raise NotFound(f"no model {quoted(name)} in {self.root}; it has: {', '.join(self.names()) or 'none'}")
        if version is not None and version not in versions:
            raise NotFound(f"'{name}' has no version {version}; it has: {', '.join(map(str, versions))}")

    def folder(self, name: str, version: int) -> Path:
        return self._model_folder(name) / str(version)

    def _model_folder(self, name: str) -> Path:
        if not re.fullmatch(MODEL_NAME, name):
            raise InputError(f"{quoted(name)} is not a model name; use letters, digits, '_', '-' and '.'")
        return self.root / name

    def manifest(self, name: str, version: int) -> Manifest:
        return Manifest.read(self.folder(name, version))

    def fingerprint(self, name: str, version: int) -> object:
        """Changes whenever one of a version's files does."""
        files = sorted(self.folder(name, version).iterdir())
        return [(file.name, (facts := file.stat()).st_size, facts.st_ctime_ns) for file in files]

    def fetch(self, name: str, version: int, destination: Path) -> None:
        """Copy what a server needs into an empty folder. The copy is not yet verified."""
        source = self.folder(name, version)
        shutil.copyfile(source / MANIFEST_FILE, destination / MANIFEST_FILE)
        for file in Manifest.read(destination).serving_files:
            if (source / file).is_file():
                shutil.copyfile(source / file, destination / file)

    def publish(self, name: str, bundle: Path) -> int:
        """Add a finished bundle as the next version. It exists once its manifest does."""
        version = self._claim(name)
        folder = self.folder(name, version)
        folder.mkdir()
        try:
            for file in [*Manifest.read(bundle).files, MANIFEST_FILE]:
                with _replacing(folder / file) as unfinished:
                    shutil.copyfile(bundle / file, unfinished)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return version

    def _claim(self, name: str) -> int:
        claims = self._model_folder(name) / _CLAIMS
        claims.mkdir(parents=True, exist_ok=True)
        numbers = count(max(_numbers(claims) + _numbers(claims.parent), default=0) + 1)
        return next(number for number in numbers if _create(claims / str(number)))

    def delete(self, name: str, version: int) -> None:
        claims = self._model_folder(name) / _CLAIMS
        claims.mkdir(exist_ok=True)
        _create(claims / str(version))
        (self.folder(name, version) / MANIFEST_FILE).unlink()
        shutil.rmtree(self.folder(name, version))

    def rollout(self, name: str) -> Rollout | None:
        """None if no command has set one."""
        path = self._model_folder(name) / _STATE_FILE
        try:
            return Rollout.model_validate(read_versioned(path, STATE_FORMAT_VERSION))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise BundleError(f"{_STATE_FILE} is not valid: {first_problem(error)}") from None

    def change_rollout(self, name: str, change: Callable[[Rollout], Rollout]) -> None:
        with self.locked(name):
            changed = change(self.rollout(name) or Rollout())
            with _replacing(self._model_folder(name) / _STATE_FILE) as unfinished:
                unfinished.write_text(changed.model_dump_json(indent=1))

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keep other commands from changing this model's rollout."""
        lock = self._model_folder(name) / ".lock"
        while not _create(lock):
            with suppress(FileNotFoundError):
                if time.time() - lock.stat().st_mtime > _ABANDONED_LOCK_SECONDS:
                    lock.unlink()
            time.sleep(0.02)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []


def _numbers(folder: Path) -> list[int]:
    return sorted(int(entry) for entry in _entries(folder) if re.fullmatch(r"[1-9][0-9]{0,14}", entry))


def _create(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write; readers see the whole of it at `path`, or nothing."""
    unfinished = path.with_name(f".{path.name}.partial")
    yield unfinished
    with unfinished.open("rb") as file:
        os.fsync(file.fileno())
    unfinished.replace(path)
