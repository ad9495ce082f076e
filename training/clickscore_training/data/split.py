"""Decides which of a log's rows train, which validate, and which are left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from clickscore.config import seconds
from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore.tables.reader import TableFile
from clickscore.values.dates import ambiguous_date_columns
from clickscore.values.times import SECOND, Times, read_times

Split = Literal["train", "valid", "test"]

# The share of `data.train` that validates when there is no `data.valid`. More gives steadier figures, and less leaves
# more rows to train on.
VALID_SHARE = 0.1
# Times of each chunk that a sketch keeps. More puts the cut nearer to `VALID_SHARE`, and takes more memory.
_TIMES_KEPT_PER_CHUNK = 4096
MAX_TIME = int(np.iinfo(np.int64).max)  # stands for no bound


@dataclass(frozen=True)
class SplitRule:
    """Assigns a row to a split by its file, its time and its hash-based random draw. Bounds are inclusive."""

    cuts_valid: bool  # whether the validation rows are taken from `data.train`
    train_from: int = -MAX_TIME  # these two bound the rows of `data.train`, by `window` and `label_delay`
    train_until: int = MAX_TIME
    held_out_until: int = MAX_TIME  # bounds the rows of `data.valid` and `data.test`, by `label_delay`
    valid_from: int | None = None  # set when the validation rows are the end of the log, and not a random share
    # The last times whose conversions have arrived, by `conversion_delay`: in `data.train`, and in the other files.
    mature_until: int = MAX_TIME
    held_out_mature_until: int = MAX_TIME

    def is_mature(self, split: Split, times: Times) -> NDArray[np.bool_]:
        """Whether each of a split's rows is old enough for its conversion to have arrived."""
        is_from_train = split == "train" or (split == "valid" and self.cuts_valid)
        return times <= (self.mature_until if is_from_train else self.held_out_mature_until)

    def assign(self, source: Split, times: Times, draws: NDArray[np.float64]) -> dict[Split, NDArray[np.bool_]]:
        """A mask for each split that rows from the files of `source` can go to. A row in no mask is left out."""
        if source != "train":
            return {source: times <= self.held_out_until}
        is_used = (times >= self.train_from) & (times <= self.train_until)
        if not self.cuts_valid:
            return {"train": is_used}
        is_valid = draws < VALID_SHARE if self.valid_from is None else times >= self.valid_from
        return {"train": is_used & ~is_valid, "valid": is_used & is_valid}


def choose_split_rule(
    data: DataConfig, time_format: str | None, files: Mapping[Split, Sequence[TableFile]]
) -> SplitRule:
    """Work out a log's split rule, reading its time column if the rule depends on it.

    `label_delay` and `conversion_delay` count back from the log's last row, and `window` from where the first leaves
    it. For `data.train` that is its own last row, since it may have been exported before the other files.
    """
    cuts_valid = "valid" not in files
    if not data.time or not (cuts_valid or data.window or data.label_delay or data.conversion_delay):
        return SplitRule(cuts_valid)
    times, counts = _sketch_times(files["train"], data.time, time_format)
    if not len(times):
        return SplitRule(cuts_valid)
    delay, conversion_delay = (
        round(seconds(duration or "0s") * SECOND) for duration in (data.label_delay, data.conversion_delay)
    )
    end = held_out_end = int(times[-1])
    until = end - delay
    start = until - round(seconds(data.window) * SECOND) + 1 if data.window else -MAX_TIME
    if until < times[0]:
        raise InputError(f"label_delay {data.label_delay} leaves no rows: the log is shorter than that")
    if delay or conversion_delay:
        held_out = [file for split in files if split != "train" for file in files[split]]
        held_out_end = int(_sketch_times(held_out, data.time, time_format)[0].max(initial=end))
    held_out_until = held_out_end - delay if delay else MAX_TIME
    mature_until = [last - conversion_delay if conversion_delay else MAX_TIME for last in (end, held_out_end)]
    valid_from = None
    if cuts_valid:
        if data.window:  # a short window in a long log needs a sketch of its own
            times, counts = _sketch_times(files["train"], data.time, time_format, start, until)
        valid_from = _first_valid_time(times[times <= until], counts[times <= until], data.time)
    return SplitRule(cuts_valid, start, until, held_out_until, valid_from, *mature_until)


def _sketch_times(
    files: Iterable[TableFile], column: str, time_format: str | None, start: int = -MAX_TIME, until: int = MAX_TIME
) -> tuple[Times, NDArray[np.float64]]:
    """A quantile sketch of the times from `start` to `until`.

    Returns ascending distinct times, the first and the last among them, and about how many rows each stands for.
    """
    kept, counts = [np.empty(0, np.int64)], [np.empty(0)]
    for file in files:
        for chunk in file.chunks([column], ambiguous_date_columns([(column, time_format)])):
            times = np.sort(read_times(chunk, column, time_format))
            times = times[(times >= start) & (times <= until)]
            ranks = np.linspace(0, len(times) - 1, min(len(times), _TIMES_KEPT_PER_CHUNK)).round()
            kept.append(times[ranks.astype(int)])
            counts.append(np.diff(ranks, prepend=-1))
    distinct, inverse = np.unique(np.concatenate(kept), return_inverse=True)
    return distinct, np.bincount(inverse, np.concatenate(counts)).astype(np.float64)


def _first_valid_time(times: Times, counts: NDArray[np.float64], column: str) -> int:
    """The time of a sketch from which the rest of the rows come nearest to `VALID_SHARE` of them all.

    Rows with the same time stay together, and those with the first time always train.
    """
    if len(times) < 2:
        raise InputError(f"the rows to use all have the same '{column}', so none are the latest; set data.valid")
    remaining_shares = counts[::-1].cumsum()[::-1] / counts.sum()
    return int(times[1 + np.abs(remaining_shares[1:] - VALID_SHARE).argmin()])
