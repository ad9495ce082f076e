"""The validation and test rows that earlier versions did not learn from. No figure may come from any others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.values.times import Times
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.learned_rows import RowSample, Unsampled, Until, row_hashes
from clickscore_training.data.shards import Labels, labels_digest
from clickscore_training.data.split import Split
from clickscore_training.export.restore import RestoredModel

Mask = NDArray[np.bool_]

_MIN_OF_EACH_CLASS = 50  # with fewer clicks, or non-clicks, noise would choose the epoch


@dataclass(frozen=True)
class Unlearned:
    """Some of a split's rows."""

    rows: Mask
    clicks: Mask  # of all the split's rows

    @property
    def suffice(self) -> bool:
        return bool(self.rows.all() or np.bincount(self.clicks[self.rows], minlength=2).min() >= _MIN_OF_EACH_CLASS)


def unlearned_rows(log: ClickLog, version: RestoredModel, split: Split) -> Unlearned | None:
    """None if neither the version nor an ancestor learned from any row of the split."""
    try:
        return _unlearned_rows(log, version, split, by_samples=True)
    except InputError:  # the log no longer has the columns that were sampled, as they were then
        return _unlearned_rows(log, version, split, by_samples=False)


def _unlearned_rows(log: ClickLog, version: RestoredModel, split: Split, by_samples: bool) -> Unlearned | None:
    learned, valid_from = version.provenance.learned_rows, log.selection.valid_from if split == "valid" else None

    def is_after(until: Until | None, times: Times) -> Mask:
        return until.is_before(times, log.data.time, log.time_format) if until else np.zeros(len(times), bool)

    if valid_from is not None and is_after(learned.until, np.array([valid_from]))[0]:
        return None
    # The log's own past was there to be learned, whatever has changed in it since.
    by_samples &= valid_from is None or not is_after(learned.until, np.array([np.iinfo(np.int64).max]))[0]
    samples = learned.samples if by_samples else {}
    labels, files, hashes = [], [], {columns: list[NDArray[np.uint64]]() for columns in samples}
    for rows in log.read([split], also=[name for columns in samples for name, _, _ in columns]):
        labels.append(rows.labels)
        files.append(np.full(len(rows.chunk), hash(rows.chunk.source)))
        for columns, own in hashes.items():
            own.append(row_hashes(rows.chunk, columns, {}))
    if not labels:
        return None
    whole = Labels(*map(np.concatenate, zip(*labels, strict=True)))
    is_new = is_after(learned.until, whole.times)
    in_doubt, parts, passes = np.flatnonzero(~is_new), np.concatenate(files), np.full(len(is_new), by_samples)
    for columns, own in hashes.items():
        passes[in_doubt] &= _by_file(samples[columns], np.concatenate(own)[in_doubt], parts[in_doubt])
    passes |= not learned.samples
    for ancestor in learned.unsampled:
        passes &= is_after(ancestor.until, whole.times) | _was_held_out(ancestor, whole, split)
    is_new |= passes
    return None if is_new.all() else Unlearned(is_new, whole.clicks)


def _by_file(sample: RowSample, hashes: NDArray[np.uint64], files: NDArray[np.int64]) -> Mask:
    """A file's rows are judged together, and so are those of all the files that are too small to judge."""
    is_new, order = np.zeros(len(hashes), bool), np.argsort(files, kind="stable")
    groups: Sequence[NDArray[np.intp]] = np.split(order, 1 + np.flatnonzero(np.diff(files[order])))
    small = [rows for rows in groups if not sample.can_judge(hashes[rows])]
    for rows in [*groups, *([np.concatenate(small)] if small else [])]:
        is_new[rows] = sample.excludes(hashes[rows])
    return is_new


def _was_held_out(ancestor: Unsampled, labels: Labels, split: Split) -> bool:
    """If its validation labels come first here, rows are held out as they were then."""
    if split == "test":
        return ancestor.test_rows == len(labels.clicks)
    return labels_digest(column[: ancestor.valid_rows] for column in labels) == ancestor.valid_digest
