"""What a run of a graph costs on this machine."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clickscore.runtime.session import Tensors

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
