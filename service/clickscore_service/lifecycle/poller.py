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
from clickscore_service.lifecycle.local_cache import LocalBundle, locked, make_cache_folder
from clickscore_service.lifecycle.scan import GRACE_SECONDS, ModelScan, scan_model

# Where listing costs money, for a change that no command made. Less finds it sooner, at a few listings a model.
_SECONDS_BETWEEN_LISTINGS = 60
_SCAN_FILE, _POLLED_FILE = "scan.json", "polled"


class RepositoryScan(StoredModel):
    """What one poll found."""

    models: dict[str, ModelScan] = Field(default_factory=dict)
    change_mark: str | None = None
    listed_at: float | None = None  # where listing is not done at every poll


class RepositoryPoller:
    """One worker's side of the polling. It blocks, and is called from one thread.

    If the shared files cannot be written, each worker polls for itself.
    """

    def __init__(self, repository: Repository, cache_dir: Path, only: Sequence[str], seconds: float | None) -> None:
        self._repository, self._cache_dir, self._only = repository, cache_dir, only
        self.seconds, self._folder = seconds or repository.poll_seconds, cache_dir / ".poller"
        self._latest, self._polled_at = RepositoryScan(), -float("inf")
        self._file_stamp: tuple[int, int] | None = None

    def poll(self, force: bool = False) -> RepositoryScan:
        """The latest scan, renewed first if that is due, or if `force` is set."""
        with ExitStack() as lock:
            try:
                make_cache_folder(self._cache_dir, self._folder)
                lock.enter_context(locked(self._folder, fcntl.LOCK_EX | (0 if force else fcntl.LOCK_NB)))
                may_poll = True
            except OSError as error:
                may_poll = not isinstance(error, BlockingIOError)
            self._read_shared()
            if may_poll and (force or monotonic() - self._polled_at >= self.seconds):
                before, self._polled_at = self._latest, monotonic()
                self._latest = self._scan_again(before)
                self._write_shared(self._latest != before)
        return self._latest

    def _read_shared(self) -> None:
        with suppress(OSError, ValueError, ValidationError):
            if (stamp := self._stamp()) != self._file_stamp:
                self._latest = RepositoryScan.model_validate_json((self._folder / _SCAN_FILE).read_bytes())
                self._file_stamp = stamp
            self._polled_at = max(self._polled_at, float((self._folder / _POLLED_FILE).read_text()))

    def _write_shared(self, has_changed: bool) -> None:
        path = self._folder / _SCAN_FILE
        try:
            if has_changed or not path.exists():
                path.with_suffix(".partial").write_text(self._latest.model_dump_json(), encoding="utf-8")
                path.with_suffix(".partial").replace(path)
                self._file_stamp = self._stamp()
            (self._folder / _POLLED_FILE).write_text(str(self._polled_at))
        except OSError:
            with suppress(OSError):  # no sibling may take an older scan for this one
                path.unlink()

    def _stamp(self) -> tuple[int, int]:
        status = (self._folder / _SCAN_FILE).stat()
        return status.st_ino, status.st_mtime_ns

    def _scan_again(self, last: RepositoryScan) -> RepositoryScan:
        """Scan every model. Where listing costs money, only if the change mark has moved or a listing is due."""
        repository, now, mark = self._repository, monotonic(), None
        try:
            if not repository.lists_cheaply:
                mark = repository.change_mark()
                is_unsettled = any(model.needs_another_look for model in last.models.values())
                due = GRACE_SECONDS if is_unsettled else _SECONDS_BETWEEN_LISTINGS
                if mark == last.change_mark and last.listed_at is not None and now - last.listed_at < due:
                    return last
            known = [name for name, model in last.models.items() if not model.is_deleted]
            names = self._only or [*known, *repository.names(except_for=known)]
        except OSError as error:
            scans = {name: last.models.get(name, ModelScan()) for name in [*self._only, *last.models]}
            return RepositoryScan(
                models={name: model.model_copy(update={"problem": str(error)}) for name, model in scans.items()}
            )
        scans = {
            name: scan_model(
                repository,
                name,
                last.models.get(name, ModelScan()),
                partial(LocalBundle.exists, self._cache_dir, name),
                now,
            )
            for name in names
        }
        return RepositoryScan(models=scans, change_mark=mark, listed_at=None if repository.lists_cheaply else now)
