"""Polls the repository once for a whole server. Whichever worker's turn it is shares what it found, in a file."""

import fcntl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic

from pydantic import Field, ValidationError

from clickscore.bundle.manifest import StoredModel
from clickscore.registry.repository import Repository
from clickscore_service.lifecycle.local_cache import LocalBundle, locked, make_private
from clickscore_service.lifecycle.scan import GRACE_SECONDS, ModelScan, scan

# Where listing costs money, for a change that no command made. Less finds it sooner, at a few listings a model.
_SECONDS_BETWEEN_LISTINGS = 60
_SNAPSHOT_FILE, _POLLED_FILE = "snapshot.json", "polled"


class RepositoryScan(StoredModel):
    models: dict[str, ModelScan] = Field(default_factory=dict)
    change_mark: str | None = None
    listed_at: float | None = None  # where listing is not done at every poll


class RepositoryPoller:
    """Blocks, and is called from one thread. If the shared files cannot be written, each worker polls for itself."""

    def __init__(self, repository: Repository, private: Path, only: Sequence[str], seconds: float | None) -> None:
        self._repository, self._private, self._only = repository, private, only
        self.seconds, self._folder = seconds or repository.poll_seconds, private / ".poller"
        self._snapshot, self._polled_at = RepositoryScan(), -float("inf")
        self._file_stamp: tuple[int, int] | None = None

    def poll(self, at_once: bool = False) -> RepositoryScan:
        """The latest snapshot, renewed first if it is due; `at_once`, whether or not it is."""
        with ExitStack() as turn:
            try:
                make_private(self._private, self._folder)
                turn.enter_context(locked(self._folder, fcntl.LOCK_EX | (0 if at_once else fcntl.LOCK_NB)))
                is_mine = True
            except OSError as error:
                is_mine = not isinstance(error, BlockingIOError)
            self._read_shared()
            if is_mine and (at_once or monotonic() - self._polled_at >= self.seconds):
                before, self._polled_at = self._snapshot, monotonic()
                self._snapshot = self._renewed(before)
                self._write_shared(self._snapshot != before)
        return self._snapshot

    def _read_shared(self) -> None:
        with suppress(OSError, ValueError, ValidationError):
            if (stamp := self._stamp()) != self._file_stamp:
                self._snapshot = RepositoryScan.model_validate_json((self._folder / _SNAPSHOT_FILE).read_bytes())
                self._file_stamp = stamp
            self._polled_at = max(self._polled_at, float((self._folder / _POLLED_FILE).read_text()))

    def _write_shared(self, has_changed: bool) -> None:
        path = self._folder / _SNAPSHOT_FILE
        try:
            if has_changed or not path.exists():
                path.with_suffix(".partial").write_text(self._snapshot.model_dump_json(), encoding="utf-8")
                path.with_suffix(".partial").replace(path)
                self._file_stamp = self._stamp()
            (self._folder / _POLLED_FILE).write_text(str(self._polled_at))
        except OSError:
            with suppress(OSError):  # no sibling may take an older snapshot for this one
                path.unlink()

    def _stamp(self) -> tuple[int, int]:
        status = (self._folder / _SNAPSHOT_FILE).stat()
        return status.st_ino, status.st_mtime_ns

    def _renewed(self, last: RepositoryScan) -> RepositoryScan:
        repository, now, mark = self._repository, monotonic(), None
        try:
            if not repository.lists_cheaply:
                mark, is_unsettled = (
                    repository.change_mark(),
                    any(own.needs_another_look for own in last.models.values()),
                )
                due = GRACE_SECONDS if is_unsettled else _SECONDS_BETWEEN_LISTINGS
                if mark == last.change_mark and last.listed_at is not None and now - last.listed_at < due:
                    return last
            known = [name for name, own in last.models.items() if not own.is_deleted]
            names = self._only or [*known, *repository.names(except_for=known)]
        except OSError as error:
            scans = {name: last.models.get(name, ModelScan()) for name in [*self._only, *last.models]}
            return RepositoryScan(
                models={name: own.model_copy(update={"problem": str(error)}) for name, own in scans.items()}
            )
        scans = {
            name: scan(
                repository,
                name,
                last.models.get(name, ModelScan()),
                partial(LocalBundle.exists, self._private, name),
                now,
            )
            for name in names
        }
        return RepositoryScan(models=scans, change_mark=mark, listed_at=None if repository.lists_cheaply else now)
