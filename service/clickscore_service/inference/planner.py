"""How a request is to run, and for how long, from the costs that were measured when its version was loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np

from clickscore.runtime.batch_limits import BatchLimits
from clickscore.runtime.session import Tensors
from clickscore_service.features.encoded import EncodedRequest, RowIndex

# The longest that one run should take. More spreads a run's fixed cost thinner, and keeps other requests waiting.
TIME_SLICE_SECONDS = 0.004

# Bounds on a slice. Larger is cheaper for each row, and takes more memory and more of others' time.
_MIN_SLICE_ROWS, _MAX_SLICE_ROWS = 32, 512
_MIN_WORK_PER_FIXED_COST = 12  # more wastes less of a slow graph's time, in slices that are longer still

# More of either makes a measurement steadier, and a version slower to load.
_TIMED_ROWS, _TIMED_RUNS = 64, 3


@dataclass(frozen=True)
class RunCost:
    """The seconds that a run of one graph takes on this machine, as a linear function of its rows."""

    fixed: float
    per_row: float

    @classmethod
    def measure(
        cls, run: Callable[[Tensors], object], inputs_of: Callable[[int], Tensors], clock: Callable[[], float]
    ) -> "RunCost":
        """Time `run` on the inputs that `inputs_of` gives for a number of rows."""
        one, many = (best_seconds(run, inputs_of(row_count), clock) for row_count in (1, _TIMED_ROWS))
        return cls(one, max((many - one) / (_TIMED_ROWS - 1), 1e-7))

    def seconds(self, row_count: int) -> float:
        return self.fixed + row_count * self.per_row

    @property
    def slice_rows(self) -> int:
        """As many rows as fit a time slice, but enough that the fixed cost is spread thin."""
        seconds = max(TIME_SLICE_SECONDS - self.fixed, _MIN_WORK_PER_FIXED_COST * self.fixed)
        return int(np.clip(seconds / self.per_row, _MIN_SLICE_ROWS, _MAX_SLICE_ROWS))


def best_seconds(run: Callable[[Tensors], object], inputs: Tensors, clock: Callable[[], float]) -> float:
    """The time of the quickest of a few runs."""
    times = []
    for _ in range(_TIMED_RUNS):
        started = clock()
        run(inputs)
        times.append(clock() - started)
    return min(times)


class Slice(NamedTuple):
    """The part of a large request that one run takes."""

    indices: RowIndex
    seconds: float


@dataclass(slots=True)
class RunPlan:
    """How one request runs: in a shared batch, in a run of its own, or in slices."""

    seconds: float  # expected, in all
    max_batch_rows: int = 0  # of a batch that it may share, or 0 if it runs alone
    slices: Iterator[Slice] | None = None  # unless one run takes it whole


@dataclass
class RunPlanner:
    """Plans one version's requests: by their rows at first, and by their lists' cells once those are known.

    A request of up to `max_batched_request` rows shares a batch of up to `max_batch_rows`. A larger one runs in slices
    of up to `slice_rows`. Long lists make both smaller. Without `has_slate`, slices run on the rows graph too.
    """

    limits: BatchLimits
    has_slate: bool
    max_batched_request: int
    max_batch_rows: int
    slice_rows: int
    rows_cost: RunCost
    slate_cost: RunCost
    seconds_per_cell: float
    _batch_rows_by_length: dict[int, int] = field(default_factory=dict)

    def plan_by_rows(self, row_count: int) -> RunPlan:
        """The plan if lists cost nothing, which is all that is known before the look-up."""
        if row_count <= self.max_batched_request:
            return RunPlan(self.rows_cost.seconds(row_count), self.max_batch_rows)
        slices = self._consecutive_slices(row_count) if row_count > self.slice_rows else None
        return RunPlan(self.slate_cost.seconds(row_count), 0, slices)

    def plan_by_cells(self, request: EncodedRequest) -> RunPlan:
        """The plan of an encoded request that has lists."""
        row_count, limits = request.num_rows, self.limits
        if row_count <= self.max_batched_request:
            batch_rows = self._batch_rows_for(max(request.list_widths.values()))
            if row_count <= batch_rows:
                cells = row_count * limits.cells(request.list_widths)[1]
                return RunPlan(self.rows_cost.seconds(row_count) + cells * self.seconds_per_cell, batch_rows)
        per_run, per_row = limits.cells(request.list_widths, self.has_slate)
        if per_run + row_count * per_row <= limits.max_cells and row_count <= self.slice_rows:
            return RunPlan(self._seconds(row_count, per_run + row_count * per_row))
        lengths = request.list_lengths()
        limits.check(lengths)
        cells = np.broadcast_to(limits.cells(lengths, self.has_slate)[1], row_count)
        runs = min(row_count, ceil(max(row_count / self.slice_rows, cells.sum() / limits.max_cells)))
        slices = (
            Slice(indices, self._seconds(len(indices), per_run + int(cells[indices].sum())))
            for indices in limits.groups(lengths, row_count, self.slice_rows, self.has_slate)
        )
        return RunPlan(
            self._seconds(row_count, runs * per_run + int(cells.sum())), 0, slices if row_count > 1 else None
        )

    def _seconds(self, row_count: int, cells: int) -> float:
        return self.slate_cost.seconds(row_count) + cells * self.seconds_per_cell

    def _consecutive_slices(self, row_count: int) -> Iterator[Slice]:
        for start in range(0, row_count, self.slice_rows):
            end = min(start + self.slice_rows, row_count)
            yield Slice(slice(start, end), self.slate_cost.seconds(end - start))

    def _batch_rows_for(self, longest: int) -> int:
        """The rows that fit if every list is `longest`: others in the batch may be that long in another list."""
        if longest not in self._batch_rows_by_length:
            fitting = self.limits.rows_that_fit(self.limits.widths(longest))
            self._batch_rows_by_length[longest] = min(fitting, self.max_batch_rows)
        return self._batch_rows_by_length[longest]
