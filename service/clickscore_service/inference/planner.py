"""How a request is to run, and for how long: by its rows, and by its lists' cells once they are known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from clickscore.runtime.batch_limits import BatchLimits
from clickscore.runtime.session import Tensors
from clickscore_service.features.encoded import EncodedRequest, RowIndex

TIME_SLICE_SECONDS = 0.004  # the longest that one run should keep others waiting

_TIMED_ROWS, _MOST_CPU_ROWS = 64, 512


@dataclass(frozen=True)
class RunCost:
    fixed: float
    per_row: float

    def seconds(self, rows: int) -> float:
        return self.fixed + rows * self.per_row

    @property
    def rows_per_turn(self) -> int:
        """As many as fit a turn, but enough that the fixed cost is spread thin."""
        return int(np.clip(max(TIME_SLICE_SECONDS - self.fixed, 12 * self.fixed) / self.per_row, 32, _MOST_CPU_ROWS))


def quickest(run: Callable[[Tensors], object], inputs: Tensors, clock: Callable[[], float]) -> float:
    """The seconds of the quickest of three runs."""
    times = []
    for _ in range(3):
        started = clock()
        run(inputs)
        times.append(clock() - started)
    return min(times)


def timed(run: Callable[[Tensors], object], inputs_of: Callable[[int], Tensors], clock: Callable[[], float]) -> RunCost:
    one, many = (quickest(run, inputs_of(rows), clock) for rows in (1, _TIMED_ROWS))
    return RunCost(one, max((many - one) / (_TIMED_ROWS - 1), 1e-7))


Slice = tuple[RowIndex, float]  # the rows of one run, and its seconds


@dataclass(slots=True)
class RunPlan:
    seconds: float
    batch_rows: int = 0  # the most rows of a batch that it may share, or 0 if it runs alone
    slices: Iterator[Slice] | None = None  # unless one run takes it whole


@dataclass
class RunPlanner:
    """A request of up to `most_batched` rows shares a batch; a larger one runs in slices of up to `slice_rows`.

    Long lists make both smaller. Without `has_slate`, slices run on the rows graph too.
    """

    batching: BatchLimits
    has_slate: bool
    most_batched: int
    batch_rows: int
    slice_rows: int
    rows_cost: RunCost
    slate_cost: RunCost
    seconds_per_cell: float
    _batch_rows_by_length: dict[int, int] = field(default_factory=dict)

    def by_rows(self, rows: int) -> RunPlan:
        """The plan if lists cost nothing, which is all that is known before the look-up."""
        if rows <= self.most_batched:
            return RunPlan(self.rows_cost.seconds(rows), self.batch_rows)
        return RunPlan(self.slate_cost.seconds(rows), 0, self._in_order(rows) if rows > self.slice_rows else None)

    def by_cells(self, request: EncodedRequest) -> RunPlan:
        """The plan of a request that has lists."""
        rows, batching = request.rows, self.batching
        if rows <= self.most_batched and rows <= (batch_rows := self._batch_rows(max(request.widths.values()))):
            cells = rows * batching.cells(request.widths)[1]
            return RunPlan(self.rows_cost.seconds(rows) + cells * self.seconds_per_cell, batch_rows)
        once, per_row = batching.cells(request.widths, self.has_slate)
        if once + rows * per_row <= batching.most_cells and rows <= self.slice_rows:
            return RunPlan(self._seconds(rows, once + rows * per_row))
        lengths = request.lengths()
        batching.check(lengths)
        cells = np.broadcast_to(batching.cells(lengths, self.has_slate)[1], rows)
        runs = min(rows, ceil(max(rows / self.slice_rows, cells.sum() / batching.most_cells)))
        groups = batching.groups(lengths, rows, self.slice_rows, self.has_slate)
        slices = ((own, self._seconds(len(own), once + int(cells[own].sum()))) for own in groups)
        return RunPlan(self._seconds(rows, runs * once + int(cells.sum())), 0, slices if rows > 1 else None)

    def _seconds(self, rows: int, cells: int) -> float:
        return self.slate_cost.seconds(rows) + cells * self.seconds_per_cell

    def _in_order(self, rows: int) -> Iterator[Slice]:
        for start in range(0, rows, self.slice_rows):
            yield slice(start, start + self.slice_rows), self.slate_cost.seconds(min(self.slice_rows, rows - start))

    def _batch_rows(self, longest: int) -> int:
        """The rows that fit if every list is `longest`: others in the batch may be that long in another list."""
        if longest not in self._batch_rows_by_length:
            fitting = self.batching.rows_that_fit(self.batching.widths(longest))
            self._batch_rows_by_length[longest] = min(fitting, self.batch_rows)
        return self._batch_rows_by_length[longest]
