"""One model's way from a request to its inputs."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from clickscore.encoding.encoder import Encoder, Inputs, concat_batches
from clickscore.errors import InputError
from clickscore.schema import Side
from clickscore_service.features.encoded import EncodedRequest, PackedLists, bytes_held, joined, stack, width_of
from clickscore_service.features.fetcher import RecordFetcher
from clickscore_service.features.layout import InputLayout
from clickscore_service.features.plan import FeaturePlan, FeaturePlanner
from clickscore_service.features.record_encoder import RecordProblem
from clickscore_service.features.row_group import RowGroup
from clickscore_service.features.warnings import FeatureWarnings
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import FeatureStore

Use = tuple[str, RowGroup]  # an entity, and rows that need its records

_ROWS_PER_TURN = 256  # handled before other requests get the event loop
_ROWS_PER_READ = 1024  # of records with lists: more needs fewer round trips, fewer holds less before it is counted


@dataclass(slots=True)
class FetchedFeatures:
    context: RowGroup
    candidates: list[RowGroup]
    report: FeatureWarnings


class FeatureAssembler:
    def __init__(self, encoder: Encoder, store: FeatureStore, cache: CacheSettings) -> None:
        self._layout, self._schema = InputLayout(encoder), encoder.schema
        self._forms = FeaturePlanner(self._layout, store.has)
        self.fetcher = RecordFetcher(self._schema, self._layout.records, store, cache)
        self._keys = {name: entity.key for name, entity in self._schema.entities.items()}
        self._chained = {name for name, key in self._keys.items() if self._schema.entity_of(key)}
        self.bare_entities = [name for name, key in self._keys.items() if (key,) == self._forms.bare_keys]
        self._large_reads = 0  # in progress, of records with lists

    def forgetting(self) -> Iterator[None]:
        return chain(self._layout.coders.forgetting(), *(cache.forgetting() for cache in self.fetcher.caches.values()))

    async def gather(
        self,
        context: dict[str, Any],
        candidates: list[Any],
        give_up_at: float | None = None,
        hold: Callable[[int], None] | None = None,
    ) -> FetchedFeatures:
        """Check the request's names and fetch its records. With `give_up_at`, a store that is down gives blanks.

        While a large request's records with lists come in, `hold` is told the bytes of lists so far, and may raise.
        """
        sheets: list[RowGroup] = []
        for start in range(0, len(candidates), _ROWS_PER_TURN):
            if start:
                await asyncio.sleep(0)
            sheets += self._sheets(candidates[start : start + _ROWS_PER_TURN], start)
        report, maps = FeatureWarnings(), frozenset[str]()
        for sheet in sheets:
            if sheet.form.from_maps:
                maps |= {source.map for source in sheet.form.from_maps.values()}
        own = RowGroup(self._layout, self._form("context", tuple(context), 0, maps), [context], [0])
        rounds: tuple[list[Use], list[Use]] = [], []
        for sheet in (own, *sheets):
            if sheet.form.ignored:
                report.ignore(sheet.form.ignored)
            for entity in sheet.form.lookups:
                rounds[entity in self._chained].append((entity, sheet))
        gathered = FetchedFeatures(own, sheets, report)
        if hold and len(candidates) > _ROWS_PER_READ and self._layout.with_candidate_lists:
            await self._fetch_large(rounds, report, give_up_at, hold)
            return gathered
        for uses in rounds if sheets else ():
            if uses:
                await self._fetch(uses, report, give_up_at)
        return gathered

    async def _fetch_large(
        self,
        rounds: Sequence[list[Use]],
        report: FeatureWarnings,
        give_up_at: float | None,
        hold: Callable[[int], None],
    ) -> None:
        """A request that is alone takes one read a round. Others take several, so that they can be refused midway."""
        held, is_alone = 0, not self._large_reads
        self._large_reads += 1
        try:
            for uses in filter(None, rounds):
                for step in [uses] if is_alone else _steps(uses, self._layout.with_candidate_lists):
                    await self._fetch(step, report, give_up_at)
                    held += bytes_held(own for entity, sheet in step for own in sheet.stored_lists(entity))
                    hold(held)
        finally:
            self._large_reads -= 1

    def _sheets(self, candidates: list[Any], start: int) -> list[RowGroup]:
        types = set(map(type, candidates))
        if dict not in types:
            return [self._sheet(None, candidates, range(start, start + len(candidates)), types)]
        groups: dict[tuple[str, ...] | None, list[int]] = {}
        for position, candidate in enumerate(candidates, start):
            groups.setdefault(tuple(candidate) if type(candidate) is dict else None, []).append(position)
        return [
            self._sheet(names, [candidates[position - start] for position in positions], positions, types - {dict})
            for names, positions in groups.items()
        ]

    def _sheet(
        self, names: tuple[str, ...] | None, rows: list[Any], positions: Sequence[int], bare: set[type]
    ) -> RowGroup:
        if names is None and len(self._forms.bare_keys) != 1:
            needed = ", ".join(self._forms.bare_keys or self._schema.candidate)
            raise InputError(
                f"candidates[{positions[0]}]: this model has no single key, so send an object with {needed}"
            )
        form = self._form("candidate", self._forms.bare_keys if names is None else names, positions[0])
        return RowGroup(self._layout, form, rows, positions, bare if names is None else None)

    def _form(
        self, side: Side, names: tuple[str, ...], position: int, maps: frozenset[str] = frozenset()
    ) -> FeaturePlan:
        try:
            return self._forms.of(side, names, maps)
        except InputError as error:
            raise InputError(f"{'context' if side == 'context' else f'candidates[{position}]'} {error}") from None

    async def _fetch(self, uses: list[Use], report: FeatureWarnings, give_up_at: float | None) -> None:
        asked = [(entity, sheet.keys(self._keys[entity])) for entity, sheet in uses]
        answers, degraded = await self.fetcher.records(asked, give_up_at)
        report.degraded |= degraded
        for turn, ((entity, sheet), records) in enumerate(zip(uses, answers, strict=True), 1):
            problems = sheet.take_records(entity, records)
            if any(problems):
                self._report(report, entity, sheet, problems)
            if turn % 8 == 0:
                await asyncio.sleep(0)

    def _report(
        self, report: FeatureWarnings, entity: str, sheet: RowGroup, problems: Sequence[RecordProblem | None]
    ) -> None:
        key = self._keys[entity]
        texts = sheet.raw(key)
        report.add(entity, problems, texts, sheet.inline(key) if key in sheet.form.inline else texts)

    async def encode(self, gathered: FetchedFeatures) -> EncodedRequest:
        context, sheets = gathered.context, gathered.candidates

        def on_bad_map(column: str) -> None:
            entity = self._schema.entity_of(column)
            if entity is None or column in context.form.inline:
                raise InputError(f"context, '{column}': the map holds a value that its feature cannot read")
            self._report(gathered.report, entity, context, [RecordProblem("invalid")])

        if not sheets:
            return EncodedRequest({}, {}, {}, {}, 0, None)
        parts: list[Inputs] = []
        list_parts: list[PackedLists] = []
        rows = last_turn = 0
        for sheet in sheets:
            if rows - last_turn >= _ROWS_PER_TURN or len(parts) % 16 == 15:
                last_turn = rows
                await asyncio.sleep(0)
            singles, lists = sheet.inputs(context, on_bad_map)
            parts.append(singles)
            list_parts.append(lists)
            rows += len(sheet.positions)
        positions = np.fromiter(chain.from_iterable(sheet.positions for sheet in sheets), int) if sheets[1:] else None
        lists, (inputs, context_lists), widths = joined(list_parts), context.inputs(context, on_bad_map), {}
        for name, own in lists.items():
            widths[name] = width_of(own)
        for name, own in context_lists.items():
            inputs[name] = stack(own)
            widths[name] = inputs[name].shape[1]
        return EncodedRequest(inputs, concat_batches(parts), lists, widths, rows, positions)


def _steps(uses: list[Use], with_lists: set[str]) -> Iterator[list[Use]]:
    """`uses` in runs, each of which ends once it asks for `_ROWS_PER_READ` records of the entities `with_lists`."""
    start = rows = 0
    for end, (entity, sheet) in enumerate(uses, 1):
        rows += len(sheet.positions) if entity in with_lists else 0
        if rows >= _ROWS_PER_READ or end == len(uses):
            yield uses[start:end]
            start, rows = end, 0
