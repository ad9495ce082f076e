"""The interface that a repository needs of its storage."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class FileStamp:
    """A file's size and time of change. It differs whenever the file's content may have changed."""

    bytes: int
    changed: float  # seconds since 1970
    tag: str | None = None  # an object's ETag


class Storage(Protocol):
    """A tree of files. Paths are relative to its root and use '/'. Every failure is an OSError.

    Listing a folder that does not exist gives nothing, and is no error.
    """

    address: str  # of the root
    poll_seconds: float  # a server's default interval between checks for changes
    lists_cheaply: bool  # whether a server can afford to list it at every poll

    def exists(self) -> bool:
        """Whether the root exists."""

    def children(self, folder: str) -> list[str]:
        """List the names of the files and folders directly in a folder."""

    def subfolders_with(self, folder: str, name: str) -> dict[str, FileStamp]:
        """Find the folders directly in `folder` that have a file called `name`, each with that file's stamp."""

    def files(self, folder: str) -> dict[str, FileStamp]:
        """List the files directly in a folder, each with its stamp."""

    def read(self, path: str) -> bytes:
        """Return a file's content. Raises FileNotFoundError if there is none."""

    def download(self, path: str, destination: Path) -> None:
        """Copy a file to a local path."""

    def write(self, path: str, content: bytes | Path) -> None:
        """Write bytes, or copy a local file, atomically: readers see all of it or none."""

    def create(self, path: str) -> bool:
        """Create an empty file, unless it exists. Of several concurrent callers, exactly one gets True."""

    def try_lock(self, path: str) -> Callable[[], None] | None:
        """Take a lock without waiting. Returns a function that releases it, or None if another has it.

        A holder that dies loses the lock soon after.
        """

    def delete(self, path: str) -> None:
        """Delete a file, or a folder with all that it holds. A path that does not exist is no error."""
