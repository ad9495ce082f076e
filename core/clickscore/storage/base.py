"""What a repository needs of its storage. Paths are relative, with '/'. Every failure is an OSError."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Stamp:
    """Differs whenever a file's content may."""

    bytes: int
    changed: float  # seconds since 1970
    tag: str | None = None


class Storage(Protocol):
    address: str
    poll_seconds: float
    lists_cheaply: bool

    def exists(self) -> bool: ...

    def children(self, folder: str) -> list[str]:
        """The names directly in a folder."""

    def holding(self, folder: str, name: str) -> dict[str, Stamp]:
        """The folders directly in a folder that have a file of this name, each with that file's stamp."""

    def files(self, folder: str) -> dict[str, Stamp]:
        """The files directly in a folder."""

    def read(self, path: str) -> bytes: ...

    def download(self, path: str, destination: Path) -> None: ...

    def write(self, path: str, content: bytes | Path) -> None:
        """Readers see all of it or none."""

    def create(self, path: str) -> bool:
        """Make an empty file, unless it exists. Of several callers, one gets True."""

    def try_lock(self, path: str) -> Callable[[], None] | None:
        """A function that unlocks, or None if another holds the lock. A holder that dies soon loses it."""

    def delete(self, path: str) -> None:
        """A file, or a folder with all that it holds; nothing if there is none."""
