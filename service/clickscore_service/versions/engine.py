"""One version's graphs, warmed, with what a run of each costs on this machine."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter, thread_time

import numpy as np

from clickscore.bundles.bundle import Bundle, repeated
from clickscore.bundles.padded import SIZES
from clickscore.bundles.runtime import Hardware, Logits, Tensors
from clickscore.encoding.encoder import Inputs, stacked
from clickscore_service import metrics
from clickscore_service.features.lookup import Encoded
from clickscore_service.versions.costs import timed
from clickscore_service.versions.towers import TowerCache

_FEW_CANDIDATES = 4  # on a CPU, a request with more is quicker on the slate graph
_MOST_BATCHED_ROWS = 128  # on a CPU, a larger batch is no quicker and takes tens of megabytes


class Engine:
    """A request of up to `most_batched` rows shares a batch; a larger one runs in slices of `slice_rows`."""

    def __init__(self, bundle: Bundle, hardware: Hardware, tower_bytes: int) -> None:
        self._rows, self._slate = bundle.rows, bundle.slate
        self._batch_sizes = {graph: metrics.batch_rows.labels(graph) for graph in ("rows", "slate")}
        # A thread's own CPU time is not stretched by the traffic that the old version is serving meanwhile.
        cost_of = partial(timed, clock=thread_time if hardware.threads == 1 and not hardware.cuda else perf_counter)
        context, candidates = bundle.encode(bundle.golden[-1])

        def tiled(rows: int) -> Inputs:
            return {name: np.resize(block, (rows, block.shape[1])) for name, block in candidates.items()}

        self._rows_cost = cost_of(self._rows.logits, lambda rows: repeated(context, rows) | tiled(rows))
        if self._slate is None:
            self._slate_cost = self._rows_cost
            self.most_batched = self.batch_rows = self.slice_rows = SIZES[-1]
            for size in SIZES * 3:  # a CUDA graph is captured on the third run
                self._rows.logits(repeated(context, size) | tiled(size))
        else:
            self._slate_cost = cost_of(self._slate.logits, lambda rows: context | tiled(rows))
            self.most_batched = _FEW_CANDIDATES
            self.batch_rows = min(self._rows_cost.rows_per_turn, _MOST_BATCHED_ROWS)
            self.slice_rows = self._slate_cost.rows_per_turn
            self._rows.logits(repeated(context, self.batch_rows) | tiled(self.batch_rows))  # sets memory aside
            self._slate.logits(context | tiled(self.slice_rows))
        self.needs_one_thread = self._slate is None
        self._halves, self.towers = bundle.halves, None
        if bundle.halves and tower_bytes:
            tower, head = bundle.halves

            def with_towers(rows: int) -> Tensors:
                return context | tiled(rows) | tower.outputs(tiled(rows))

            head_cost = cost_of(head.logits, with_towers)
            head.logits(with_towers(self.slice_rows))
            self.towers = TowerCache(tower, candidates, tower_bytes, self._slate_cost.per_row - head_cost.per_row)

    @property
    def graphs(self) -> list[object]:
        return [self._rows, self._slate, *(self._halves or ())]

    def seconds(self, rows: int) -> float:
        return (self._rows_cost if rows <= self.most_batched else self._slate_cost).seconds(rows)

    def run_slice(self, request: Encoded, start: int) -> Logits:
        candidates, rows = request.candidates, min(request.rows - start, self.slice_rows)
        if rows < request.rows:
            candidates = {name: block[start : start + rows] for name, block in candidates.items()}
        if self._slate is None:
            return self.run_batch([Encoded(request.context, candidates, rows, None)])
        self._batch_sizes["slate"].tally(rows)
        if self._halves and self.towers and (towers := self.towers.towers(candidates)):
            return self._halves.head.logits(request.context | candidates | towers)
        return self._slate.logits(request.context | candidates)

    def run_batch(self, requests: Sequence[Encoded]) -> Logits:
        """Their logits, end to end."""
        contexts, sizes = stacked([each.context for each in requests]), [each.rows for each in requests]
        if len(sizes) < sum(sizes):
            contexts = {name: block.repeat(sizes, axis=0) for name, block in contexts.items()}
        self._batch_sizes["rows"].tally(sum(sizes))
        return self._rows.logits(contexts | stacked([each.candidates for each in requests]))
