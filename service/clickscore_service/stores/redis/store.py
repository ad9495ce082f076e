"""Records in Redis."""

import math
from collections.abc import Collection
from time import monotonic

from clickscore_service.stores.base import FeatureStore, Found, Lifetimes, Wanted, Watcher
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.invalidation import UNTRACKED_SECONDS, InvalidationListener
from clickscore_service.stores.redis.presence import NotLoaded, Presence
from clickscore_service.stores.redis.reader import Reader
from clickscore_service.stores.redis.topologies import NO_EXPIRY, NO_KEY, Probe, Values, topology_of

_NOT_A_RECORD = b""  # stands for a key of another type, which MGET gives as absent


class RedisStore(FeatureStore):
    """A read is one round trip, and one more for an entity of which it finds a key absent."""

    def __init__(self, address: RedisAddress, timeout_ms: float) -> None:
        self._topology = topology_of(address, timeout_ms / 1000)
        self._reader = Reader(self._topology)
        self._presences: dict[str, Presence] = {}
        self._trackers: dict[str, InvalidationListener] = {}

    def has(self, entity: str) -> bool:
        return True

    def _presence(self, entity: str) -> Presence:
        if entity not in self._presences:
            self._presences[entity] = Presence(self._topology, self._reader, entity)
        return self._presences[entity]

    async def read(self, wanted: Wanted) -> Found:
        return (await self.read_to_cache(wanted, ()))[0]

    async def read_to_cache(self, wanted: Wanted, cached: Collection[str]) -> tuple[Found, Lifetimes]:
        keys: list[str] = []
        probes: list[Probe] = []
        now, due, spans = monotonic(), [], []
        for entity, own in wanted.items():
            presence, start = self._presence(entity), len(keys)
            keys += map(presence.prefix.__add__, own)
            spans.append((entity, presence, slice(start, len(keys)), len(probes)))
            if entity in cached and self._reader.allows("PTTL"):
                probes += [("PTTL", key) for key in keys[start:]]
            if presence.marker_due <= now or "PTTL" in self._reader.refused_until:  # then it is the only witness
                due.append(presence)
        values, all_ttls = await self._reader.read(keys + [each.marker for each in due] if due else keys, probes)
        for at, presence in enumerate(due, len(keys)):
            presence.note_marker(values[at])

        found: Found = {}
        lifetimes: Lifetimes = {}
        for entity, presence, span, first_ttl in spans:
            stored = found[entity] = values[span]
            ttls = all_ttls[first_ttl : first_ttl + len(stored)] if entity in cached else []
            if entity in cached and ttls.count(NO_EXPIRY) < len(stored):
                lifetimes[entity] = list(map(_seconds, ttls or [None] * len(stored)))
            if None in stored:
                seconds = await self._explain_gaps(presence, keys[span], stored, ttls)
                for at in range(len(lifetimes.get(entity, ()))):
                    if stored[at] is None:
                        lifetimes[entity][at] = seconds
            elif stored:
                presence.note_found(keys[span.start])
        return found, lifetimes

    async def _explain_gaps(self, presence: Presence, keys: list[str], stored: Values, ttls: list[int | None]) -> float:
        """Mark in `stored` the keys of another type, and raise NotLoaded unless the other absent ones are new.

        Returns the seconds for which that holds: until a witness expires, since the whole entity may lapse with it.
        """
        gaps = [at for at, value in enumerate(stored) if value is None]
        if len(gaps) < len(keys):
            presence.note_found(next(key for key, value in zip(keys, stored, strict=True) if value is not None))
        doubtful = [at for at in gaps if not ttls or ttls[at] != NO_KEY] if self._reader.allows("TYPE") else []
        for _ in range(2):
            witnesses = await presence.witnesses([keys[at] for at in gaps])
            probes: list[Probe] = [("TYPE", keys[at]) for at in doubtful]
            probes += [("PTTL", key) for key in witnesses if self._reader.allows("PTTL")]
            replies = (await self._reader.read([], probes))[1]
            if NO_KEY not in replies:
                break
            presence.note_lost_witness()
        for at, kind in zip(doubtful, replies, strict=False):
            if kind not in (None, b"none", b"string"):  # a string was written after the read
                stored[at] = _NOT_A_RECORD
        return min(map(_seconds, replies[len(doubtful) :]), default=math.inf)

    async def absent(self, entities: Collection[str]) -> list[str]:
        markers, _ = await self._reader.read([self._presence(entity).marker for entity in entities], [])
        absent = []
        for entity, marker in zip(entities, markers, strict=True):
            try:
                self._presence(entity).note_marker(marker)
            except NotLoaded:
                absent.append(entity)
        return absent

    async def watch(self, entity: str, watcher: Watcher) -> None:
        if entity not in self._trackers:
            self._trackers[entity] = InvalidationListener(self._topology, entity)
        await self._trackers[entity].add(watcher)

    async def close(self) -> None:
        for presence in self._presences.values():
            presence.close()
        for tracker in self._trackers.values():
            await tracker.close()
        await self._topology.close()


def _seconds(ttl: int | None) -> float:
    """How long a key may be cached, from its PTTL."""
    return UNTRACKED_SECONDS if ttl is None else math.inf if ttl == NO_EXPIRY else max(ttl, 0) / 1000
