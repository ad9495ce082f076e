"""Find the row of an entity's table that belongs to a key, now or as of some time."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError, quote
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.dates import ambiguous_date_columns
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.hashing import NO_HASH, NOT_FOUND, Hashes, find_sorted, read_hashes
from clickscore.values.times import Times, read_times


class RepeatedKey(InputError):
    """Two rows of an entity's table have the same key, and the same time if the table has times."""


class KeyIndex:
    """An index of a table's rows by key and time. It holds a few integers a row, whatever the table's width.

    Rows are counted from 0, across all the files. Construction raises InputError for an empty or repeated key.
    """

    def __init__(
        self,
        files: Sequence[TableFile],
        key: str,
        time: str | None,
        time_format: str | None = None,
        grammar: Grammar = CURRENT,
    ) -> None:
        self._files, self._key, self._time = files, key, time
        self._ids = [key] if grammar.is_strict else []
        self._dates = ambiguous_date_columns([(time, time_format)])
        hashes, times = [], []
        for chunk in self._chunks():
            hashes.append(read_hashes(chunk, key, grammar.key))
            times.append(read_times(chunk, time, time_format) if time else np.zeros(len(chunk), np.int64))
            if (empty := hashes[-1] == NO_HASH).any():
                raise InputError(f"{chunk.location(int(empty.argmax()))}: the key '{key}' is empty")
        if not hashes:
            raise InputError(f"{files[0].address} has no rows")
        self._hashes, key_ranks = np.unique(np.concatenate(hashes), return_inverse=True)
        self._times, time_ranks = np.unique(np.concatenate(times), return_inverse=True)
        sort_keys = key_ranks * len(self._times) + time_ranks  # orders rows by key, then time
        self._row_indices = np.argsort(sort_keys, kind="stable")
        self._sort_keys = sort_keys[self._row_indices]
        if len(repeats := np.flatnonzero(np.diff(self._sort_keys) == 0)):
            raise self._repeat_error(*self._row_indices[repeats[0] : repeats[0] + 2])

    def indices_of(self, keys: Hashes, before: Times | None = None) -> Indices:
        """Find the index of each key's latest row, or NOT_FOUND. With `before`, only strictly earlier rows count."""
        start = find_sorted(self._hashes, keys) * len(self._times)
        earlier = len(self._times) if before is None else np.searchsorted(self._times, before)
        last = np.searchsorted(self._sort_keys, start + earlier) - 1
        found = (start >= 0) & (last >= 0) & (self._sort_keys[last] >= start)
        return np.where(found, self._row_indices[last], NOT_FOUND)

    def is_latest(self) -> NDArray[np.bool_]:
        """Return, for each row of the table, whether it is its key's latest."""
        latest = np.zeros(len(self._row_indices), bool)
        latest[self.indices_of(self._hashes)] = True
        return latest

    def _chunks(self) -> Iterator[Chunk]:
        for file in self._files:
            yield from file.chunks([self._key, self._time] if self._time else [self._key], self._dates, self._ids)

    def _repeat_error(self, *indices: int) -> RepeatedKey:
        """Build the error for two rows with one key. It reads the table again to find their locations."""
        start, locations, key = 0, [], None
        for chunk in self._chunks():
            for index in indices:
                if start <= index < start + len(chunk):
                    locations.append(chunk.location(index - start))
                    key = chunk.columns[self._key][int(index - start)]
            start += len(chunk)
        remedy = f" at the same '{self._time}'" if self._time else "; if this is a history, name its time column"
        return RepeatedKey(f"{locations[0]} and {locations[1]} have the same {self._key} {quote(key)}{remedy}")
