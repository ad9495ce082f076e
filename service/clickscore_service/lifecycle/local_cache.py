"""Private copies of versions, shared by a server's workers.

ONNX Runtime maps a model's files: rewriting one changes its scores, and truncating one kills the
process. So a server maps only copies that nothing else knows of.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from clickscore.bundle.manifest import Manifest
from clickscore.registry.policy import VersionId
from clickscore.registry.repository import Repository

_PREFIX = "clickscore-serve-"


@contextmanager
def private_folder() -> Iterator[Path]:
    """Also removes the folders of servers that were killed."""
    for other in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - other.lstat().st_mtime > 60:
                _remove_if_unused(other)
    with TemporaryDirectory(prefix=_PREFIX) as folder, locked(Path(folder), fcntl.LOCK_SH):
        yield Path(folder)


def make_private(private: Path, folder: Path) -> None:
    """Make a folder under `private`, and the server's own folder around that again if TMPDIR has been emptied."""
    private.parent.mkdir(0o700, parents=True, exist_ok=True)
    if private.parent.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{private.parent} belongs to another user")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked(folder: Path, how: int) -> Iterator[os.stat_result]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _remove_if_unused(folder: Path) -> None:
    with suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)


class LocalBundle:
    """One version's copy. A worker holds a shared lock on it while it uses it; the last to stop deletes it."""

    def __init__(self, source: Repository, private: Path, name: str, version: VersionId) -> None:
        self._source, self._private, self._name, self._version = source, private, name, version
        self._copy = self._path(private, name, version)

    @staticmethod
    def _path(private: Path, name: str, version: VersionId) -> Path:
        return private / name / f"{version.number}-{version.checksum}" / "files"

    @staticmethod
    def exists(private: Path, name: str, version: VersionId) -> bool:
        return LocalBundle._path(private, name, version).exists()

    @contextmanager
    def use(self) -> Iterator[Path]:
        with ExitStack() as in_use:
            in_use.callback(self._discard)
            with self._alone():
                if not self._is_whole():
                    self._fetch()
                in_use.enter_context(locked(self._copy, fcntl.LOCK_SH))
            yield self._copy

    def _is_whole(self) -> bool:
        """A cleaner of TMPDIR may have taken some files and left the folder."""
        with suppress(FileNotFoundError):
            return all((self._copy / file).exists() for file in Manifest.read(self._copy).serving_files)
        return False

    def _fetch(self) -> None:
        """Only a verified copy gets its name, so no worker can inherit another's half-read one."""
        for stale in self._copy.parent.iterdir():
            shutil.rmtree(stale)
        (unfinished := self._copy.with_name("unfinished")).mkdir()
        self._source.fetch(self._name, self._version.number, unfinished)
        if Manifest.read(unfinished).checksum != self._version.checksum:
            raise OSError("it was replaced while it was being copied")
        unfinished.rename(self._copy)

    def _discard(self) -> None:
        with suppress(OSError), self._alone(), ExitStack() as unused:
            if self._copy.exists():
                unused.enter_context(locked(self._copy, fcntl.LOCK_EX | fcntl.LOCK_NB))
            shutil.rmtree(self._copy.parent)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Of this version only, so that a slow copy delays no other."""
        folder, is_held = self._copy.parent, False
        with ExitStack() as holding:
            while not is_held:  # its last user may delete the folder while this waits
                holding.close()
                make_private(self._private, folder)
                with suppress(FileNotFoundError):
                    is_held = os.path.samestat(holding.enter_context(locked(folder, fcntl.LOCK_EX)), folder.stat())
            yield
