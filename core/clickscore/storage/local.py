"""Storage in a local folder."""

import fcntl
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import get_ident

from clickscore.storage.base import FileStamp


class LocalStorage:
    """`Storage` in a folder. Servers poll it, so listing uses plain strings: a Path costs more than the system call."""

    poll_seconds = 0.25  # less notices a change sooner; more makes fewer system calls
    lists_cheaply = True

    def __init__(self, root: Path) -> None:
        self._root = root
        self.address = str(root.resolve())

    def exists(self) -> bool:
        return self._root.is_dir()

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(f"{self._root}/{folder}"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def children(self, folder: str) -> list[str]:
        return [entry.name for entry in self._scan(folder)]

    def subfolders_with(self, folder: str, name: str) -> dict[str, FileStamp]:
        stamps = {}
        for entry in self._scan(folder):
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(f"{entry.path}/{name}")  # noqa: PTH116
                stamps[entry.name] = FileStamp(status.st_size, status.st_ctime)
        return stamps

    def files(self, folder: str) -> dict[str, FileStamp]:
        stamps = {}
        for entry in self._scan(folder):
            with suppress(FileNotFoundError):
                if entry.is_file():
                    stamps[entry.name] = FileStamp(entry.stat().st_size, entry.stat().st_ctime)
        return stamps

    def read(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def download(self, path: str, destination: Path) -> None:
        shutil.copyfile(self._root / path, destination)

    def write(self, path: str, content: bytes | Path) -> None:
        target = self._make_parent(path)
        temporary = target.with_name(f".{target.name}.{os.getpid()}-{get_ident()}.partial")
        if isinstance(content, bytes):
            temporary.write_bytes(content)
        else:
            shutil.copyfile(content, temporary)
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(target)

    def create(self, path: str) -> bool:
        target = self._make_parent(path)
        try:
            target.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def try_lock(self, path: str) -> Callable[[], None] | None:
        """Take the kernel's `flock`, which ends with its process."""
        target = self._make_parent(path)
        file = target.open("a")
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), target.stat()):  # and not one that its holder has deleted

                def unlock() -> None:
                    with file:
                        target.unlink(missing_ok=True)

                return unlock
        file.close()
        return None

    def _make_parent(self, path: str) -> Path:
        """Create a file's folder, and return the file's full path."""
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        return self._root / path

    def delete(self, path: str) -> None:
        if (self._root / path).is_dir():
            shutil.rmtree(self._root / path)
        else:
            (self._root / path).unlink(missing_ok=True)
