"""Storage in an S3 bucket."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from threading import Event, Thread

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from clickscore.storage.base import FileStamp

_RENEWAL_SECONDS = (
    1  # between a holder's rewrites of its lock; more makes fewer requests, and less survives more failures
)
_LEASE_SECONDS = 8  # without a rewrite, a lock is lost; less frees a dead holder's sooner, but risks two holders
_TRANSFER_TIMEOUT = timedelta(minutes=30)  # for a whole request; more allows larger files on slower links
_READ_TIMEOUT = timedelta(seconds=20)  # for the next bytes; more outlasts a stall, and less reports one sooner
_MAX_RETRIES, _RETRY_TIMEOUT = 3, timedelta(seconds=10)  # more outlast a brief outage; fewer report a long one sooner


class S3Storage:
    """`Storage` under an S3 prefix, set up by the usual AWS_* variables. The service must honour If-None-Match."""

    poll_seconds = 1.0  # less notices a change sooner; more makes fewer billed requests
    lists_cheaply = False

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        is_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        with self._as_os_errors():
            self._store = S3Store.from_url(
                self.address,
                client_options={
                    "allow_http": is_http,
                    "timeout": _TRANSFER_TIMEOUT,
                    "read_timeout": _READ_TIMEOUT,
                },
                retry_config={"max_retries": _MAX_RETRIES, "retry_timeout": _RETRY_TIMEOUT},
            )

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        """Turn the client's errors into OSErrors with a one-line message."""
        try:
            yield
        except BaseError as error:
            raise OSError(
                f"{self.address}: {' '.join(str(error).partition('Debug source')[0].split())[:300]}"
            ) from None

    def exists(self) -> bool:
        self.children("")  # a prefix always exists, but its bucket may not
        return True

    def walk(self, folder: str) -> dict[str, FileStamp]:
        """List every file at any depth, by its path from `folder`."""
        with self._as_os_errors():
            entries = self._store.list(folder or None).collect()
        return {
            entry["path"].removeprefix(folder).lstrip("/"): FileStamp(
                entry["size"], entry["last_modified"].timestamp(), entry["e_tag"]
            )
            for entry in entries
        }

    def subfolders_with(self, folder: str, name: str) -> dict[str, FileStamp]:
        paths = ((path.partition("/"), stamp) for path, stamp in self.walk(folder).items())
        return {child: stamp for (child, _, inner), stamp in paths if inner == name}

    def children(self, folder: str) -> list[str]:
        with self._as_os_errors():
            listing = self._store.list_with_delimiter(folder or None)
        return [
            path.rpartition("/")[2]
            for path in [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        ]

    def files(self, folder: str) -> dict[str, FileStamp]:
        return {path: stamp for path, stamp in self.walk(folder).items() if "/" not in path}

    def read(self, path: str) -> bytes:
        with self._as_os_errors():
            return bytes(self._store.get(path).bytes())

    def download(self, path: str, destination: Path) -> None:
        with self._as_os_errors():
            parts = self._store.get(path)
            with destination.open("wb") as file:
                file.writelines(parts)

    def write(self, path: str, content: bytes | Path) -> None:
        with self._as_os_errors():
            self._store.put(path, content)

    def create(self, path: str) -> bool:
        with self._as_os_errors(), suppress(AlreadyExistsError, PreconditionError):
            self._store.put(path, b"", mode="create")
            return True
        return False

    def try_lock(self, path: str) -> Callable[[], None] | None:
        """Take a lease, which a thread renews until it is released.

        Its age is measured against a file written for the purpose, so only the service's own clock counts.
        """
        if not self.create(path):
            with self._as_os_errors(), suppress(FileNotFoundError):
                clock = f"{path}.clock"
                self._store.put(clock, b"")
                now, renewed = (self._store.head(key)["last_modified"] for key in (clock, path))
                self._store.delete([clock, path] if (now - renewed).total_seconds() > _LEASE_SECONDS else clock)
            if not self.create(path):
                return None
        is_released = Event()

        def renew() -> None:
            while not is_released.wait(_RENEWAL_SECONDS):
                with suppress(OSError):
                    self.write(path, b"")

        def unlock() -> None:
            is_released.set()
            renewer.join()
            self.delete(path)

        renewer = Thread(target=renew, daemon=True)
        renewer.start()
        return unlock

    def delete(self, path: str) -> None:
        with self._as_os_errors(), suppress(FileNotFoundError):
            self._store.delete([f"{path}/{inner}" for inner in self.walk(path) if inner] or path)
