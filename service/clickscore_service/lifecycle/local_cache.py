"""The local cache of bundles: private copies, which a server's workers share.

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
_MIN_STALE_SECONDS = 60  # of another server's unlocked folder: less frees it sooner, and may take one that is starting


@contextmanager
def private_cache_dir() -> Iterator[Path]:
    """A server's cache directory, inside a temporary folder of its own. Removes those of servers that were killed."""
    for other in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - other.lstat().st_mtime > _MIN_STALE_SECONDS:
                _remove_if_unused(other)
    with TemporaryDirectory(prefix=_PREFIX) as folder, locked(Path(folder), fcntl.LOCK_SH):
        yield Path(folder) / "models"


def make_cache_folder(cache_dir: Path, folder: Path) -> None:
    """Make a folder under `cache_dir`, and the server's own folder around that again if TMPDIR has been emptied."""
    cache_dir.parent.mkdir(0o700, parents=True, exist_ok=True)
    if cache_dir.parent.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{cache_dir.parent} belongs to another user")
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[os.stat_result]:
    """Hold an `flock` on a folder, and give its status."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, operation)
        yield os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _remove_if_unused(folder: Path) -> None:
    with suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)


class LocalBundle:
    """One version's copy. A worker holds a shared lock on it while it uses it; the last to stop deletes it."""

    def __init__(self, source: Repository, cache_dir: Path, name: str, version: VersionId) -> None:
        self._source, self._cache_dir, self._name, self._version = source, cache_dir, name, version
        self._copy = self._path(cache_dir, name, version)

    @staticmethod
    def _path(cache_dir: Path, name: str, version: VersionId) -> Path:
        return cache_dir / name / f"{version.number}-{version.checksum}" / "files"

    @staticmethod
    def exists(cache_dir: Path, name: str, version: VersionId) -> bool:
        return LocalBundle._path(cache_dir, name, version).exists()

    @contextmanager
    def use(self) -> Iterator[Path]:
        """Give the copy's folder, fetched and verified if no worker has it yet. Blocks."""
        with ExitStack() as in_use:
            in_use.callback(self._discard)
            with self._exclusive():
                if not self._is_whole():
                    self._fetch()
                in_use.enter_context(locked(self._copy, fcntl.LOCK_SH))
            yield self._copy

    def _is_whole(self) -> bool:
        """Whether all files are there. A cleaner of TMPDIR may have taken some and left the folder."""
        with suppress(FileNotFoundError):
            return all((self._copy / file).exists() for file in Manifest.read(self._copy).serving_files)
        return False

    def _fetch(self) -> None:
        """Copy the version. Only a verified copy gets its name, so no worker can inherit another's half-read one."""
        for stale in self._copy.parent.iterdir():
            shutil.rmtree(stale)
        (unfinished := self._copy.with_name("unfinished")).mkdir()
        self._source.fetch(self._name, self._version.number, unfinished)
        if Manifest.read(unfinished).checksum != self._version.checksum:
            raise OSError("it was replaced while it was being copied")
        unfinished.rename(self._copy)

    def _discard(self) -> None:
        with suppress(OSError), self._exclusive(), ExitStack() as unused:
            if self._copy.exists():
                unused.enter_context(locked(self._copy, fcntl.LOCK_EX | fcntl.LOCK_NB))
            shutil.rmtree(self._copy.parent)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lock out the other workers, from this version only, so that a slow copy delays no other."""
        folder, is_held = self._copy.parent, False
        with ExitStack() as holding:
            while not is_held:  # its last user may delete the folder while this waits
                holding.close()
                make_cache_folder(self._cache_dir, folder)
                with suppress(FileNotFoundError):
                    is_held = os.path.samestat(holding.enter_context(locked(folder, fcntl.LOCK_EX)), folder.stat())
            yield
