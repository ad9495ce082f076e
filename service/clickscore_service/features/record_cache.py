"""One entity's encoded records: bounded, expiring, and invalidated when the store changes."""

import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import chain, filterfalse, islice
from random import random
from sys import getsizeof
from time import monotonic

from clickscore.values.scalars import plain_text, unicode_forms
from clickscore_service.features.record_encoder import Record

Key = str | int | None

_ENTRY_BYTES = 450  # Python's own cost for a key, a record and their places in three dicts
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_RECENT_SLATES, _SAMPLED_SHARE = 512, 0.05
_SHED_ENTRIES, _SHED_SLATES = 400, 16
_MOST_HANDED_ON = 30_000
# Records that came together leave one by one: all at once, they would make the cache cold again.
_LEAST_SHARE_OF_LIFETIME, _SECONDS_BETWEEN_EXPIRIES = 0.8, 0.0005


class RecordCache:
    """Used from the event loop only. The oldest entries leave first.

    A record is kept under its key's canonical text, and under the integer that has this text, if one does.
    """

    def __init__(self, most_bytes: int, lifetime: float) -> None:
        self._most_bytes, self._longest_lifetime, self._lifetime = most_bytes, lifetime, lifetime
        self._records: dict[Key, Record] = {}
        self._by_integer: dict[Key, Record] = {}  # apart, since a dict of one kind of key is quicker
        self._entries: OrderedDict[str, tuple[float, int]] = OrderedDict()  # key -> expiry, size
        self._early: list[tuple[float, str]] = []  # a heap of the expiries that the store's TTLs bring forward
        self._next_expiry, self._last_expiry = float("inf"), 0.0
        self._reads: dict[str, object] = {}  # key -> the read that may fill it
        self._recent: deque[Sequence[Key]] = deque(maxlen=_RECENT_SLATES)
        self.bytes = 0

    def get(self, keys: Sequence[Key]) -> list[Record | None]:
        """Of keys that are all integers, or none."""
        if monotonic() >= self._next_expiry:
            self.evict()
        if len(self._recent) < _RECENT_SLATES or random() < _SAMPLED_SHARE:
            self._recent.append(keys)
        return list(map((self._by_integer if type(keys[0]) is int else self._records).get, keys))

    def peek(self, key: Key) -> Record | None:
        """Straight after `get`, for another spelling of a key."""
        return self._records.get(key)

    def begin_read(self, keys: Iterable[str], read: object) -> None:
        """A change that is reported between this call and `fill` keeps the read's stale answer out."""
        for key in keys:
            self._reads.setdefault(key, read)

    def fill(
        self,
        records: Iterable[tuple[str, Record]],
        read: object,
        started: float,
        ttls: Mapping[str, float] | None = None,
    ) -> None:
        """`ttls` are the seconds that keys had left in the store, which may report an expiry long after it."""
        latest, earliest = started + self._lifetime, started + self._lifetime * _LEAST_SHARE_OF_LIFETIME
        for key, record in records:
            if self._lifetime and self._reads.get(key) is read and key not in self._records:
                size = _ENTRY_BYTES + len(key) + sum(map(getsizeof, record))
                self._last_expiry = min(latest, max(earliest, self._last_expiry + _SECONDS_BETWEEN_EXPIRIES))
                expiry = self._last_expiry
                if ttls and started + ttls[key] < latest:
                    expiry = min(expiry, started + ttls[key])
                    heappush(self._early, (expiry, key))
                    self._next_expiry = min(self._next_expiry, expiry)
                self._records[key], self._entries[key] = record, (expiry, size)
                self.bytes += size
                if _INTEGER.fullmatch(key):
                    self._by_integer[int(key)] = record
        self._next_expiry = min(self._next_expiry, earliest)
        if len(self._early) > 2 * len(self._entries):  # most are of records that have left
            self._early = list(filter(self._is_current, set(self._early)))
            heapify(self._early)
        if self.bytes > self._most_bytes:
            self.evict()

    def end_read(self, keys: Iterable[str], read: object) -> None:
        for key in keys:
            if self._reads.get(key) is read:
                del self._reads[key]

    def evict(self) -> None:
        now = monotonic()
        while self._early and self._early[0][0] <= now:
            if self._is_current(due := heappop(self._early)):
                self._remove(due[1])
        self._next_expiry = self._early[0][0] if self._early else float("inf")
        while self._entries:
            key, (expiry, _) = next(iter(self._entries.items()))
            if expiry > now and self.bytes <= self._most_bytes:
                self._next_expiry = min(self._next_expiry, expiry)
                return
            self._remove(key)

    def _is_current(self, early: tuple[float, str]) -> bool:
        expiry, key = early
        return key in self._entries and self._entries[key][0] == expiry

    def _remove(self, key: str) -> None:
        if self._records.pop(key, None):
            self.bytes -= self._entries.pop(key)[1]
            if _INTEGER.fullmatch(key):
                del self._by_integer[int(key)]

    def invalidate(self, keys: list[str]) -> None:
        for key in chain.from_iterable(map(unicode_forms, keys)):
            self._reads.pop(key, None)
            self._remove(key)

    def reset(self, trusted_seconds: float) -> None:
        self._lifetime = min(self._longest_lifetime, trusted_seconds)
        self._records, self._by_integer, self._entries, self._reads, self.bytes = {}, {}, OrderedDict(), {}, 0
        self._early = []

    def forgetting(self) -> Iterator[None]:
        """Each step frees a little of a cache that is no longer used."""
        while self._entries or self._recent:
            for key in list(islice(self._entries, _SHED_ENTRIES)):
                self._remove(key)
            for _ in range(min(len(self._recent), _SHED_SLATES)):
                self._recent.pop()
            yield

    def hottest(self) -> Iterator[str]:
        """The keys of recent requests, of which the frequent ones tend to come first, and then those that are kept."""
        seen: set[Key] = {None}
        keys = chain(*reversed(self._recent), list(islice(self._records, _MOST_HANDED_ON)))
        for key in filterfalse(seen.__contains__, keys):
            if (text := plain_text(key)) and text not in seen:
                yield text
            seen.update((key, text))
