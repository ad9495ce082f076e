"""Whether Redis holds an entity, so that a key that it lacks is a new one and not a lost one.

The marker says that the entity was loaded. For each shard, one record that a scan found there, its witness, says that
the records are still there. It is looked for only when that shard lacks a key, so no shard is read for another's sake.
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
from clickscore_service.observability import metrics
from clickscore_service.stores.record_format import cells_of
from clickscore_service.stores.redis.address import Node
from clickscore_service.stores.redis.pipeline import is_refusal
from clickscore_service.stores.redis.reader import Reader
from clickscore_service.stores.redis.sampling import ENOUGH_KEYS, KeySample, emptied
from clickscore_service.stores.redis.topologies import NO_KEY, REDIS_ERRORS, SlotRange, Topology

# Shorter notices sooner, and costs Redis more.
_MARKER_SECONDS = 1.0  # between reads of the marker
_SURVEY_SECONDS = 60.0  # between surveys of an entity that is there; they follow a resharding
_LEAST_RETRY_SECONDS, _RETRY_PER_SCAN_SECOND = 1.0, 50  # between those of one that is not
# Steps of a shard's scan. More finds a rarer entity, and holds up the reads that wait for it.
_STEPS, _STEPS_TO_FIND_ANY = 20, 200
_MANY_KEYS = 8  # in the shorter scan, so that the longer cannot miss them all. Fewer trusts luck more

metrics.store_errors.labels("no_records")


class NotLoaded(StoreDown):
    """Redis answers, and lacks an entity or a shard's part of it."""


@dataclass
class _Survey:
    ranges: Sequence[SlotRange]
    samples: list[KeySample]
    witnesses: dict[Node | None, bytes]
    emptied: set[Node | None]
    has_lapsed: bool
    good_until: float

    def shards(self, keys: Collection[str]) -> set[Node | None]:
        if len(self.samples) == 1:
            return {self.samples[0].node}
        return {_owner(self.ranges, key) for key in keys}


def _owner(ranges: Sequence[SlotRange], key: str) -> Node | None:
    return ranges[bisect_right(ranges, key_slot(key.encode()), key=lambda each: each.first) - 1].node


