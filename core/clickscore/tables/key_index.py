"""Which row of an entity's table belongs to a key, now or as of some time."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError, quoted
from clickscore.tables.reader import TableFile
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.dates import undecided_dates
from clickscore.values.grammar import CURRENT, Grammar
from clickscore.values.hashing import NO_HASH, NO_ROW, Hashes, positions, read_hashes
from clickscore.values.times import Times, read_times


class RepeatedKey(InputError):
    pass


class KeyIndex:
    """Holds a few integers a row, whatever the table's width."""

    def __init__(
        self,
        files: Sequence[TableFile],
        key: str,
        time: str | None,
        time_format: str | None = None,
        grammar: Grammar = CURRENT,
    ) -> None:
        self._files, self._key, self._time = files, key, time
        self._ids, self._dates = [key] if grammar.is_strict else [], undecided_dates([(time, time_format)])
        hashes, times = [], []
        for chunk in self._chunks():
            hashes.append(read_hashes(chunk, key, grammar.key))
            times.append(read_times(chunk, time, time_format) if time else np.zeros(len(chunk), np.int64))
            if (empty := hashes[-1] == NO_HASH).any():
                raise InputError(f"{chunk.place(int(empty.argmax()))}: the key '{key}' is empty")
        if not hashes:
            raise InputError(f"{files[0].address} has no rows")
        self._hashes, key_ranks = np.unique(np.concatenate(hashes), return_inverse=True)
        self._times, time_ranks = np.unique(np.concatenate(times), return_inverse=True)
        places = key_ranks * len(self._times) + time_ranks  # orders rows by key, then time
        self._rows = np.argsort(places, kind="stable")
        self._places = places[self._rows]
        if len(repeats := np.flatnonzero(np.diff(self._places) == 0)):
            raise self._repeat_error(*self._rows[repeats[0] : repeats[0] + 2])

    def rows_of(self, keys: Hashes, before: Times | None = None) -> Indices:
        """Each key's latest row that is strictly before its time, or NO_ROW."""
        start = positions(self._hashes, keys) * len(self._times)
        earlier = len(self._times) if before is None else np.searchsorted(self._times, before)
        last = np.searchsorted(self._places, start + earlier) - 1
        found = (start >= 0) & (last >= 0) & (self._places[last] >= start)
        return np.where(found, self._rows[last], NO_ROW)

    def is_latest(self) -> NDArray[np.bool_]:
        latest = np.zeros(len(self._rows), bool)
        latest[self.rows_of(self._hashes)] = True
        return latest

    def _chunks(self) -> Iterator[Chunk]:
        for file in self._files:
            yield from file.chunks([self._key, self._time] if self._time else [self._key], self._dates, self._ids)

    def _repeat_error(self, *rows: int) -> RepeatedKey:
        start, places, key = 0, [], None
        for chunk in self._chunks():
            for row in rows:
                if start <= row < start + len(chunk):
                    places.append(chunk.place(row - start))
                    key = chunk.columns[self._key][int(row - start)]
            start += len(chunk)
        remedy = f" at the same '{self._time}'" if self._time else "; if this is a history, name its time column"
        return RepeatedKey(f"{places[0]} and {places[1]} have the same {self._key} {quoted(key)}{remedy}")
