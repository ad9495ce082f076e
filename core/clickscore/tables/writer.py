"""Write a table in the format that its file's name says, in bounded memory, whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import polars as pl

from clickscore.errors import InputError
from clickscore.tables.dtypes import as_text, plain_column
from clickscore.tables.formats.text import COMPRESSORS
from clickscore.values.scalars import PLAIN_NUMBER

_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_UNSUPPORTED = (".xlsx", ".xls", ".ods", ".orc", ".avro", ".arrow", ".feather", ".npy", ".pkl", ".zip", ".lz4", ".7z")
_FORMULA = r"^\s*[=+@-]"  # text that a spreadsheet would run
_HARMLESS = rf"^\s*([+@-][\w.-]*|{PLAIN_NUMBER.pattern}|-[0-9.,]+)$"  # except a number, or an id such as -Xk_9 or @name


def write_table(frames: Iterable[pl.DataFrame], out: Path) -> None:
    """Write frames to `out`, in the format of its suffix. An unknown suffix gives CSV.

    There must be at least one frame, and all must have the same column names.
    """
    compression = out.suffix.lower() if out.suffix.lower() in COMPRESSORS else ""
    suffix = Path(out.name.lower().removesuffix(compression)).suffix
    if suffix in _UNSUPPORTED or (compression and suffix in _PARQUET):
        raise InputError(f"cannot write {out}; name a .csv, .tsv or .jsonl file, perhaps with .gz, or a .parquet file")
    with _atomic_output(out) as file:
        if suffix in _PARQUET:
            _write_parquet(frames, file)
        elif compression:
            with COMPRESSORS[compression](file, "wb") as compressed:
                _write_text(frames, compressed, suffix)
        else:
            _write_text(frames, file, suffix)


@contextmanager
def _atomic_output(out: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `out` if the block succeeds. A link or a device is written directly."""
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out must name a file in a folder that exists; got {out}")
    is_stream = out.is_symlink() or (out.exists() and not out.is_file())  # such as /dev/stdout: never to be replaced
    temporary = out if is_stream else out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(out)
    finally:
        if not is_stream:
            temporary.unlink(missing_ok=True)


def _write_text(frames: Iterable[pl.DataFrame], file: IO[bytes], suffix: str) -> None:
    for index, frame in enumerate(frames):
        if suffix in _JSON_LINES:
            file.write(frame.write_ndjson().encode())
        else:
            cells = pl.DataFrame([_as_cells(column) for column in frame])
            file.write(cells.write_csv(include_header=not index, separator="\t" if suffix == ".tsv" else ",").encode())


def _as_cells(column: pl.Series) -> pl.Series:
    """Prepare a column for CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def escape_formulas(texts: pl.Series) -> pl.Series:
        return ("'" + texts).zip_with(texts.str.contains(_FORMULA) & ~texts.str.contains(_HARMLESS), texts)

    cells = as_text(column) if column.dtype.is_nested() else column
    cells = cells.cast(pl.String) if cells.dtype in (pl.Categorical, pl.Enum) else cells
    return (escape_formulas(cells) if cells.dtype == pl.String else cells).alias(
        escape_formulas(pl.Series([column.name]))[0]
    )


def _write_parquet(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Write frames as one Parquet file.

    A column has one type, and the last frame may change which, so the frames are spilled to disk first.
    """
    types: dict[str, set[pl.DataType]] = {}
    with TemporaryDirectory(prefix="clickscore-") as folder:
        parts: list[Path] = []
        for frame in frames:
            parts.append(Path(folder) / str(len(parts)))
            frame.write_parquet(parts[-1], compression="lz4")
            for column in frame:
                dtypes = types.setdefault(column.name, set())
                if column.null_count() < len(column):
                    dtypes.add(column.dtype)
        schema = {name: next(iter(dtypes)) if len(dtypes) == 1 else pl.String() for name, dtypes in types.items()}
        schema |= {name: dtype for name, dtype in frame.schema.items() if not types[name]}
        for part in parts:
            if pl.read_parquet_schema(part) != schema:
                columns = pl.read_parquet(part, glob=False, memory_map=False)
                _cast_frame(columns, schema).write_parquet(part, compression="lz4")
        pl.scan_parquet(parts, glob=False).sink_parquet(file)


def _cast_frame(frame: pl.DataFrame, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    def cast_column(column: pl.Series) -> pl.Series:
        if column.null_count() == len(column):
            return pl.Series(column.name, [None] * len(column), schema[column.name])
        return column if column.dtype == schema[column.name] else as_text(plain_column(column)).alias(column.name)

    return pl.DataFrame(list(map(cast_column, frame)))
