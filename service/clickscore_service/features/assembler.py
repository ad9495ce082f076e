"""Assemble a request's model inputs in two steps: fetch its records, then encode it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from clickscore.encoding.encoder import Encoder, Inputs, concat_batches
from clickscore.encoding.vectors import stack_vectors
from clickscore.errors import InputError
from clickscore.schema import Side
from clickscore.sources import FromRecord
from clickscore_service.features.encoded import (
    EncodedRequest,
    PackedLists,
    bytes_held,
    concat_lists,
    max_list_length,
    stack_packed,
)
from clickscore_service.features.fetcher import RecordFetcher
from clickscore_service.features.history_age import HistoryAge
from clickscore_service.features.history_keys import MAX_KEYS, too_many_keys
from clickscore_service.features.history_lookup import HistoryLookup
from clickscore_service.features.plan import FeaturePlan, FeaturePlanner, InputLayout
from clickscore_service.features.record_encoder import EncodedRecord, RecordProblem
from clickscore_service.features.row_group import RowGroup
from clickscore_service.features.warnings import FeatureWarnings
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore

_Lookup = tuple[str, RowGroup]  # an entity or a history table, and the rows that need its records

# The work done before yielding the event loop. More finishes a large request sooner; less delays the others less.
_ROWS_PER_YIELD = 256
_GROUPS_PER_YIELD = 16  # groups encoded; each has a fixed cost, however few its rows
_LOOKUPS_PER_YIELD = 8  # lookups whose records are attached to their groups

# Records with lists in one read. More needs fewer round trips; fewer holds less memory before admission counts it.
_LIST_RECORDS_PER_READ = 1024


@dataclass(slots=True)
class FetchedFeatures:
    """A request whose rows are grouped and have their records, ready to be encoded."""

    context: RowGroup  # of one row
    candidates: list[RowGroup]
    warnings: FeatureWarnings
    num_history_keys: int = 0


class FeatureAssembler:
    """Turns requests into one version's model inputs. Call `fetch`, and pass its result to `encode`."""

    def __init__(self, encoder: Encoder, store: FeatureStore, cache: CacheSettings) -> None:
        self._layout, self._schema = InputLayout(encoder), encoder.schema
        self._planner = FeaturePlanner(self._layout, store.has)
        history_encoders = self._layout.history_encoders
        self.fetcher = RecordFetcher(self._schema, self._layout.record_encoders | history_encoders, store, cache)
        self.history_age = HistoryAge(self._layout.history, store) if self._layout.history else None
        self._key_columns = {name: entity.key for name, entity in self._schema.entities.items()}
        # By entity or history table, the round of reads that has it. A key may be in a record of the round before, as
        # an ad's record names its advertiser.
        self._rounds = {name: self._rounds_before(key) for name, key in self._key_columns.items()} | {
            name: max(self._rounds_before(key.name) for key in encoder.table.record_keys)
            for name, encoder in history_encoders.items()
        }
        # The entities whose key can be sent alone as a candidate: 17 for {"ad_id": 17}.
        self.bare_key_entities = [name for name, key in self._key_columns.items() if (key,) == self._planner.bare_keys]
        self._large_fetches_in_flight = 0

    def _rounds_before(self, column: str) -> int:
        """The number of rounds of reads after which a column's value is known."""
        source = self._schema.sources[column]
        return 1 + self._rounds_before(source.key) if isinstance(source, FromRecord) else 0

    async def fetch(
        self,
        context: dict[str, Any],
        candidates: list[Any],
        degrade_at: float | None = None,
        on_list_bytes: Callable[[int], None] | None = None,
    ) -> FetchedFeatures:
        """Check the request's names and keys, and fetch its records.

        `degrade_at` is a `monotonic` time. With it, a store that is down, or has not answered by then, gives blank
        records and a `degraded` warning. Without it, a store that is down raises StoreDown.

        While a large request's records with lists come in, `on_list_bytes` is called with the size of the lists so
        far. It may raise to refuse the request.
        """
        groups: list[RowGroup] = []
        for start in range(0, len(candidates), _ROWS_PER_YIELD):
            if start:
                await asyncio.sleep(0)
            groups += self._group_candidates(candidates[start : start + _ROWS_PER_YIELD], start)
        warnings = FeatureWarnings()
        needed = frozenset[str]()
        for group in groups:
            if group.plan.context_needs:
                needed |= group.plan.context_needs
        context_group = RowGroup(self._layout, self._plan("context", tuple(context), 0, needed), [context], [0])
        rounds: tuple[list[_Lookup], ...] = [], [], []
        for group in (context_group, *groups):
            if group.plan.ignored:
                warnings.add_ignored(group.plan.ignored)
            for entity in group.plan.entities:
                rounds[self._rounds[entity]].append((entity, group))
            if self.history_age and group.plan.history:
                warnings.stale_history = self.history_age.stale_seconds()
                for table in group.plan.history:
                    rounds[self._rounds[table]].append((table, group))
        fetched = FetchedFeatures(context_group, groups, warnings)
        if on_list_bytes and len(candidates) > _LIST_RECORDS_PER_READ and self._layout.entities_with_candidate_lists:
            await self._fetch_large(rounds, fetched, degrade_at, on_list_bytes)
            return fetched
        for lookups in rounds if groups else ():
            if lookups:
                await self._fetch_records(lookups, fetched, degrade_at)
        return fetched

    async def _fetch_large(
        self,
        rounds: Sequence[list[_Lookup]],
        fetched: FetchedFeatures,
        degrade_at: float | None,
        on_list_bytes: Callable[[int], None],
    ) -> None:
        """Fetch many records with lists, and report the lists' size after each read.

        If no other such fetch is in flight, a round is one read. Otherwise it is several, so that the request can be
        refused midway.
        """
        list_bytes = 0
        is_alone = not self._large_fetches_in_flight
        with_lists = self._layout.entities_with_candidate_lists
        self._large_fetches_in_flight += 1
        try:
            for lookups in filter(None, rounds):
                for part in [lookups] if is_alone else _split_lookups(lookups, with_lists):
                    await self._fetch_records(part, fetched, degrade_at)
                    list_bytes += bytes_held(
                        lists
                        for entity, group in part
                        if entity in self._key_columns
                        for lists in group.stored_lists(entity)
                    )
                    on_list_bytes(list_bytes)
        finally:
            self._large_fetches_in_flight -= 1

    def _group_candidates(self, candidates: list[Any], start: int) -> list[RowGroup]:
        """Group candidates by the names that they were sent with. `start` is the first one's index in the request."""
        types = set(map(type, candidates))
        if dict not in types:  # all are bare keys, which need no Python loop
            return [self._make_group(None, candidates, range(start, start + len(candidates)), types)]
        indices_by_names: dict[tuple[str, ...] | None, list[int]] = {}
        for index, candidate in enumerate(candidates, start):
            indices_by_names.setdefault(tuple(candidate) if type(candidate) is dict else None, []).append(index)
        return [
            self._make_group(names, [candidates[index - start] for index in indices], indices, types - {dict})
            for names, indices in indices_by_names.items()
        ]

    def _make_group(
        self, names: tuple[str, ...] | None, rows: list[Any], indices: Sequence[int], bare_key_types: set[type]
    ) -> RowGroup:
        """A group of candidates that are objects with these `names`, or bare keys if `names` is None."""
        if names is None and len(self._planner.bare_keys) != 1:
            needed = ", ".join(self._planner.bare_keys or self._schema.candidate)
            raise InputError(f"candidates[{indices[0]}]: this model has no single key, so send an object with {needed}")
        plan = self._plan("candidate", self._planner.bare_keys if names is None else names, indices[0])
        return RowGroup(self._layout, plan, rows, indices, bare_key_types if names is None else None)

    def _plan(
        self, side: Side, names: tuple[str, ...], index: int, needed: frozenset[str] = frozenset()
    ) -> FeaturePlan:
        """The plan for `names`. An error is prefixed with the row that caused it."""
        try:
            return self._planner.plan(side, names, needed)
        except InputError as error:
            raise InputError(f"{'context' if side == 'context' else f'candidates[{index}]'} {error}") from None

    async def _fetch_records(self, lookups: list[_Lookup], fetched: FetchedFeatures, degrade_at: float | None) -> None:
        """Fetch the records of all `lookups` together, and attach them to their groups."""
        warnings, key_columns = fetched.warnings, self._key_columns
        keys = [
            (name, group.lookup_keys(key_columns[name]) if name in key_columns else _history_keys(name, group, fetched))
            for name, group in lookups
        ]
        results, degraded = await self.fetcher.fetch(keys, degrade_at)
        warnings.degraded |= degraded
        for done, ((name, group), records) in enumerate(zip(lookups, results, strict=True), 1):
            if name not in key_columns:
                _attach_history(name, group.history[name], records, warnings)
            elif any(problems := group.attach_records(name, records)):
                self._warn(warnings, name, group, problems)
            if done % _LOOKUPS_PER_YIELD == 0:
                await asyncio.sleep(0)

    def _warn(
        self, warnings: FeatureWarnings, entity: str, group: RowGroup, problems: Sequence[RecordProblem | None]
    ) -> None:
        column = self._key_columns[entity]
        canonical_keys = group.parsed_values(column)
        sent_keys = group.inline_values(column) if column in group.plan.inline else canonical_keys
        warnings.add_problems(entity, problems, canonical_keys, sent_keys)

    async def encode(self, fetched: FetchedFeatures) -> EncodedRequest:
        """Encode the inline values, and lay them out with the records' ids as the model's inputs.

        A bad value that the caller sent raises InputError. One in a stored map only adds to the warnings.
        """
        context, groups = fetched.context, fetched.candidates

        def on_bad_map(column: str) -> None:
            entity = self._schema.entity_of(column)
            if entity is None or column in context.plan.inline:
                raise InputError(f"context, '{column}': the map holds a value that its feature cannot read")
            self._warn(fetched.warnings, entity, context, [RecordProblem("invalid")])

        if not groups:
            return EncodedRequest({}, {}, {}, {}, 0, None)
        field_parts: list[Inputs] = []
        list_parts: list[PackedLists] = []
        num_rows = num_rows_at_yield = 0
        for group in groups:
            if num_rows - num_rows_at_yield >= _ROWS_PER_YIELD or (len(field_parts) + 1) % _GROUPS_PER_YIELD == 0:
                num_rows_at_yield = num_rows
                await asyncio.sleep(0)
            fields, lists = group.encode(context, on_bad_map)
            field_parts.append(fields)
            list_parts.append(lists)
            num_rows += len(group.indices)
        indices = np.fromiter(chain.from_iterable(group.indices for group in groups), int) if groups[1:] else None
        lists = concat_lists(list_parts)
        context_inputs, context_lists = context.encode(context, on_bad_map)
        vectors: PackedLists = {}
        for spec, _ in self._layout.vectors["candidate"]:
            vectors[spec.name] = lists.pop(spec.name)
        for spec, _ in self._layout.vectors["context"]:
            context_inputs[spec.name] = stack_vectors(context_lists.pop(spec.name))
        widths = {}
        for name, packed in lists.items():
            widths[name] = max_list_length(packed)
        for name, packed in context_lists.items():  # one row, so there is nothing to pad
            context_inputs[name] = stack_packed(packed)
            widths[name] = context_inputs[name].shape[1]
        return EncodedRequest(context_inputs, concat_batches(field_parts), lists, widths, num_rows, indices, vectors)


def _history_keys(table: str, group: RowGroup, fetched: FetchedFeatures) -> list[int]:
    """Start a group's look-up in a history table, and count its keys toward the request's limit."""
    keys = group.start_history_lookup(table, fetched.context).record_keys
    fetched.num_history_keys += len(keys)
    if fetched.num_history_keys > MAX_KEYS:
        raise too_many_keys()
    return keys


def _attach_history(table: str, lookup: HistoryLookup, records: list[EncodedRecord], warnings: FeatureWarnings) -> None:
    lookup.records = records
    if any(problems := list(map(itemgetter(0), records))):
        keys = list(map(str, lookup.record_keys))
        warnings.add_problems(table, problems, keys, keys)


def _split_lookups(lookups: list[_Lookup], entities_with_lists: set[str]) -> Iterator[list[_Lookup]]:
    """Split `lookups` into reads, each of which ends once it asks for `_LIST_RECORDS_PER_READ` records with lists."""
    start = num_records = 0
    for end, (entity, group) in enumerate(lookups, 1):
        num_records += len(group.indices) if entity in entities_with_lists else 0
        if num_records >= _LIST_RECORDS_PER_READ or end == len(lookups):
            yield lookups[start:end]
            start, num_records = end, 0
