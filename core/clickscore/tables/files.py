"""Resolve paths, globs, folders and s3:// addresses to files on this machine."""

import glob
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from xxhash import xxh3_128

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.storage import is_remote, open_storage
from clickscore.storage.base import FileStamp
from clickscore.tables.parts import is_hidden, is_part, refuse_copies, refuse_table_formats

_HASHED_BYTES = 2**20  # at a time; more need fewer calls, and fewer stay in the CPU's cache


@dataclass(frozen=True)
class LocalFile:
    """One file of a table: its `address` for messages, and the local `path` to read it from."""

    address: str
    path: Path
    remote_stamp: FileStamp | None = None  # of the object that it is a copy of

    @property
    def identity(self) -> str:
        """What is the same for this file however it was reached, and from one run to the next."""
        return self.address if self.remote_stamp else str(self.path.resolve())

    @property
    def stamp(self) -> str:
        """Text that changes whenever the file does."""
        status = self.path.stat()
        return repr(self.remote_stamp or (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))

    def digest(self, num_bytes: int) -> str:
        """Hash the file's first bytes."""
        hashed = xxh3_128()
        with self.path.open("rb") as content:
            while block := content.read(min(num_bytes - content.tell(), _HASHED_BYTES)):
                hashed.update(block)
        return hashed.hexdigest()


def locate(patterns: Iterable[str | Path]) -> list[LocalFile]:
    """List the files that the patterns match: each once, however many patterns or links lead to it."""
    files: dict[Path, LocalFile] = {}
    for pattern in patterns:
        found = _locate_remote(str(pattern)) if is_remote(pattern) else _locate_local(Path(pattern))
        if not found:
            raise InputError(f"no file matches {pattern}")
        for file in found:
            files.setdefault(file.path.resolve(), file)
    refuse_copies({file.address for file in files.values()})
    return list(files.values())


def _fixed_folder(pattern: str) -> str:
    """Return a pattern's start, up to the name that has its first wildcard."""
    fixed = re.split(r"[*?\[]", pattern)[0]
    return pattern if fixed == pattern else fixed.rpartition("/")[0]


def _select_parts(sizes: Mapping[str, int], depth: int, pattern: str) -> list[str]:
    """List the paths that hold rows. Their first `depth` names are the user's own choice, so are not judged."""
    parts = []
    for path, size in sorted(sizes.items()):
        names = path.split("/")[depth:]
        if is_part("/".join(names), size, pattern):
            parts.append(path)
        elif size and not any(map(is_hidden, names)):
            say(f"left out {path}, which is named as a temporary file or a description")
    return parts


def _locate_local(pattern: Path) -> list[LocalFile]:
    matches = [pattern] if pattern.exists() else list(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    for match in matches:
        if not (match.is_dir() or match.is_file()):
            raise InputError(f"{match} is not a regular file; it is read more than once, so save it first")
    if pattern.is_file():
        return [LocalFile(str(pattern), pattern)]
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    folder = str(pattern) if pattern.exists() else _fixed_folder(str(pattern))
    sizes = {str(file): file.stat().st_size for file in files}
    parts = sorted(map(Path, _select_parts(sizes, len(Path(folder).parts), str(pattern))))
    refuse_table_formats((str(part.absolute()) for part in parts), _local_names)
    return [LocalFile(str(part), part) for part in parts]


def _walk(folder: Path) -> list[Path]:
    """List a folder's files at any depth.

    It follows links to folders, and fails on a folder that cannot be listed. Skipping either would lose rows.
    """
    files, folders, seen = list[Path](), [folder], set[Path]()
    while folders:
        current = folders.pop()
        real = current.resolve()
        if real not in seen:
            seen.add(real)
            for entry in current.iterdir():
                (folders if entry.is_dir() and not is_hidden(entry.name) else files).append(entry)
    return [file for file in files if file.is_file()]


def _local_names(folder: str) -> list[str]:
    return [entry.name for entry in Path(folder).glob("*")]


def _locate_remote(pattern: str) -> list[LocalFile]:
    """Download the objects that a pattern matches. They are kept until the process ends, as training rereads them."""
    bucket, _, key = pattern.removeprefix("s3://").rstrip("/").partition("/")
    root = f"s3://{bucket}" if pattern.startswith("s3://") else pattern
    storage: Any = open_storage(root)
    folder = _fixed_folder(key)
    stamps = {f"{folder}/{path}".lstrip("/"): stamp for path, stamp in storage.walk(folder).items() if path}
    if folder == key and not stamps:
        parent, _, name = key.rpartition("/")
        stamp = storage.files(parent).get(name)
        return [LocalFile(f"{root}/{key}", _download(root, key, stamp), stamp)] if stamp else []
    names_by_folder: dict[str, list[str]] = {}
    for parent, _, name in (path.rpartition("/") for path in stamps):
        names_by_folder.setdefault(parent, []).append(name)

    def names_in(other: str) -> list[str]:
        if other.startswith(f"{folder}/".lstrip("/")):
            return names_by_folder.get(other, [])
        with suppress(OSError):  # a policy may allow listing only the table's own prefix
            return list(storage.children(other))
        return []

    sizes = {path: stamp.bytes for path, stamp in stamps.items() if folder == key or _matches(path, key)}
    parts = _select_parts(sizes, len(Path(folder).parts), key)
    refuse_table_formats(parts, names_in, f"{root}/")
    return [LocalFile(f"{root}/{path}", _download(root, path, stamps[path]), stamps[path]) for path in parts]


def _matches(path: str, pattern: str) -> bool:
    """Match as on a disk: `*` stays within one name, `**` spans any, and a matching folder brings its files."""
    if "**" in pattern:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    names, pattern_names = path.split("/"), pattern.split("/")
    return len(names) >= len(pattern_names) and all(map(fnmatchcase, names, pattern_names))


@cache
def _download_folder() -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix="clickscore-downloads-")


@cache
def _download(root: str, path: str, _: FileStamp) -> Path:
    """Download an object once. Its stamp is part of the cache's key, so a changed object is downloaded again."""
    target = Path(mkdtemp(dir=_download_folder().name)) / Path(path).name
    open_storage(root).download(path, target)
    return target
