"""Distinguish an unknown key from data loss in Redis, by checking that it still holds the rest of the entity.

The marker says that the entity was loaded. A scan then picks one of the entity's records on each shard, the reference
key. While that key exists, the shard's records are taken to be there. It is checked only when its shard lacks a key, so
no shard is read for another's sake. Outside a cluster, the one primary counts as the only shard.
"""

import asyncio
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from time import monotonic

from redis.crc import key_slot

from clickscore.errors import StoreDown
from clickscore.history_schema import REFRESH_COMMAND, is_history_table
from clickscore_service.observability import metrics
from clickscore_service.stores.base import parse_record
from clickscore_service.stores.redis.address import Node
from clickscore_service.stores.redis.pipeline import is_refusal
from clickscore_service.stores.redis.reader import CoalescingReader
from clickscore_service.stores.redis.sampling import KEYS_PER_SAMPLE, KeySample, find_emptied_shards
from clickscore_service.stores.redis.topologies import NO_KEY, REDIS_ERRORS, SlotRange, Topology

# For each of these intervals, shorter notices a change sooner and costs Redis more.
_MARKER_SECONDS = 1.0  # between reads of the marker
_RESCAN_SECONDS = 60.0  # between scans of an entity that is there; they follow a resharding
_MIN_RETRY_SECONDS = 1.0  # between scans of one that is not, at least
_RETRY_PER_SCAN_SECOND = 50  # and at least this many times as long as the last scan took

# SCAN calls on each shard. More finds a rarer entity, and holds up the reads that wait for it.
_SHORT_SCAN_STEPS = 20
_LONG_SCAN_STEPS = 200  # only if the short scan finds nothing
# If a short scan found this many keys, a long one cannot miss them all. Fewer suits rarer entities, with more risk.
_MANY_KEYS = 8

metrics.store_errors.labels("no_records")  # so that the series starts at 0


class NotLoaded(StoreDown):
    """Redis answers, but lacks an entity or a shard's part of it."""


@dataclass
class _ScanResult:
    """What one scan of all shards found out about an entity."""

    ranges: Sequence[SlotRange]
    samples: list[KeySample]  # one for each shard
    reference_keys: dict[Node | None, bytes]  # for each shard on which a record was found
    emptied_shards: set[Node | None]
    has_no_records: bool
    valid_until: float

    def shards_of(self, keys: Collection[str]) -> set[Node | None]:
        if len(self.samples) == 1:  # spares hashing the keys
            return {self.samples[0].node}
        return {_shard_of(self.ranges, key) for key in keys}


def _shard_of(ranges: Sequence[SlotRange], key: str) -> Node | None:
    return ranges[bisect_right(ranges, key_slot(key.encode()), key=lambda slot_range: slot_range.first) - 1].node