class Presence:
    def __init__(self, topology: Topology, reader: Reader, entity: str) -> None:
        self._topology, self._address, self._reader, self._entity = topology, topology.address, reader, entity
        self.marker, self.prefix = self._address.marker(entity), self._address.key_prefix(entity)
        self.marker_due = 0.0
        self._may_be_empty = False
        self._last_found: str | None = None
        self._survey: _Survey | None = None
        self._is_outdated = False
        self._surveying: asyncio.Task[_Survey] | None = None

    def note_marker(self, stored: bytes | None) -> None:
        """Raises NotLoaded."""
        if stored is None:
            raise self._no_marker()
        self._may_be_empty = (cells_of(stored) or {}).get("may_be_empty") is True
        self.marker_due = monotonic() + _MARKER_SECONDS

    def note_found(self, key: str) -> None:
        self._last_found = key
        if self._survey and self._survey.has_lapsed:
            self._is_outdated = True

    def note_lost_witness(self) -> None:
        self._is_outdated = True

    async def witnesses(self, lacking: Collection[str]) -> list[str | bytes]:
        """The keys that must still exist for those `lacking` to be new. Raises NotLoaded if they are known lost."""
        survey = await self._current_survey()
        if survey.has_lapsed and not self._may_be_empty:
            raise self._no_records(
                f"Redis has the marker {self.marker} and no record, so they have expired or were deleted",
                f"""; if the entity may have none: SET {self.marker} '{{"may_be_empty": true}}'""",
            )
        shards = survey.shards(lacking)
        for host, port in filter(None, shards & survey.emptied):
            raise self._no_records(f"the shard at {host}:{port} lacks its share of records, so it was emptied")
        marker = [self.marker] if survey.shards([self.marker]) <= shards else []
        return [*marker, *(survey.witnesses[node] for node in shards & survey.witnesses.keys())]

    async def _current_survey(self) -> _Survey:
        """Only a survey that found nothing wrong is used while the next one runs."""
        last = None if self._is_outdated else self._survey
        if last and monotonic() < last.good_until:
            return last
        if self._surveying is None or self._surveying.done():
            self._surveying = asyncio.create_task(self._take_survey())
            self._surveying.add_done_callback(lambda task: task.cancelled() or task.exception())
        if last and not last.emptied and (self._may_be_empty or not last.has_lapsed):
            return last
        return await asyncio.shield(self._surveying)

    async def _take_survey(self) -> _Survey:
        started, last, found = monotonic(), self._survey, self._last_found
        _, (marker, found_ttl) = await self._reader.read([], [("PTTL", self.marker), ("PTTL", found or self.marker)])
        if marker == NO_KEY:
            raise self._no_marker()
        try:
            ranges = await self._topology.slots()
        except REDIS_ERRORS as error:
            raise self._reader.store_down(error) from None
        samples = _samples(ranges)
        for sample in samples:
            if found and found_ttl != NO_KEY and sample.node == _owner(ranges, found):
                sample.keys.add(found.encode())
        await self._scan(samples, self.prefix, _STEPS, ENOUGH_KEYS if samples[1:] else _MANY_KEYS)
        if not any(sample.keys for sample in samples) and not self._may_be_empty:
            self._resume(samples)
            await self._scan(samples, self.prefix, _STEPS_TO_FIND_ANY, 1)
        witnesses = {sample.node: random.choice(list(sample.keys)) for sample in samples if sample.keys}
        lost = emptied(samples)
        if samples[1:] and (bare := {sample.node for sample in samples} - witnesses.keys() - lost):
            await self._scan(everything := _samples(ranges), self._address.marker(""), _STEPS, ENOUGH_KEYS)
            lost |= bare & emptied(everything)  # a small entity's own records are too few to tell

        # Where a scan cannot finish, it is enough that an earlier one found records with ease.
        was_easy = bool(last and (last.has_lapsed or any(len(each.keys) >= _MANY_KEYS for each in last.samples)))
        has_lapsed = not witnesses and all(
            each.is_complete or (was_easy and each.cursor and not each.error) for each in samples
        )
        is_settled = not lost and (witnesses or self._may_be_empty) and not any(each.error for each in samples)
        retry = max(_LEAST_RETRY_SECONDS, _RETRY_PER_SCAN_SECOND * (monotonic() - started))
        pause = _SURVEY_SECONDS if is_settled else min(retry, _SURVEY_SECONDS)
        self._survey = _Survey(ranges, samples, witnesses, lost, has_lapsed, monotonic() + pause)
        self._is_outdated = False
        return self._survey

    def _resume(self, samples: list[KeySample]) -> None:
        """Scans that have found nothing yet go on where the last survey's stopped."""
        if self._survey and not self._survey.witnesses:
            earlier = {sample.node: sample for sample in self._survey.samples}
            for sample in samples:
                if not sample.is_complete and (own := earlier.get(sample.node)):
                    sample.cursor, sample.is_complete = own.cursor, own.is_complete and not self._survey.has_lapsed

    async def _scan(self, samples: list[KeySample], prefix: str, most_steps: int, enough: int) -> None:
        if self._reader.allows("SCAN"):
            await asyncio.gather(*(sample.scan(self._address, prefix, most_steps, enough) for sample in samples))
            for sample in samples:
                if sample.error and is_refusal(sample.error):
                    self._reader.note_refusal("SCAN", sample.error)

    def _no_marker(self) -> NotLoaded:
        self.marker_due, self._is_outdated = 0.0, True
        metrics.store_errors.labels("no_marker").inc()
        return NotLoaded(
            f"Redis has no marker {self.marker}, so it may have been emptied; "
            f"run `clickscore features load {self._entity} ...`, "
            f"or if another pipeline writes these records: SET {self.marker} '{{}}'"
        )

    def _no_records(self, what: str, otherwise: str = "") -> NotLoaded:
        metrics.store_errors.labels("no_records").inc()
        return NotLoaded(f"{what}; run `clickscore features load {self._entity} ...`{otherwise}")

    def close(self) -> None:
        if self._surveying:
            self._surveying.cancel()


def _samples(ranges: Sequence[SlotRange]) -> list[KeySample]:
    slots: Counter[Node | None] = Counter()
    for first, last, node in ranges:
        slots[node] += last - first + 1
    return [KeySample(node, count) for node, count in slots.items()]
