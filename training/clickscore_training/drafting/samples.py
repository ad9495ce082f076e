"""An even sample of a whole table's rows, and which of its columns hold only numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from clickscore.data.chunks import Chunk
from clickscore.data.formats import concatenated
from clickscore.data.tables import TableFile
from clickscore.data.values import read_numbers
from clickscore.errors import InputError
from clickscore.progress import progress
from clickscore_training.dataset.selection import lottery

_SAMPLED_ROWS = 200_000


@dataclass(frozen=True)
class Sample:
    chunk: Chunk
    rows: int  # in the whole table
    numeric: set[str]  # judged on every row


def sample_of(files: Sequence[TableFile]) -> Sample:
    names = [name for name in files[0].names.all if name.strip()]
    numeric, rows, draws = set(names), 0, np.empty(0)
    kept = Chunk({}, files[0].address, np.empty(0, np.int64))
    with progress("reading") as advance:
        for chunk in (chunk for file in files for chunk in file.chunks(names)):
            numeric = {name for name in numeric if _is_numeric(chunk, name)}
            draws = np.concatenate([draws, lottery(np.arange(rows, rows + len(chunk)))])
            parts = [kept, chunk] if rows else [chunk]
            columns = {name: concatenated([part.columns[name] for part in parts]) for name in names}
            chosen = np.sort(np.argsort(draws)[-_SAMPLED_ROWS:])
            kept = Chunk(columns, chunk.source, np.concatenate([part.row_numbers for part in parts])).take(chosen)
            draws, rows = draws[chosen], rows + len(chunk)
            advance(len(chunk))
    if not rows:
        raise InputError(f"{files[0].address} has no rows")
    return Sample(kept, rows, numeric)


def _is_numeric(chunk: Chunk, name: str) -> bool:
    with suppress(InputError):
        read_numbers(chunk, name)
        return True
    return False
