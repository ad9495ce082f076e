"""The one table reader: files or frames in; chunks of named columns out."""

import gzip
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

import polars as pl

from clickscore.data.chunks import Chunk
from clickscore.data.formats import ROW, Format, open_format
from clickscore.data.frames import Frame
from clickscore.data.locating import locate
from clickscore.data.names import Names
from clickscore.errors import InputError, did_you_mean


class DataFrame(Protocol):
    """From pandas or Polars."""

    @property
    def columns(self) -> Any: ...


Source: TypeAlias = str | Path | Sequence[str | Path] | DataFrame


class TableFile:
    def __init__(self, address: str, content: Format) -> None:
        self.address, self._format = address, content
        self._partitions = _hive_partitions(address, content.names)
        self.names = Names([*content.names, *self._partitions])

    def find(self, name: str) -> str | None:
        try:
            return self.names.find(name)
        except InputError as error:
            raise InputError(f"{self.address}: column {error}") from None

    def require(self, name: str, remedy: str = "") -> str:
        found = self.find(name)
        if found is None:
            hint = did_you_mean(name, self.names.all) or f" (it has {', '.join(self.names.all[:8])[:200]})"
            raise InputError(f"{self.address} has no column '{name}'{hint}{remedy}")
        return found

    def chunks(self, names: Iterable[str]) -> Iterator[Chunk]:
        """The named columns, under the caller's spelling of their names."""
        spelled = {name: self.require(name) for name in names}
        stored = [name for name in dict.fromkeys(spelled.values()) if name not in self._partitions]
        with _explained(self.address):
            for frame in self._format.frames(stored):
                columns = frame.rechunk().to_dict()
                for name, value in self._partitions.items():
                    columns[name] = pl.repeat(value, len(frame), dtype=pl.String, eager=True)
                if len(frame):
                    named = {name: columns[own] for name, own in spelled.items()}
                    yield Chunk(named, self.address, columns[ROW].to_numpy())


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{address} is not UTF-8 text; save it as UTF-8") from None
    except (pl.exceptions.PolarsError, gzip.BadGzipFile, zlib.error, EOFError, OSError) as error:
        raise InputError(f"{address} cannot be read: {str(error).splitlines()[0]}") from None


def open_table(source: Source, expected: Collection[str], headerless: Sequence[str] | None = None) -> list[TableFile]:
    """`expected` names help to find the header; `headerless` names the columns of files without one."""
    patterns = [source] if isinstance(source, str | Path) else source
    if not isinstance(patterns, Sequence):
        return [TableFile("the frame", Frame(source))]
    files = []
    for file in dict.fromkeys(file for pattern in patterns for file in locate(pattern)):
        with _explained(file.address):
            files.append(TableFile(file.address, open_format(file, expected, headerless)))
    return files


def _hive_partitions(address: str, stored: Sequence[str]) -> dict[str, str | None]:
    """Columns that exist only as folder names, such as day=2024-03-01."""
    partitions: dict[str, str | None] = {}
    for folder in address.split("/")[:-1]:
        name, equals, value = folder.partition("=")
        if equals and Names(stored).find(name) is None:
            partitions[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions
