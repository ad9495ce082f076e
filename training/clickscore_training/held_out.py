"""The validation and test rows that earlier versions did not learn from. No figure may come from any others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore_training.dataset.learned_rows import RowSample, row_hashes
from clickscore_training.dataset.log import Log
from clickscore_training.dataset.selection import Split
from clickscore_training.dataset.shards import Labels, labels_digest
from clickscore_training.packing.restore import Restored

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


def unlearned_rows(log: Log, version: Restored, split: Split) -> Unlearned | None:
    """None if neither the version nor an ancestor learned from any row of the split."""
    try:
        return _unlearned_rows(log, version, split, by_samples=True)
    except InputError:  # the log no longer has the columns that were sampled, as they were then
        return _unlearned_rows(log, version, split, by_samples=False)


def _unlearned_rows(log: Log, version: Restored, split: Split, by_samples: bool) -> Unlearned | None:
    learned, valid_from = version.provenance.learned_rows, log.selection.valid_from if split == "valid" else None
    until = learned.until if log.data.time else None
    if until is not None and valid_from is not None and valid_from > until:
        return None
    # The log's own past was there to be learned, whatever has changed in it since.
    samples = learned.samples if by_samples and (until is None or valid_from is None) else {}
    labels, files, hashes = [], [], {columns: list[NDArray[np.uint64]]() for columns in samples}
    for rows in log.read([split], also=[name for columns in samples for name, _, _ in columns]):
        labels.append(rows.labels)
        files.append(np.full(len(rows.chunk), hash(rows.chunk.source)))
        for columns, own in hashes.items():
            own.append(row_hashes(rows.chunk, columns, {}))
    if not labels:
        return None
    whole = Labels(*map(np.concatenate, zip(*labels, strict=True)))
    is_new = whole.times > until if until is not None else np.zeros(len(whole.times), bool)
    if samples:
        in_doubt, parts = np.flatnonzero(~is_new), np.concatenate(files)
        is_new[in_doubt] = np.all(
            [
                _by_file(samples[columns], np.concatenate(own)[in_doubt], parts[in_doubt])
                for columns, own in hashes.items()
            ],
            axis=0,
        )
    elif not learned.samples:
        is_new |= _was_held_out(version.manifest.metrics, whole, split)
    return None if is_new.all() else Unlearned(is_new, whole.clicks)


def _by_file(sample: RowSample, hashes: NDArray[np.uint64], files: NDArray[np.int64]) -> Mask:
    """A file's rows are judged together, and so are those of all the files that are too small to judge."""
    is_new, order = np.zeros(len(hashes), bool), np.argsort(files, kind="stable")
    groups: Sequence[NDArray[np.intp]] = np.split(order, 1 + np.flatnonzero(np.diff(files[order])))
    small = [rows for rows in groups if not sample.can_judge(hashes[rows])]
    for rows in [*groups, *([np.concatenate(small)] if small else [])]:
        is_new[rows] = sample.excludes(hashes[rows])
    return is_new


def _was_held_out(metrics: dict[str, Any], labels: Labels, split: Split) -> bool:
    """Format 1 kept a digest of its validation labels. If those come first here, rows are held out as they were."""
    if split == "test":
        return bool(metrics["test"]) and metrics["test"]["rows"] == len(labels.clicks)
    first = [column[: metrics["valid"]["rows"]] for column in labels]
    return not metrics["refitted"] and labels_digest(first) == metrics["valid_rows_digest"]
