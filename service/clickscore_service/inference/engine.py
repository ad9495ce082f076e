"""The inference engine: one version's graphs, warmed, with what a run of each costs on this machine."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter, thread_time

import numpy as np

from clickscore.bundle.bundle import Bundle, repeat_context
from clickscore.encoding.encoder import Inputs, concat_batches
from clickscore.encoding.vectors import stack_vectors
from clickscore.runtime.padded import BATCH_SIZES, RUNS_TO_CAPTURE
from clickscore.runtime.session import RuntimeOptions, Tensors
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_service.features.encoded import EncodedRequest, RowIndex, concat_lists, pad_lists
from clickscore_service.inference.planner import RunCost, RunPlanner, best_seconds
from clickscore_service.inference.tower_cache import TowerCache
from clickscore_service.observability import metrics

# On a CPU, of a request that shares a batch of the rows graph. A larger one is quicker alone, on the slate graph.
_MAX_BATCHED_CANDIDATES = 4
_MAX_BATCH_ROWS = 128  # on a CPU, a larger batch is no quicker and takes tens of megabytes


class InferenceEngine:
    """Runs the batches and slices that its `planner` lays out. Building it blocks, to warm and time each graph.

    A batch runs on the rows graph. A slice runs on the slate graph, or on the head if its towers are cached. A padded
    bundle has only the rows graph, whose buffers tie it to one thread: then `needs_device_thread` is set.
    """

    def __init__(self, bundle: Bundle, runtime: RuntimeOptions, tower_bytes: int) -> None:
        self._rows_session, self._slate_session = bundle.rows_session, bundle.slate_session
        self._tower_split, self._limits = bundle.tower_split, bundle.batch_limits
        self._batch_sizes = {graph: metrics.batch_rows.labels(graph) for graph in ("rows", "slate")}
        self.needs_device_thread = self._slate_session is None
        # A thread's own CPU time is not stretched by the traffic that the old version is serving meanwhile.
        clock = thread_time if runtime.threads == 1 and not runtime.cuda else perf_counter
        examples = _Examples(bundle)
        self.planner = self._warm_up(bundle, examples, clock)
        self.towers: TowerCache | None = None
        if bundle.tower_split and tower_bytes:
            tower, head = bundle.tower_split

            def head_inputs(row_count: int) -> Tensors:
                return examples.slate(row_count) | tower.outputs(examples.tiled_candidates(row_count))

            head_cost = RunCost.measure(head.outputs, head_inputs, clock)
            head.outputs(head_inputs(min(self.planner.slice_rows, examples.max_rows)))
            seconds_saved = self.planner.slate_cost.per_row - head_cost.per_row
            self.towers = TowerCache(tower, examples.candidates, tower_bytes, seconds_saved)

    def _warm_up(self, bundle: Bundle, examples: "_Examples", clock: Callable[[], float]) -> RunPlanner:
        """Time the graphs, and run each at its largest size so that its memory is set aside."""
        run_rows = self._rows_session.outputs
        rows_cost = slate_cost = bundle.runner(partial(RunCost.measure, run_rows, examples.batch, clock))
        if self._slate_session is None:
            max_batched_request = max_batch_rows = slice_rows = BATCH_SIZES[-1]
            for size in BATCH_SIZES * RUNS_TO_CAPTURE:
                bundle.runner(partial(run_rows, examples.batch(min(size, examples.max_rows))))
        else:
            slate_cost = RunCost.measure(self._slate_session.outputs, examples.slate, clock)
            max_batched_request = _MAX_BATCHED_CANDIDATES
            max_batch_rows = min(rows_cost.slice_rows, _MAX_BATCH_ROWS)
            slice_rows = slate_cost.slice_rows
            run_rows(examples.batch(min(max_batch_rows, examples.max_rows)))
            self._slate_session.outputs(examples.slate(min(slice_rows, examples.max_rows)))
        time_cells = partial(self._seconds_per_cell, examples.batch(BATCH_SIZES[0]), clock)
        return RunPlanner(
            self._limits,
            has_slate=self._slate_session is not None,
            max_batched_request=max_batched_request,
            max_batch_rows=max_batch_rows,
            slice_rows=slice_rows,
            rows_cost=rows_cost,
            slate_cost=slate_cost,
            seconds_per_cell=bundle.runner(time_cells) if self._limits.max_lengths else 0,
        )

    def _seconds_per_cell(self, short: Inputs, clock: Callable[[], float]) -> float:
        """The cost of a list's cell, from the extra time of a batch whose lists are as long as the limit allows."""
        row_count, limits, run = BATCH_SIZES[0], self._limits, self._rows_session.outputs
        longest = MAX_LIST_LENGTH
        while longest > 1 and limits.rows_that_fit(limits.widths(longest)) < row_count:
            longest //= 2
        widths = limits.widths(longest)
        long = short | {name: np.resize(short[name], (row_count, width)) for name, width in widths.items()}
        extra_seconds = best_seconds(run, long, clock) - best_seconds(run, short, clock)
        return max(extra_seconds, 0) / int(row_count * limits.cells(widths)[1])

    def run_slice(self, request: EncodedRequest, indices: RowIndex | None) -> Tensors:
        """The outputs for some of a request's candidates, or for all."""
        candidates = request.candidate_inputs(indices)
        row_count = len(next(iter(candidates.values())))
        if self._slate_session is None:
            self._batch_sizes["rows"].observe(row_count)
            return self._rows_session.outputs(repeat_context(request.context, row_count) | candidates)
        self._batch_sizes["slate"].observe(row_count)
        if self._tower_split and self.towers and (towers := self.towers.get(candidates)):
            return self._tower_split.head.outputs(request.context | candidates | towers)
        return self._slate_session.outputs(request.context | candidates)

    def run_batch(self, requests: Sequence[EncodedRequest]) -> Tensors:
        """The outputs for several requests, end to end."""
        contexts = concat_batches([request.context for request in requests])
        row_counts = [request.num_rows for request in requests]
        if len(row_counts) < sum(row_counts):
            contexts = {name: ids.repeat(row_counts, axis=0) for name, ids in contexts.items()}
        inputs = contexts | concat_batches([request.candidate_fields for request in requests])
        if requests[0].candidate_lists:
            inputs |= {
                name: pad_lists(lists)
                for name, lists in concat_lists([request.candidate_lists for request in requests]).items()
            }
        if requests[0].candidate_vectors:
            vectors = concat_lists([request.candidate_vectors for request in requests])
            inputs |= {name: stack_vectors(packed) for name, packed in vectors.items()}
        self._batch_sizes["rows"].observe(sum(row_counts))
        return self._rows_session.outputs(inputs)

    def fill_towers(self, request: EncodedRequest) -> None:
        """Cache the towers of a request's candidates, before any traffic."""
        if self.towers:
            for indices in self._limits.groups(request.list_lengths(), request.num_rows, request.num_rows, slate=True):
                self.towers.fill(request.candidate_inputs(indices))

    def close(self) -> None:
        """Free the sessions and the towers, even if a failed request's traceback still refers to the engine. Blocks."""
        self.towers = None
        del self._rows_session, self._slate_session, self._tower_split


class _Examples:
    """Inputs of any size to warm and time the graphs with, from one of the bundle's golden requests."""

    def __init__(self, bundle: Bundle) -> None:
        self._context, self.candidates = bundle.encode(bundle.golden[-1])
        widths = {name: ids.shape[1] for name, ids in (self._context | self.candidates).items()}
        self.max_rows = max(1, bundle.batch_limits.rows_that_fit(widths))

    def tiled_candidates(self, row_count: int) -> Inputs:
        return {name: np.resize(ids, (row_count, ids.shape[1])) for name, ids in self.candidates.items()}

    def slate(self, row_count: int) -> Inputs:
        return self._context | self.tiled_candidates(row_count)

    def batch(self, row_count: int) -> Inputs:
        return repeat_context(self._context, row_count) | self.tiled_candidates(row_count)
