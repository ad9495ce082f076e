"""The model repository: `<name>/<version>/` holds a bundle, and `<name>/state.json` the model's rollout state."""

import re
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from clickscore.bundle.manifest import MANIFEST_FILE, Manifest, parse_stored
from clickscore.errors import BundleError, InputError, NotFound, quote
from clickscore.progress import say
from clickscore.registry.claims import Claims, version_numbers
from clickscore.registry.rollout import STATE_FORMAT_VERSION, Rollout
from clickscore.storage import open_storage
from clickscore.storage.base import FileStamp

MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"

_STATE_FILE, _BACKUP_FILE = "state.json", ".state.backup.json"
_LOCK_FILE = ".lock"
_CHANGE_FILE = ".changed"  # at the root; every change rewrites it, so that one read shows whether there was any
# How long a version's folder that is being filled by hand may go without a write before it counts as abandoned.
# Less frees its space sooner, but could delete a slow copy.
_ABANDONED_COPY_SECONDS = 3600
_LOCK_RETRY_SECONDS = 0.05  # less takes a freed lock sooner; more makes fewer requests to the storage
_FIRST_NOTICE_SECONDS, _NEXT_NOTICE_SECONDS = 1, 10  # of waiting for a lock; less explains sooner, and more is quieter


class Repository:
    """Reads and writes a model repository, in a folder or a bucket. It caches nothing.

    Several processes may share one. Writers take a lock for each model, and readers take none.
    """

    def __init__(self, address: str | Path) -> None:
        self._storage = open_storage(address)
        self.address, self.poll_seconds = self._storage.address, self._storage.poll_seconds
        self.lists_cheaply = self._storage.lists_cheaply

    def require_root(self) -> None:
        """Raise NotFound unless the repository exists."""
        if not self._storage.exists():
            raise NotFound(f"there is no repository at {self.address}; train a model, or see --repository")

    def names(self, except_for: Container[str] = ()) -> list[str]:
        """List the models that have a published version."""
        candidates = [entry for entry in self._storage.children("") if re.fullmatch(MODEL_NAME, entry)]
        return [name for name in sorted(candidates) if name not in except_for and self.versions(name)]

    def versions(self, name: str) -> list[int]:
        """List a model's published versions, oldest first. A folder without a manifest is not one yet."""
        return list(self.manifest_stamps(name))

    def manifest_stamps(self, name: str) -> dict[int, FileStamp]:
        """Return the stamp of each published version's manifest, oldest version first."""
        stamps = self._storage.subfolders_with(_path(name), MANIFEST_FILE)
        return {version: stamps[str(version)] for version in version_numbers(stamps)}

    def is_model_deleted(self, name: str) -> bool:
        """Whether a model's folder is gone from a repository that is still there.

        An empty one may be a failed mount.
        """
        entries = self._storage.children("")
        return name not in entries and (_CHANGE_FILE in entries or bool(self.names()))

    def change_mark(self) -> str | None:
        """Return a token that differs after each publication, deletion and command, or None if there is none yet."""
        with suppress(FileNotFoundError):
            return self._storage.read(_CHANGE_FILE).decode(errors="replace")
        return None

    def _mark_change(self) -> None:
        with suppress(OSError):  # the change itself has happened, and servers list the repository now and then
            self._storage.write(_CHANGE_FILE, uuid4().hex.encode())

    def require(self, name: str, version: int | None = None) -> None:
        """Raise NotFound unless the model exists, and has `version` if one is given."""
        versions = self.versions(name)
        if not versions:
            raise NotFound(f"no model {quote(name)} in {self.address}; it has: {', '.join(self.names()) or 'none'}")
        if version is not None and version not in versions:
            raise NotFound(f"'{name}' has no version {version}; it has: {', '.join(map(str, versions))}")

    def manifest(self, name: str, version: int) -> Manifest:
        return Manifest.parse(self._storage.read(_path(name, version, MANIFEST_FILE)))

    def fingerprint(self, name: str, version: int) -> object:
        """Return a value that changes whenever one of a version's files does."""
        return self._storage.files(_path(name, version))

    def fetch(self, name: str, version: int, destination: Path, also: Iterable[str] = ()) -> None:
        """Copy the files that a server needs, and those in `also`, into an empty folder, and verify the copy."""
        self._storage.download(_path(name, version, MANIFEST_FILE), destination / MANIFEST_FILE)
        manifest = Manifest.read(destination)
        present = self._storage.files(_path(name, version))
        needed = [*manifest.serving_files, *also]
        for file in present.keys() & needed:
            self._storage.download(_path(name, version, file), destination / file)
        manifest.verify(destination, needed)

    @contextmanager
    def local_copy(self, name: str, version: int, also: Iterable[str] = ()) -> Iterator[Path]:
        """Fetch a version into a temporary folder, which no change to the repository can reach.

        The folder is deleted when the block ends. Files that were memory-mapped from it stay readable.
        """
        with TemporaryDirectory(prefix="clickscore-") as folder:
            self.fetch(name, version, Path(folder), also)
            yield Path(folder)

    def publish(self, name: str, bundle: Path) -> int:
        """Add a finished bundle as the next version, and return its number.

        The manifest, written last, makes it exist.
        """
        manifest = Manifest.read(bundle)
        claims = Claims(self._storage, _path(name))
        with ExitStack() as publishing:
            with self.lock(name):  # so that `collect_garbage` never finds a claim whose lock is yet to be taken
                version = claims.take()
                publishing.enter_context(self._lock(_publication_lock(name, version)))
            try:
                for file in [*manifest.files, MANIFEST_FILE]:
                    self._storage.write(_path(name, version, file), bundle / file)
            except OSError:
                with suppress(OSError):
                    if version not in self.versions(name):  # a write that reports failure may still have happened
                        self.delete(name, version)
                raise
            self._mark_change()
            with suppress(OSError):
                claims.record(version, "held" if manifest.held else "live")
        return version

    def lost_versions(self, name: str) -> dict[int, list[str]]:
        """Find versions whose manifest is gone although no command deleted them, each with its hold reasons."""
        claims = Claims(self._storage, _path(name))
        published = set(self.versions(name))
        folders = version_numbers(self._storage.children(_path(name)))
        outcomes = {version: claims.outcome(version) for version in claims.all() if version not in published}
        return {
            version: ["held"] if outcome == "held" else []
            for version, outcome in outcomes.items()
            if outcome in ("live", "held")
            or (not outcome and version not in folders and not self._is_publishing(name, version))
        }

    def _is_publishing(self, name: str, version: int) -> bool:
        if unlock := self._storage.try_lock(_publication_lock(name, version)):
            unlock()
        return not unlock

    def delete(self, name: str, version: int) -> None:
        """Delete a version. Its manifest goes first, so that it stops being a version before it loses other files."""
        Claims(self._storage, _path(name)).record(version, "gone")
        self._storage.delete(_path(name, version, MANIFEST_FILE))
        self._storage.delete(_path(name, version))
        self._mark_change()

    def collect_garbage(self, name: str, keep_claims: Collection[int]) -> list[int]:
        """Delete abandoned publications, and return their numbers. Call it under the model's lock.

        It also deletes the claims of versions that are gone. It leaves alone the versions in `keep_claims`.
        """
        claims = Claims(self._storage, _path(name))
        abandoned = []
        claimed = claims.all()
        folders = version_numbers(self._storage.children(_path(name)))
        in_progress = {version for version in {*claimed} - {*self.versions(name)} if self._is_publishing(name, version)}
        for version in sorted({*claimed, *folders} - in_progress - {*self.versions(name), *keep_claims}):
            last_write = max((stamp.changed for stamp in self._storage.files(_path(name, version)).values()), default=0)
            if version in claimed or time.time() - last_write > _ABANDONED_COPY_SECONDS:
                if version in folders:
                    abandoned.append(version)
                self.delete(name, version)
        claims.keep_only({*self.versions(name), *in_progress, *keep_claims})
        return abandoned

    def rollout(self, name: str) -> Rollout | None:
        """Read a model's rollout state, or return None if no command has set one."""
        try:
            return self._read_rollout(name, _STATE_FILE)
        except FileNotFoundError:
            return None
        except BundleError as error:
            remedy = "" if "upgrade" in str(error) else f"; run: clickscore models repair {name}"
            raise BundleError(f"{error}{remedy}") from None

    def rollout_backup(self, name: str) -> Rollout | None:
        """Read the backup of the rollout state, or return None if it is missing or unreadable."""
        with suppress(FileNotFoundError, BundleError):
            return self._read_rollout(name, _BACKUP_FILE)
        return None

    def _read_rollout(self, name: str, file: str) -> Rollout:
        return parse_stored(Rollout, self._storage.read(_path(name, file)), file, STATE_FORMAT_VERSION)

    def change_rollout(self, name: str, change: Callable[[Rollout], Rollout]) -> None:
        """Read, change and write the rollout state, under the model's lock."""
        with self.lock(name):
            self.write_rollout(name, change(self.rollout(name) or Rollout()))

    def write_rollout(self, name: str, rollout: Rollout) -> None:
        """Write the rollout state and its backup. Call it under the model's lock."""
        for file in (_STATE_FILE, _BACKUP_FILE):
            self._storage.write(_path(name, file), rollout.model_dump_json(indent=1).encode())
        self._mark_change()

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Hold the model's lock, waiting for it if need be, so that no other command changes the model."""
        return self._lock(_path(name, _LOCK_FILE))

    @contextmanager
    def _lock(self, path: str) -> Iterator[None]:
        notice_at = time.monotonic() + _FIRST_NOTICE_SECONDS
        while not (unlock := self._storage.try_lock(path)):
            if time.monotonic() > notice_at:
                notice_at += _NEXT_NOTICE_SECONDS
                say(f"waiting for another command, which holds {self.address}/{path}")
            time.sleep(_LOCK_RETRY_SECONDS)
        try:
            yield
        finally:
            unlock()


def _publication_lock(name: str, version: int) -> str:
    return _path(name, f".publishing-{version}")


def _path(name: str, *inner: str | int) -> str:
    """Join a path inside a model's folder. Raises InputError for a name that is not a valid model name."""
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f"{quote(name)} is not a model name; use letters, digits, '_', '-' and '.'")
    return "/".join(map(str, [name, *inner]))
