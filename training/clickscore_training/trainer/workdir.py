"""A run's scratch folder: encoded shards, and checkpoints that outlive an interruption."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path


class WorkDir:
    """One run's folder. `scratch` lasts for the run; checkpoints last until a run succeeds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.scratch = folder / "scratch"

    def checkpoints(self, fingerprint: str) -> Path:
        """Returns the checkpoint folder for this fingerprint of settings and data, and deletes those of any other."""
        folder = self._folder / f"checkpoints-{fingerprint}"
        for other in set(self._folder.glob("checkpoints-*")) - {folder}:
            shutil.rmtree(other)
        folder.mkdir(exist_ok=True)
        return folder


@contextmanager
def open_workdir(root: Path, job: str) -> Iterator[WorkDir]:
    """Locks a folder for a job. The same job gets the same folder, unless another process holds it.

    The folder is deleted afterwards, except that an exception leaves any checkpoints for the next run.
    """
    for attempt in count():
        folder = root / f"{job}-{attempt}"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            workdir = WorkDir(folder)
            shutil.rmtree(workdir.scratch, ignore_errors=True)
            workdir.scratch.mkdir()
            try:
                yield workdir
            finally:
                shutil.rmtree(workdir.scratch)
                if not any(folder.glob("checkpoints-*/*")):
                    shutil.rmtree(folder)
            shutil.rmtree(folder, ignore_errors=True)
            return
