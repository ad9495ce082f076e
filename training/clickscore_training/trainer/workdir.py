"""A run's scratch folder: encoded shards, and checkpoints that outlive an interruption."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


def default_work_root() -> Path:
    if chosen := os.environ.get("CLICKSCORE_WORK"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clickscore"


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


class WorkDir:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.scratch = folder / "scratch"

    def checkpoints(self, fingerprint: str) -> Path:
        """A folder that keeps its content only while the settings and data stay the same."""
        folder = self._folder / f"checkpoints-{fingerprint}"
        for other in set(self._folder.glob("checkpoints-*")) - {folder}:
            shutil.rmtree(other)
        folder.mkdir(exist_ok=True)
        return folder


@contextmanager
def open_workdir(root: Path, job: str) -> Iterator[WorkDir]:
    """The same job gets the same folder, unless another process is in it."""
    for attempt in count():
        folder = root / f"{job}-{attempt}"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            space = WorkDir(folder)
            shutil.rmtree(space.scratch, ignore_errors=True)
            space.scratch.mkdir()
            try:
                yield space
            finally:
                shutil.rmtree(space.scratch)
                if not any(folder.glob("checkpoints-*/*")):
                    shutil.rmtree(folder)
            shutil.rmtree(folder, ignore_errors=True)
            return
