"""Storage in an S3 bucket, set up by the usual AWS_* variables. The service must honour If-None-Match."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from clickscore.storage.base import Stamp


class S3Storage:
    poll_seconds = 1.0

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
        with self._explained():
            self._store = S3Store.from_url(
                self.address,
                client_options={
                    "allow_http": is_plain,
                    "timeout": timedelta(minutes=30),
                    "read_timeout": timedelta(seconds=20),
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseError as error:
            raise OSError(
                f"{self.address}: {' '.join(str(error).partition('Debug source')[0].split())[:300]}"
            ) from None

    def exists(self) -> bool:
        self.children("")  # a prefix always exists, but its bucket may not
        return True

    def walk(self, folder: str) -> dict[str, Stamp]:
        """Every file at any depth, by its path from `folder`."""
        with self._explained():
            found = self._store.list(folder or None).collect()
        return {
            each["path"].removeprefix(folder).lstrip("/"): Stamp(
                each["size"], each["last_modified"].timestamp(), each["e_tag"]
            )
            for each in found
        }

    def children(self, folder: str, holding: str | None = None) -> list[str]:
        if holding:
            return [path.partition("/")[0] for path in self.walk(folder) if path.partition("/")[2] == holding]
        with self._explained():
            found = self._store.list_with_delimiter(folder or None)
        return [
            path.rpartition("/")[2]
            for path in [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        ]

    def files(self, folder: str) -> dict[str, Stamp]:
        return {path: stamp for path, stamp in self.walk(folder).items() if "/" not in path}

    def read(self, path: str) -> bytes:
        with self._explained():
            return bytes(self._store.get(path).bytes())

    def download(self, path: str, destination: Path) -> None:
        with self._explained():
            parts = self._store.get(path)
            with destination.open("wb") as file:
                file.writelines(parts)

    def write(self, path: str, content: bytes | Path) -> None:
        with self._explained():
            self._store.put(path, content)

    def create(self, path: str) -> bool:
        with self._explained(), suppress(AlreadyExistsError, PreconditionError):
            self._store.put(path, b"", mode="create")
            return True
        return False

    def delete(self, path: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            self._store.delete([f"{path}/{inner}" for inner in self.walk(path) if inner] or path)
