"""The one table reader: paths, globs or folders in; chunks of named columns out."""

import glob
import gzip
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from clickscore.data.chunks import Chunk
from clickscore.data.formats import ROW, open_format
from clickscore.data.names import Names
from clickscore.errors import InputError, did_you_mean


class TableFile:
    def __init__(self, path: Path, expected: Collection[str], headerless: Sequence[str] | None = None) -> None:
        """`expected` names help to find the header; `headerless` names the columns of a file without one."""
        self.path = path
        with self._explained():
            self._format = open_format(path, expected, headerless)
        self._partitions = _hive_partitions(path, self._format.names)
        self.names = Names([*self._format.names, *self._partitions])

    def find(self, name: str) -> str | None:
        try:
            return self.names.find(name)
        except InputError as error:
            raise InputError(f"{self.path}: column {error}") from None

    def require(self, name: str, remedy: str = "") -> str:
        found = self.find(name)
        if found is None:
            hint = did_you_mean(name, self.names.all) or f" (it has {', '.join(self.names.all[:8])[:200]})"
            raise InputError(f"{self.path} has no column '{name}'{hint}{remedy}")
        return found

    def chunks(self, names: Iterable[str]) -> Iterator[Chunk]:
        """The named columns, under the caller's spelling of their names."""
        spelled = {name: self.require(name) for name in names}
        stored = [name for name in dict.fromkeys(spelled.values()) if name not in self._partitions]
        with self._explained():
            for frame in self._format.frames(stored):
                columns = frame.to_dict()
                for name, value in self._partitions.items():
                    columns[name] = pl.repeat(value, len(frame), dtype=pl.String, eager=True)
                if len(frame):
                    named = {name: columns[own].rechunk() for name, own in spelled.items()}
                    yield Chunk(named, str(self.path), columns[ROW].to_numpy())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text; save it as UTF-8") from None
        except (pl.exceptions.PolarsError, gzip.BadGzipFile, zlib.error, EOFError, OSError) as error:
            raise InputError(f"{self.path} cannot be read: {str(error).splitlines()[0]}") from None


def open_table(
    patterns: str | Path | Sequence[str | Path],
    expected: Collection[str],
    headerless: Sequence[str] | None = None,
) -> list[TableFile]:
    listed = [patterns] if isinstance(patterns, str | Path) else patterns
    paths = dict.fromkeys(path for pattern in listed for path in _expand(Path(pattern)))
    return [TableFile(path, expected, headerless) for path in paths]


def _expand(pattern: Path) -> list[Path]:
    matches = [pattern] if pattern.exists() else map(Path, sorted(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    files: list[Path] = []
    for match in matches:
        if match.is_file():
            files.append(match)
        else:  # Spark and Hive leave markers and checksums, named _SUCCESS or .part.crc, beside the parts
            files += [
                part
                for part in sorted(match.rglob("*"))
                if part.is_file()
                and part.stat().st_size
                and not any(name.startswith(("_", ".")) for name in part.relative_to(match).parts)
            ]
    if not files:
        raise InputError(f"no file matches {pattern}")
    return files


def _hive_partitions(path: Path, stored: Sequence[str]) -> dict[str, str | None]:
    """Columns that exist only as folder names, such as day=2024-03-01."""
    partitions: dict[str, str | None] = {}
    for folder in path.parent.parts:
        name, equals, value = folder.partition("=")
        if equals and Names(stored).find(name) is None:
            partitions[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions
