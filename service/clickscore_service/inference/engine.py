"""One version's graphs, warmed, with what a run of each costs on this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter, thread_time

import numpy as np

from clickscore.bundle.bundle import Bundle, repeat_context
from clickscore.encoding.encoder import Inputs, concat_batches
from clickscore.runtime.padded import BATCH_SIZES, RUNS_TO_CAPTURE
from clickscore.runtime.session import Logits, RuntimeOptions, Tensors
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_service.features.encoded import EncodedRequest, RowIndex, joined, pad
from clickscore_service.inference.planner import RunPlanner, quickest, timed
from clickscore_service.inference.tower_cache import TowerCache
from clickscore_service.observability import metrics

_FEW_CANDIDATES = 4  # on a CPU, a request with more is quicker on the slate graph
_MOST_BATCHED_ROWS = 128  # on a CPU, a larger batch is no quicker and takes tens of megabytes


class InferenceEngine:
    """Runs the batches and slices that its `planner` lays out."""

    def __init__(self, bundle: Bundle, runtime: RuntimeOptions, tower_bytes: int) -> None:
        self._rows, self._slate, self._batch_limits = bundle.rows_session, bundle.slate_session, bundle.batch_limits
        self._batch_sizes = {graph: metrics.batch_rows.labels(graph) for graph in ("rows", "slate")}
        # A thread's own CPU time is not stretched by the traffic that the old version is serving meanwhile.
        clock = thread_time if runtime.threads == 1 and not runtime.cuda else perf_counter
        cost_of = partial(timed, clock=clock)
        context, candidates = bundle.encode(bundle.golden[-1])
        example = context | candidates
        fitting = max(1, self._batch_limits.rows_that_fit({name: ids.shape[1] for name, ids in example.items()}))

        def tiled(rows: int) -> Inputs:
            return {name: np.resize(block, (rows, block.shape[1])) for name, block in candidates.items()}

        def batch(rows: int) -> Inputs:
            return repeat_context(context, rows) | tiled(rows)

        rows_cost = slate_cost = bundle.runner(partial(cost_of, self._rows.logits, batch))
        if self._slate is None:
            most_batched = batch_rows = slice_rows = BATCH_SIZES[-1]
            for size in BATCH_SIZES * RUNS_TO_CAPTURE:
                bundle.runner(partial(self._rows.logits, batch(min(size, fitting))))
        else:
            slate_cost = cost_of(self._slate.logits, lambda rows: context | tiled(rows))
            most_batched = _FEW_CANDIDATES
            batch_rows = min(rows_cost.rows_per_turn, _MOST_BATCHED_ROWS)
            slice_rows = slate_cost.rows_per_turn
            self._rows.logits(batch(min(batch_rows, fitting)))  # sets memory aside
            self._slate.logits(context | tiled(min(slice_rows, fitting)))
        time_cells = partial(self._seconds_per_cell, batch(BATCH_SIZES[0]), clock)
        self.planner = RunPlanner(
            self._batch_limits,
            has_slate=self._slate is not None,
            most_batched=most_batched,
            batch_rows=batch_rows,
            slice_rows=slice_rows,
            rows_cost=rows_cost,
            slate_cost=slate_cost,
            seconds_per_cell=bundle.runner(time_cells) if self._batch_limits.max_lengths else 0,
        )
        self.needs_one_thread = self._slate is None
        self._tower_split, self.towers = bundle.tower_split, None
        if bundle.tower_split and tower_bytes:
            tower, head = bundle.tower_split

            def with_towers(rows: int) -> Tensors:
                return context | tiled(rows) | tower.outputs(tiled(rows))

            head_cost = cost_of(head.logits, with_towers)
            head.logits(with_towers(min(slice_rows, fitting)))
            self.towers = TowerCache(tower, candidates, tower_bytes, slate_cost.per_row - head_cost.per_row)

    def _seconds_per_cell(self, short: Inputs, clock: Callable[[], float]) -> float:
        """The extra time of a batch when its lists are as long as the limit on cells allows."""
        rows, batching = BATCH_SIZES[0], self._batch_limits
        longest = MAX_LIST_LENGTH
        while longest > 1 and batching.rows_that_fit(batching.widths(longest)) < rows:
            longest //= 2
        widths = batching.widths(longest)
        long = short | {name: np.resize(short[name], (rows, width)) for name, width in widths.items()}
        extra = quickest(self._rows.logits, long, clock) - quickest(self._rows.logits, short, clock)
        return max(extra, 0) / int(rows * batching.cells(widths)[1])

    @property
    def graphs(self) -> list[object]:
        return [self._rows, self._slate, *(self._tower_split or ())]

    def run_slice(self, request: EncodedRequest, rows: RowIndex | None) -> Logits:
        """The logits of some of a request's rows, or of all."""
        candidates = request.candidates(rows)
        count = len(next(iter(candidates.values())))
        if self._slate is None:
            self._batch_sizes["rows"].tally(count)
            return self._rows.logits(repeat_context(request.context, count) | candidates)
        self._batch_sizes["slate"].tally(count)
        if self._tower_split and self.towers and (towers := self.towers.towers(candidates)):
            return self._tower_split.head.logits(request.context | candidates | towers)
        return self._slate.logits(request.context | candidates)

    def run_batch(self, requests: Sequence[EncodedRequest]) -> Logits:
        """Their logits, end to end."""
        contexts, sizes = concat_batches([each.context for each in requests]), [each.rows for each in requests]
        if len(sizes) < sum(sizes):
            contexts = {name: block.repeat(sizes, axis=0) for name, block in contexts.items()}
        inputs = contexts | concat_batches([each.singles for each in requests])
        if requests[0].lists:
            inputs |= {name: pad(own) for name, own in joined([each.lists for each in requests]).items()}
        self._batch_sizes["rows"].tally(sum(sizes))
        return self._rows.logits(inputs)

    def fill_towers(self, request: EncodedRequest) -> None:
        """Keep the towers of a request's candidates, before any traffic."""
        if self.towers:
            for rows in self._batch_limits.groups(request.lengths(), request.rows, request.rows, slate=True):
                self.towers.fill(request.candidates(rows))
