"""Which rows train, which validate, and which are left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from clickscore.config import seconds
from clickscore.errors import InputError
from clickscore.tables.reader import TableFile
from clickscore.values.dates import undecided_dates
from clickscore.values.times import SECOND, Times, read_times
from clickscore_training.config import DataConfig

Split = Literal["train", "valid", "test"]
VALID_SHARE = 0.1

_NEVER = int(np.iinfo(np.int64).max)
_TIMES_KEPT_PER_CHUNK = 4096


@dataclass(frozen=True)
class SplitRule:
    """Bounds are inclusive."""

    cuts_valid: bool
    train_from: int = -_NEVER
    train_until: int = _NEVER
    held_out_until: int = _NEVER
    valid_from: int | None = None  # set when the validation rows are the end of the log

    def assign(self, source: Split, times: Times, draws: NDArray[np.float64]) -> dict[Split, NDArray[np.bool_]]:
        if source != "train":
            return {source: times <= self.held_out_until}
        used = (times >= self.train_from) & (times <= self.train_until)
        if not self.cuts_valid:
            return {"train": used}
        is_valid = draws < VALID_SHARE if self.valid_from is None else times >= self.valid_from
        return {"train": used & ~is_valid, "valid": used & is_valid}


def select(data: DataConfig, time_format: str | None, files: Mapping[Split, Sequence[TableFile]]) -> SplitRule:
    """`label_delay` counts back from the log's last row, and `window` from where that leaves it."""
    cuts_valid = "valid" not in files
    if not data.time or not (cuts_valid or data.window or data.label_delay):
        return SplitRule(cuts_valid)
    times, counts = _time_sketch(files["train"], data.time, time_format)
    if not len(times):
        return SplitRule(cuts_valid)
    delay = round(seconds(data.label_delay or "0s") * SECOND)
    until = int(times[-1]) - delay
    start = until - round(seconds(data.window) * SECOND) + 1 if data.window else -_NEVER
    if until < times[0]:
        raise InputError(f"label_delay {data.label_delay} leaves no rows: the log is shorter than that")
    held_out_until = _NEVER
    if delay:
        held_out = [file for split in files if split != "train" for file in files[split]]
        held_out_until = int(_time_sketch(held_out, data.time, time_format)[0].max(initial=times[-1])) - delay
    valid_from = None
    if cuts_valid:
        if data.window:  # a short window in a long log needs a sketch of its own
            times, counts = _time_sketch(files["train"], data.time, time_format, start, until)
        valid_from = _latest_share_from(times[times <= until], counts[times <= until], data.time)
    return SplitRule(cuts_valid, start, until, held_out_until, valid_from)


def _time_sketch(
    files: Iterable[TableFile], column: str, time_format: str | None, start: int = -_NEVER, until: int = _NEVER
) -> tuple[Times, NDArray[np.float64]]:
    """Rising times, with the first and the last, and about how many rows each stands for."""
    kept, weights = [np.empty(0, np.int64)], [np.empty(0)]
    for file in files:
        for chunk in file.chunks([column], undecided_dates([(column, time_format)])):
            times = np.sort(read_times(chunk, column, time_format))
            times = times[(times >= start) & (times <= until)]
            spread = np.linspace(0, len(times) - 1, min(len(times), _TIMES_KEPT_PER_CHUNK)).round()
            kept.append(times[spread.astype(int)])
            weights.append(np.diff(spread, prepend=-1))
    distinct, inverse = np.unique(np.concatenate(kept), return_inverse=True)
    return distinct, np.bincount(inverse, np.concatenate(weights)).astype(np.float64)


def _latest_share_from(times: Times, counts: NDArray[np.float64], column: str) -> int:
    """Rows with the same time stay together."""
    if len(times) < 2:
        raise InputError(f"the rows to use all have the same '{column}', so none are the latest; set data.valid")
    from_here_on = counts[::-1].cumsum()[::-1] / counts.sum()
    return int(times[1 + np.abs(from_here_on[1:] - VALID_SHARE).argmin()])