class EntityPresence:
    """What a worker knows of whether Redis holds one entity. The store tells it what each read saw.

    It scans only when a key is absent, so traffic that finds all its keys causes no scan. Keys here have their prefix.
    """

    def __init__(self, topology: Topology, reader: CoalescingReader, entity: str) -> None:
        self._topology, self._address, self._reader, self._entity = topology, topology.address, reader, entity
        self.marker, self.prefix = self._address.marker(entity), self._address.key_prefix(entity)
        self.marker_due = 0.0  # the `monotonic` time from which a read should fetch the marker too
        self._may_be_empty = False  # the marker's setting: having no record at all is normal for this entity
        self._last_found_key: str | None = None
        self._last_scan: _ScanResult | None = None
        self._is_scan_outdated = False
        self._scan_task: asyncio.Task[_ScanResult] | None = None

    def check_marker(self, stored: bytes | None) -> None:
        """Take in the marker's value as it was just read. Raises NotLoaded if there is none."""
        if stored is None:
            raise self._no_marker_error()
        self._may_be_empty = (parse_record(stored) or {}).get("may_be_empty") is True
        self.marker_due = monotonic() + _MARKER_SECONDS

    def on_key_found(self, key: str) -> None:
        """Remember a key that exists. The next scan starts with it, and so cannot miss a rare entity."""
        self._last_found_key = key
        if self._last_scan and self._last_scan.has_no_records:
            self._is_scan_outdated = True

    def on_reference_key_lost(self) -> None:
        """Make the next check wait for a new scan."""
        self._is_scan_outdated = True

    async def reference_keys(self, absent_keys: Collection[str]) -> list[str | bytes]:
        """Return the keys that must still exist for `absent_keys` to count as new. It may wait for a scan.

        They are the reference keys of the same shards, and the marker if it is on one of those. Raises NotLoaded if the
        records are already known to be lost.
        """
        scan = await self._current_scan()
        if scan.has_no_records and not self._may_be_empty:
            raise self._no_records_error(
                f"Redis has the marker {self.marker} and no record, so they have expired or were deleted",
                f"""; if the entity may have none: SET {self.marker} '{{"may_be_empty": true}}'""",
            )
        shards = scan.shards_of(absent_keys)
        if emptied := next(filter(None, shards & scan.emptied_shards), None):
            host, port = emptied
            raise self._no_records_error(f"the shard at {host}:{port} lacks its share of records, so it was emptied")
        marker = [self.marker] if scan.shards_of([self.marker]) <= shards else []
        return [*marker, *(scan.reference_keys[node] for node in shards & scan.reference_keys.keys())]

    async def _current_scan(self) -> _ScanResult:
        """Return the last scan while it is valid, and else start the next, which concurrent reads share.

        An expired scan that found nothing wrong is still used while the next one runs.
        """
        last = None if self._is_scan_outdated else self._last_scan
        if last and monotonic() < last.valid_until:
            return last
        if self._scan_task is None or self._scan_task.done():
            self._scan_task = asyncio.create_task(self._scan_entity())
            # Nobody may await it, and asyncio logs an exception that was never retrieved.
            self._scan_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if last and not last.emptied_shards and (self._may_be_empty or not last.has_no_records):
            return last
        return await asyncio.shield(self._scan_task)

    async def _scan_entity(self) -> _ScanResult:
        """Sample the entity's keys on every shard, choose the reference keys, and judge whether records are lost."""
        started, last, found_key = monotonic(), self._last_scan, self._last_found_key
        _, (marker_ttl, found_ttl) = await self._reader.read(
            [], [("PTTL", self.marker), ("PTTL", found_key or self.marker)]
        )
        if marker_ttl == NO_KEY:
            raise self._no_marker_error()
        try:
            ranges = await self._topology.slots()
        except REDIS_ERRORS as error:
            raise self._reader.report_failure(error) from None
        samples = _empty_samples(ranges)
        for sample in samples:
            if found_key and found_ttl != NO_KEY and sample.node == _shard_of(ranges, found_key):
                sample.keys.add(found_key.encode())
        await self._scan_shards(samples, self.prefix, _SHORT_SCAN_STEPS, KEYS_PER_SAMPLE if samples[1:] else _MANY_KEYS)
        if not any(sample.keys for sample in samples) and not self._may_be_empty:
            self._resume_cursors(samples)
            await self._scan_shards(samples, self.prefix, _LONG_SCAN_STEPS, 1)
        reference_keys = {sample.node: random.choice(list(sample.keys)) for sample in samples if sample.keys}
        emptied = find_emptied_shards(samples)
        if samples[1:] and (undecided := {sample.node for sample in samples} - reference_keys.keys() - emptied):
            # A small entity's own records are too few to tell, so these shards are judged by all entities' keys.
            all_entities = _empty_samples(ranges)
            await self._scan_shards(all_entities, self._address.marker(""), _SHORT_SCAN_STEPS, KEYS_PER_SAMPLE)
            emptied |= undecided & find_emptied_shards(all_entities)

        # Where a scan cannot finish, finding nothing is proof enough if an earlier one found records with ease.
        was_easy = bool(
            last and (last.has_no_records or any(len(sample.keys) >= _MANY_KEYS for sample in last.samples))
        )
        has_no_records = not reference_keys and all(
            sample.is_complete or (was_easy and sample.cursor and not sample.error) for sample in samples
        )
        is_healthy = (
            not emptied and (reference_keys or self._may_be_empty) and not any(sample.error for sample in samples)
        )
        retry_seconds = max(_MIN_RETRY_SECONDS, _RETRY_PER_SCAN_SECOND * (monotonic() - started))
        valid_seconds = _RESCAN_SECONDS if is_healthy else min(retry_seconds, _RESCAN_SECONDS)
        self._last_scan = _ScanResult(
            ranges, samples, reference_keys, emptied, has_no_records, monotonic() + valid_seconds
        )
        self._is_scan_outdated = False
        return self._last_scan

    def _resume_cursors(self, samples: list[KeySample]) -> None:
        """If the last scan found nothing either, go on from its cursors, so that scans add up on a large shard."""
        if self._last_scan and not self._last_scan.reference_keys:
            earlier_by_node = {sample.node: sample for sample in self._last_scan.samples}
            for sample in samples:
                if not sample.is_complete and (earlier := earlier_by_node.get(sample.node)):
                    sample.cursor = earlier.cursor
                    sample.is_complete = earlier.is_complete and not self._last_scan.has_no_records

    async def _scan_shards(self, samples: list[KeySample], prefix: str, max_steps: int, enough_keys: int) -> None:
        """Extend all shards' samples concurrently, unless Redis refuses SCAN."""
        if self._reader.allows("SCAN"):
            await asyncio.gather(*(sample.scan(self._address, prefix, max_steps, enough_keys) for sample in samples))
            for sample in samples:
                if sample.error and is_refusal(sample.error):
                    self._reader.report_refusal("SCAN", sample.error)

    def _no_marker_error(self) -> NotLoaded:
        """Count a missing marker, make the next read check everything again, and return the error to raise."""
        self.marker_due, self._is_scan_outdated = 0.0, True
        metrics.store_errors.labels("no_marker").inc()
        if is_history_table(self._entity):
            return NotLoaded(f"Redis lacks this model's history ({self.marker}); run `{REFRESH_COMMAND} --redis URL`")
        return NotLoaded(
            f"Redis has no marker {self.marker}, so it may have been emptied; "
            f"run `clickscore features load {self._entity} ...`, "
            f"or if another pipeline writes these records: SET {self.marker} '{{}}'"
        )

    def _no_records_error(self, cause: str, other_remedy: str = "") -> NotLoaded:
        """Count a read that met lost records, and return the error to raise."""
        metrics.store_errors.labels("no_records").inc()
        if is_history_table(self._entity):
            return NotLoaded(f"{cause}; run `{REFRESH_COMMAND} --redis URL --full`")
        return NotLoaded(f"{cause}; run `clickscore features load {self._entity} ...`{other_remedy}")

    def close(self) -> None:
        if self._scan_task:
            self._scan_task.cancel()


def _empty_samples(ranges: Sequence[SlotRange]) -> list[KeySample]:
    """A new sample for each shard that has slots."""
    num_slots: Counter[Node | None] = Counter()
    for first, last, node in ranges:
        num_slots[node] += last - first + 1
    return [KeySample(node, count) for node, count in num_slots.items()]
