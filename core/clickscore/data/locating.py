"""Paths, globs, folders and s3:// addresses in; files on this machine out."""

import glob
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from clickscore.errors import InputError
from clickscore.storage import is_remote, open_storage
from clickscore.storage.base import Stamp


@dataclass(frozen=True)
class Located:
    address: str
    path: Path


def locate(pattern: str | Path) -> list[Located]:
    files = (
        _remote(str(pattern)) if is_remote(pattern) else [Located(str(path), path) for path in _local(Path(pattern))]
    )
    if not files:
        raise InputError(f"no file matches {pattern}")
    return files


def _is_part(path: str, size: int) -> bool:
    """Spark and Hive leave markers and checksums, named _SUCCESS or .part.crc, beside the parts."""
    return size > 0 and not any(name.startswith(("_", ".")) for name in path.split("/"))


def _local(pattern: Path) -> list[Path]:
    matches = [pattern] if pattern.exists() else map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    files: list[Path] = []
    for match in matches:
        if match.is_dir():
            parts = [part for part in sorted(match.rglob("*")) if part.is_file()]
            files += [part for part in parts if _is_part(part.relative_to(match).as_posix(), part.stat().st_size)]
        elif not match.is_file():
            raise InputError(f"{match} is not a regular file; it is read more than once, so save it first")
        elif match == pattern or _is_part(match.name, 1):
            files.append(match)
    return files


def _remote(pattern: str) -> list[Located]:
    """Objects are downloaded once, and kept until the process ends: training reads each several times."""
    bucket, _, key = pattern.removeprefix("s3://").rstrip("/").partition("/")
    root = f"s3://{bucket}" if pattern.startswith("s3://") else pattern
    storage: Any = open_storage(root)
    fixed = re.split(r"[*?\[]", key)[0]
    folder = key if fixed == key else fixed.rpartition("/")[0]
    found = {
        f"{folder}/{path}".lstrip("/"): stamp
        for path, stamp in storage.walk(folder).items()
        if path and _is_part(path, stamp.bytes)
    }
    if fixed != key:
        found = {path: stamp for path, stamp in found.items() if _matches(path, key)}
    elif not found:
        parent, _, name = key.rpartition("/")
        found = {key: stamp} if (stamp := storage.files(parent).get(name)) else {}
    return [Located(f"{root}/{path}", _downloaded(root, path, found[path])) for path in sorted(found)]


def _matches(path: str, pattern: str) -> bool:
    """As on a disk: `*` stays within one name, `**` spans any, and a matching folder brings its files."""
    if "**" in pattern:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    names, wanted = path.split("/"), pattern.split("/")
    return len(names) >= len(wanted) and all(map(fnmatchcase, names, wanted))


@cache
def _downloads() -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix="clickscore-downloads-")


@cache
def _downloaded(root: str, path: str, _: Stamp) -> Path:
    target = Path(mkdtemp(dir=_downloads().name)) / Path(path).name
    open_storage(root).download(path, target)
    return target
