"""One version's graphs, warmed, with what a run of each costs on this machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, thread_time

import numpy as np

from clickscore.bundles.bundle import Bundle, repeated
from clickscore.bundles.runtime import Logits
from clickscore.encoding.encoder import Inputs, stacked
from clickscore_service import metrics
from clickscore_service.features.lookup import Encoded

MOST_BATCHED_CANDIDATES = 4  # a request with more runs on the slate graph
TURN_SECONDS = 0.004  # the longest that one run should keep others waiting

_TIMED_ROWS = 64


@dataclass(frozen=True)
class Cost:
    fixed: float
    per_row: float

    def seconds(self, rows: int) -> float:
        return self.fixed + rows * self.per_row

    @property
    def rows_per_turn(self) -> int:
        """As many as fit a turn, but enough that the fixed cost is spread thin."""
        return int(np.clip(max(TURN_SECONDS - self.fixed, 8 * self.fixed) / self.per_row, 32, 512))


class Engine:
    def __init__(self, bundle: Bundle, on_one_thread: bool) -> None:
        self._rows, self._slate = bundle.rows, bundle.slate
        self._batch_sizes = {graph: metrics.batch_rows.labels(graph) for graph in ("rows", "slate")}
        # A thread's own CPU time is not stretched by the traffic that the old version is serving meanwhile.
        self._clock = thread_time if on_one_thread else perf_counter
        context, candidates = bundle.encode(bundle.golden[-1])

        def tiled(rows: int) -> Inputs:
            return {name: np.resize(block, (rows, block.shape[1])) for name, block in candidates.items()}

        self.rows_cost = self._warm(self._rows.logits, lambda rows: repeated(context, rows) | tiled(rows))
        self.slate_cost = self._warm(self._slate.logits, lambda rows: context | tiled(rows))
        self.batch_rows, self.slice_rows = self.rows_cost.rows_per_turn, self.slate_cost.rows_per_turn

    def _warm(self, run: Callable[[Inputs], Logits], inputs_of: Callable[[int], Inputs]) -> Cost:
        def quickest(rows: int) -> float:
            inputs, times = inputs_of(rows), []
            for _ in range(3):
                started = self._clock()
                run(inputs)
                times.append(self._clock() - started)
            return min(times)

        one, many = quickest(1), quickest(_TIMED_ROWS)
        cost = Cost(one, max((many - one) / (_TIMED_ROWS - 1), 1e-7))
        run(inputs_of(cost.rows_per_turn))  # the largest run, so that its memory is set aside now
        return cost

    def seconds(self, rows: int) -> float:
        return (self.rows_cost if rows <= MOST_BATCHED_CANDIDATES else self.slate_cost).seconds(rows)

    def run_slate(self, request: Encoded, start: int) -> Logits:
        """One slice of a request's candidates."""
        candidates = request.candidates
        if request.rows > self.slice_rows:
            candidates = {name: block[start : start + self.slice_rows] for name, block in candidates.items()}
        logits = self._slate.logits(request.context | candidates)
        self._batch_sizes["slate"].observe(len(logits))
        return logits

    def run_batch(self, requests: Sequence[Encoded]) -> Logits:
        """Small requests together; their logits end to end."""
        logits = self._rows.logits(stacked([repeated(each.context, each.rows) | each.candidates for each in requests]))
        self._batch_sizes["rows"].observe(len(logits))
        return logits
