"""The store of `--redis`: reads records with their TTLs, and checks that an absent key is new and not lost."""

import math
from collections.abc import Collection
from time import monotonic

from clickscore_service.stores.base import FeatureStore, KeysByEntity, StoredByEntity, TtlsByEntity, Watcher
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.invalidation import UNTRACKED_SECONDS, InvalidationListener
from clickscore_service.stores.redis.presence import EntityPresence, NotLoaded
from clickscore_service.stores.redis.reader import CoalescingReader
from clickscore_service.stores.redis.topologies import NO_EXPIRY, NO_KEY, Probe, Values, make_topology

_NOT_A_RECORD = b""  # stands for a key of another type, which MGET gives as absent; it is reported as invalid


class RedisStore(FeatureStore):
    """A feature store in Redis. It connects on first use, and assumes that it holds every entity.

    A read is one round trip, and one more for each entity of which it finds a key absent.
    """

    def __init__(self, address: RedisAddress, timeout_ms: float) -> None:
        self._topology = make_topology(address, timeout_ms / 1000)
        self._reader = CoalescingReader(self._topology)
        self._presences: dict[str, EntityPresence] = {}
        self._listeners: dict[str, InvalidationListener] = {}

    def has(self, entity: str) -> bool:
        return True

    def _presence(self, entity: str) -> EntityPresence:
        if entity not in self._presences:
            self._presences[entity] = EntityPresence(self._topology, self._reader, entity)
        return self._presences[entity]

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        return (await self.read_with_ttls(wanted, ()))[0]

    async def read_with_ttls(
        self, wanted: KeysByEntity, cached: Collection[str]
    ) -> tuple[StoredByEntity, TtlsByEntity]:
        """Read all entities' keys together, with the markers that are due and a PTTL for each key to be cached."""
        keys: list[str] = []
        probes: list[Probe] = []
        markers_due = []
        spans = []  # for each entity, where its keys and its probes are
        now = monotonic()
        for entity, entity_keys in wanted.items():
            presence, start = self._presence(entity), len(keys)
            keys += map(presence.prefix.__add__, entity_keys)
            spans.append((entity, presence, slice(start, len(keys)), len(probes)))
            if entity in cached and self._reader.allows("PTTL"):
                probes += [("PTTL", key) for key in keys[start:]]
            # Without PTTL, reference keys cannot be checked. The marker is then the only sign of a loss.
            if presence.marker_due <= now or "PTTL" in self._reader.refused_until:
                markers_due.append(presence)
        keys_and_markers = keys + [presence.marker for presence in markers_due] if markers_due else keys
        values, all_pttls = await self._reader.read(keys_and_markers, probes)
        for index, presence in enumerate(markers_due, len(keys)):
            presence.check_marker(values[index])

        found: StoredByEntity = {}
        ttls: TtlsByEntity = {}
        for entity, presence, span, first_probe in spans:
            stored = found[entity] = values[span]
            pttls = all_pttls[first_probe : first_probe + len(stored)] if entity in cached else []
            if entity in cached and pttls.count(NO_EXPIRY) < len(stored):
                ttls[entity] = list(map(_cache_seconds, pttls or [None] * len(stored)))
            if None in stored:
                absent_seconds = await self._check_absent_keys(presence, keys[span], stored, pttls)
                for index in range(len(ttls.get(entity, ()))):
                    if stored[index] is None:
                        ttls[entity][index] = absent_seconds
            elif stored:
                presence.on_key_found(keys[span.start])
        return found, ttls

    async def _check_absent_keys(
        self, presence: EntityPresence, keys: list[str], stored: Values, pttls: list[int | None]
    ) -> float:
        """Mark in `stored` the keys of another Redis type, and raise NotLoaded unless the other absent ones are new.

        Returns the seconds for which that holds: until a reference key expires, since the whole entity may go with it.
        """
        absent_indices = [index for index, value in enumerate(stored) if value is None]
        if len(absent_indices) < len(keys):
            presence.on_key_found(next(key for key, value in zip(keys, stored, strict=True) if value is not None))
        # A key needs no TYPE if PTTL has already shown that it does not exist.
        may_exist = (
            [index for index in absent_indices if not pttls or pttls[index] != NO_KEY]
            if self._reader.allows("TYPE")
            else []
        )
        for _ in range(2):  # a reference key may have gone alone, so try once more after a new scan
            reference_keys = await presence.reference_keys([keys[index] for index in absent_indices])
            probes: list[Probe] = [("TYPE", keys[index]) for index in may_exist]
            probes += [("PTTL", key) for key in reference_keys if self._reader.allows("PTTL")]
            replies = (await self._reader.read([], probes))[1]
            if NO_KEY not in replies:
                break
            presence.on_reference_key_lost()
        for index, redis_type in zip(may_exist, replies, strict=False):
            if redis_type not in (None, b"none", b"string"):  # a string was written after the read
                stored[index] = _NOT_A_RECORD
        return min(map(_cache_seconds, replies[len(may_exist) :]), default=math.inf)

    async def read_markers(self, entities: Collection[str]) -> list[bytes | None]:
        return (await self._reader.read([self._presence(entity).marker for entity in entities], []))[0]

    async def unloaded_entities(self, entities: Collection[str]) -> list[str]:
        """Return those of `entities` that have no marker."""
        markers = await self.read_markers(entities)
        unmarked = []
        for entity, marker in zip(entities, markers, strict=True):
            try:
                self._presence(entity).check_marker(marker)
            except NotLoaded:
                unmarked.append(entity)
        return unmarked

    async def watch(self, entity: str, watcher: Watcher) -> None:
        if entity not in self._listeners:
            self._listeners[entity] = InvalidationListener(self._topology, entity)
        await self._listeners[entity].add(watcher)

    def unwatch(self, entity: str, watcher: Watcher) -> None:
        if entity in self._listeners:
            self._listeners[entity].discard(watcher)

    async def close(self) -> None:
        for presence in self._presences.values():
            presence.close()
        for listener in self._listeners.values():
            await listener.close()
        await self._topology.close()


def _cache_seconds(pttl: int | None) -> float:
    """How long a key may be cached, from the reply to its PTTL, which is None if Redis refuses the command."""
    if pttl is None:
        return UNTRACKED_SECONDS
    return math.inf if pttl == NO_EXPIRY else max(pttl, 0) / 1000
