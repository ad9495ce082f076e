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

from clickscore.bundles.repository import Repository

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


@contextmanager
def locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _remove_if_unused(folder: Path) -> None:
    with suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)


class Copies:
    """One model's copies. A worker holds a shared lock on each that it uses."""

    def __init__(self, source: Repository, private: Path, name: str) -> None:
        self._source, self._name, self._folder = source, name, private / name
        self.repository = Repository(private)

    @contextmanager
    def use(self, version: int) -> Iterator[Path]:
        copy = self._folder / str(version)
        with ExitStack() as in_use:
            in_use.callback(self._discard, copy)
            with self._alone():
                if not copy.exists():
                    self._fetch(version, copy)
                in_use.enter_context(locked(copy, fcntl.LOCK_SH))
            yield copy

    def _fetch(self, version: int, copy: Path) -> None:
        """Only a verified copy gets its name, so no worker can inherit another's half-read one."""
        with TemporaryDirectory(dir=self._folder) as unfinished:
            self._source.fetch(self._name, version, Path(unfinished))
            Path(unfinished).rename(copy)

    def _discard(self, copy: Path) -> None:
        with suppress(OSError), self._alone():
            _remove_if_unused(copy)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder, fcntl.LOCK_EX):
            yield
