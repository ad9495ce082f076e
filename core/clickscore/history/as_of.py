"""The one computation of history: a key's counts and clicked lists, as of any time.

Events are sorted by key and then by time, with running sums. A count is then the difference between two sums, and a
list a slice of the clicks, at places that a binary search finds.
"""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.history.events import MAX_WEIGHT_SUM, WEIGHT_UNIT, with_key
from clickscore.history.layout import combine_keys
from clickscore.history_schema import HistoryTable
from clickscore.values.chunks import Indices, first_occurrences
from clickscore.values.times import Times

_INDEX_BITS = 32


class _Timelines:
    """Each key's counted events in time order, end to end. An event is known by its index in time order."""

    def __init__(self, keys: pl.Series, counted: Indices) -> None:
        self._codes = first_occurrences(keys)
        self._sorted = _pack(self._codes[counted], counted).sort()

    @property
    def order(self) -> Indices:
        """The index of the event at each place."""
        return _unpack_indices(self._sorted)

    @property
    def is_first(self) -> NDArray[np.bool_]:
        """Whether the event at each place is its key's first."""
        return np.asarray(np.diff(self._sorted.to_numpy() >> _INDEX_BITS, prepend=-1), bool)

    def event_at(self, places: Indices) -> Indices:
        return self._sorted.to_numpy().take(places, mode="clip").astype(np.uint32)

    def places(self, events: Indices, *limits: Indices | int) -> list[Indices]:
        """For each limit: the place, in each event's key's timeline, of the first event whose index reaches it."""
        codes, all_indices = self._codes[events], np.arange(len(events))
        # Searches in sorted order stay in the cache. In training the order is known, since all events are asked for.
        is_all = len(events) == len(self._sorted) == len(self._codes) and np.array_equal(events, all_indices)
        by_key = self.order if is_all else _unpack_indices(_pack(codes, all_indices).sort())
        codes = codes[by_key]
        found: list[Indices] = [np.empty(len(events), np.intp) for _ in limits]
        for places, limit in zip(found, limits, strict=True):
            queries = _pack(codes, limit if isinstance(limit, int) else limit[by_key])
            places[by_key] = self._sorted.search_sorted(queries, "left").to_numpy()
        return found


def _pack(codes: Indices, indices: Indices | int) -> pl.Series:
    """One integer for each pair, which sorts by code and then by index."""
    packed = codes.astype(np.int64)
    packed <<= _INDEX_BITS
    packed |= indices
    return pl.Series(packed)


def _unpack_indices(packed: pl.Series) -> Indices:
    return packed.to_numpy().astype(np.uint32)


def _running_sums(values: NDArray[Any], dtype: type[np.integer[Any]]) -> NDArray[Any]:
    """The sum of the values before each place, and then of all."""
    sums = np.zeros(len(values) + 1, dtype)
    np.cumsum(values, dtype=dtype, out=sums[1:])
    return sums


class AsOfIndex:
    """One table's history, for the keys of some `keyed_events`. Those must include all of these keys' events.

    `events` has them in time order, which for equal times is the log's, with a `map_key` if the table has maps.
    `clicks` has, for each column that is listed, its value in every click, by key and then by time.
    """

    def __init__(self, table: HistoryTable, events: pl.DataFrame) -> None:
        self._table = table
        if table.map_keys:
            events = with_key(events, "map_key", table.map_keys)
        self.events = events = events if events["time"].is_sorted() else events.sort("time", maintain_order=True)
        weights = events["weight"].to_numpy()
        if weights.sum(dtype=np.float64) >= MAX_WEIGHT_SUM:
            raise InputError(
                f"history counts up to {MAX_WEIGHT_SUM / WEIGHT_UNIT:.0e} impressions; scale the weights down"
            )
        counted = np.flatnonzero(weights).astype(np.uint32)
        self._by_record = self._by_key = _Timelines(events["key"], counted)
        if table.map_keys:
            pairs = combine_keys([events[name].to_numpy().view(np.uint64) for name in ("key", "map_key")])
            self._by_key = _Timelines(pl.Series(pairs), counted)
        order = self._by_key.order
        if table.map_keys:
            is_new_key = np.zeros(len(events), bool)
            is_new_key[order[self._by_key.is_first]] = True
            self._num_map_keys = _running_sums(is_new_key[self._by_record.order], np.uint32)
        clicks = events["click"].to_numpy()[order]
        self._sums: list[NDArray[np.int64]] = []  # of impressions, and of clicks
        if table.windows_us:
            weights = weights[order]
            self._sums.append(_running_sums(weights, np.int64))
            weights *= clicks
            self._sums.append(_running_sums(weights, np.int64))
        self.clicks = {listed.of: events[f"of {listed.of}"].gather(order[clicks]) for listed in table.lists}
        self._num_clicks = _running_sums(clicks if table.lists else clicks[:0], np.uint32)

    def _num_before(self, times: Times) -> Indices:
        return self.events["time"].search_sorted(pl.Series(times), "left").to_numpy()

    def values(self, events: Indices, cutoffs: Times) -> dict[str, NDArray[Any]]:
        """Return the history of these events' keys, each from the events that are strictly before its cutoff.

        That is the table's `count_fields`, and for each of its `list_fields` a `start` and an `end` in `clicks`.
        """
        table, windows = self._table, self._table.all_windows_us
        end_index = self._num_before(cutoffs)
        start_indices = [self._num_before(cutoffs - window) if window else 0 for window in windows]
        ends, *starts = self._by_key.places(events, end_index, *start_indices)
        if table.map_keys and len(self._sums[0]) > 1:  # a key that has left its record's map counts as never seen
            first, last_seen, now = self._by_record.places(events, 0, self._by_key.event_at(ends - 1), end_index)
            num_keys = self._num_map_keys[now] - self._num_map_keys[first]
            is_in_map = np.minimum(num_keys, now - last_seen) <= table.map_size
            starts = [np.where(is_in_map, start, ends) for start in starts]
        start_of = dict(zip(windows, starts, strict=True))
        counts = [sums[ends] - sums[start_of[window]] for window in table.windows_us for sums in self._sums]
        values: dict[str, NDArray[Any]] = {
            name: (count / WEIGHT_UNIT).astype(np.float32)
            for name, count in zip(table.count_fields, counts, strict=True)
        }
        for name, listed in zip(table.list_fields, table.lists, strict=True):
            values[f"{name} end"] = end = self._num_clicks[ends].astype(np.int64)
            values[f"{name} start"] = np.maximum(self._num_clicks[start_of[listed.window_us]], end - listed.max_length)
        return values
