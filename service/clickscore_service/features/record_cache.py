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
from clickscore_service.features.record_encoder import EncodedRecord

Key = str | int | None  # as a caller sent it, or its canonical text

_ENTRY_BYTES = 450  # Python's own cost for a key, a record and their places in three dicts
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")  # the canonical text of an integer, up to the 20 digits of 64 bits

# A sample of recent lookups says which keys are hot, so that the next version's cache can be filled with them.
_MAX_SAMPLED_LOOKUPS = 512  # more finds more of the hot keys, and holds more memory
_SAMPLE_RATE = 0.05  # once the sample is full; higher keeps it more recent, and lower makes it span a longer time
_MAX_CACHED_HOT_KEYS = 30_000  # offered beside the sample; more warms the next version better, and takes longer

# Freed in one step of `release_incrementally`. More frees a cache sooner, and holds a request up for longer.
_ENTRIES_PER_STEP, _LOOKUPS_PER_STEP = 400, 16

# Records that were read together expire one by one: all at once, they would make the cache cold again.
_MIN_SHARE_OF_LIFETIME = 0.8  # lower has longer to spread them over, and reads records again sooner
_SECONDS_BETWEEN_EXPIRIES = 0.0005  # more spreads the misses thinner, and uses that time up with fewer records


class RecordCache:
    """A first-in, first-out cache of one entity's encoded records. Use it on the event loop only.

    It is not an LRU, so a hit is one dict lookup with no bookkeeping. A record is kept under its key's canonical text,
    and under the integer that has this text, if one does. So integer keys are found without being formatted.

    To add records, call `begin_read`, read the store, and call `fill` and then `end_read`, all with one token. The
    cache is a `Watcher`: the store calls `invalidate` and `reset`. All times are `monotonic` seconds.
    """

    def __init__(self, max_bytes: int, lifetime: float) -> None:
        self._max_bytes, self._max_lifetime, self._lifetime = max_bytes, lifetime, lifetime
        self._records: dict[Key, EncodedRecord] = {}
        self._by_integer: dict[Key, EncodedRecord] = {}  # apart, since a dict of one kind of key is quicker
        self._entries: OrderedDict[str, tuple[float, int]] = OrderedDict()  # key -> expiry and size, oldest first
        self._ttl_heap: list[tuple[float, str]] = []  # expiries that the store's TTLs bring forward, out of that order
        self._next_expiry, self._last_expiry = float("inf"), 0.0
        self._pending_reads: dict[str, object] = {}  # key -> the token of the read that may fill it
        self._recent: deque[Sequence[Key]] = deque(maxlen=_MAX_SAMPLED_LOOKUPS)
        self.bytes = 0

    def get(self, keys: Sequence[Key]) -> list[EncodedRecord | None]:
        """Return each key's record, or None. There must be a key, and either all are integers or none is.

        `keys` may be kept as a sample, so the caller must not change it afterwards.
        """
        if monotonic() >= self._next_expiry:
            self.evict()
        if len(self._recent) < _MAX_SAMPLED_LOOKUPS or random() < _SAMPLE_RATE:
            self._recent.append(keys)
        return list(map((self._by_integer if type(keys[0]) is int else self._records).get, keys))

    def peek(self, key: Key) -> EncodedRecord | None:
        """Return the record under a canonical key. It checks no expiry, so call it only straight after `get`."""
        return self._records.get(key)

    def begin_read(self, keys: Iterable[str], read_token: object) -> None:
        """Claim `keys` for a read that is about to start, unless an earlier read has them.

        A change that is reported before `fill` cancels the claim, which keeps the read's stale answer out.
        """
        for key in keys:
            self._pending_reads.setdefault(key, read_token)

    def fill(
        self,
        records: Iterable[tuple[str, EncodedRecord]],
        read_token: object,
        started: float,
        ttls: Mapping[str, float] | None = None,
    ) -> None:
        """Add the (key, record) pairs that the read still has a claim on. Lifetimes run from when it `started`.

        `ttls` are the seconds that keys had left in the store, which may report an expiry long after it happens.
        """
        latest, earliest = started + self._lifetime, started + self._lifetime * _MIN_SHARE_OF_LIFETIME
        for key, record in records:
            if self._lifetime and self._pending_reads.get(key) is read_token and key not in self._records:
                size = _ENTRY_BYTES + len(key) + sum(map(getsizeof, record))
                self._last_expiry = min(latest, max(earliest, self._last_expiry + _SECONDS_BETWEEN_EXPIRIES))
                expiry = self._last_expiry
                if ttls and started + ttls[key] < latest:
                    expiry = min(expiry, started + ttls[key])
                    heappush(self._ttl_heap, (expiry, key))
                    self._next_expiry = min(self._next_expiry, expiry)
                self._records[key], self._entries[key] = record, (expiry, size)
                self.bytes += size
                if _INTEGER.fullmatch(key):
                    self._by_integer[int(key)] = record
        self._next_expiry = min(self._next_expiry, earliest)
        if len(self._ttl_heap) > 2 * len(self._entries):  # most of the heap is for records that are gone
            self._ttl_heap = list(filter(self._is_current, set(self._ttl_heap)))
            heapify(self._ttl_heap)
        if self.bytes > self._max_bytes:
            self.evict()

    def end_read(self, keys: Iterable[str], read_token: object) -> None:
        """Release a read's claims. Call it whether or not the read succeeded."""
        for key in keys:
            if self._pending_reads.get(key) is read_token:
                del self._pending_reads[key]

    def evict(self) -> None:
        """Remove the expired records, and then the oldest until the cache is within its bytes."""
        now = monotonic()
        while self._ttl_heap and self._ttl_heap[0][0] <= now:
            if self._is_current(due := heappop(self._ttl_heap)):
                self._remove(due[1])
        self._next_expiry = self._ttl_heap[0][0] if self._ttl_heap else float("inf")
        while self._entries:
            key, (expiry, _) = next(iter(self._entries.items()))
            if expiry > now and self.bytes <= self._max_bytes:
                self._next_expiry = min(self._next_expiry, expiry)
                return
            self._remove(key)

    def _is_current(self, heap_item: tuple[float, str]) -> bool:
        """Whether a heap item is for the record that is cached now. Removing a record leaves its item in the heap."""
        expiry, key = heap_item
        return key in self._entries and self._entries[key][0] == expiry

    def _remove(self, key: str) -> None:
        if self._records.pop(key, None):
            self.bytes -= self._entries.pop(key)[1]
            if _INTEGER.fullmatch(key):
                del self._by_integer[int(key)]

    def invalidate(self, keys: list[str]) -> None:
        """Drop the records of `keys`, in either Unicode form, and the claims of reads in flight on them."""
        for key in chain.from_iterable(map(unicode_forms, keys)):
            self._pending_reads.pop(key, None)
            self._remove(key)

    def reset(self, max_lifetime: float) -> None:
        """Drop all records and claims, and from now on keep a record for at most `max_lifetime`. At 0, keep none."""
        self._lifetime = min(self._max_lifetime, max_lifetime)
        self._records, self._by_integer = {}, {}
        self._entries, self._ttl_heap = OrderedDict(), []
        self._pending_reads = {}
        self.bytes = 0

    def release_incrementally(self) -> Iterator[None]:
        """Empty the cache, a little at each step. At once, 20,000 records would stall the event loop for 8 ms."""
        while self._entries or self._recent:
            for key in list(islice(self._entries, _ENTRIES_PER_STEP)):
                self._remove(key)
            for _ in range(min(len(self._recent), _LOOKUPS_PER_STEP)):
                self._recent.pop()
            yield

    def hot_keys(self) -> Iterator[str]:
        """Yield the keys that are worth caching in the next version, each once.

        First come the keys of recent lookups, among which the frequent ones tend to be early, and then cached keys.
        """
        seen: set[Key] = {None}
        keys = chain(*reversed(self._recent), list(islice(self._records, _MAX_CACHED_HOT_KEYS)))
        for key in filterfalse(seen.__contains__, keys):
            if (text := plain_text(key)) and text not in seen:
                yield text
            seen.update((key, text))
