"""Finds the validation and test rows that earlier versions did not learn from. Only those may give a metric."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore.values.times import Times
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.conversion_split import MIN_TO_VALIDATE, rarer_outcome_count, read_validating_clicks
from clickscore_training.data.learned_rows import Format1Rows, RowSample, TimeCutoff, row_hashes
from clickscore_training.data.shards import Labels, labels_digest
from clickscore_training.data.split import MAX_TIME, Split
from clickscore_training.export.restore import RestoredModel

Mask = NDArray[np.bool_]

# Clicks, and non-clicks, left to validate on. With fewer, noise chooses the epoch; more refuses more warm starts.
_MIN_ROWS_PER_CLASS = 50


@dataclass(frozen=True)
class UnlearnedRows:
    """The rows of a split that neither a version nor its ancestors learned from."""

    rows: Mask  # over the whole split: true where the row is new to the version
    clicks: Mask  # the whole split's labels

    @property
    def is_enough(self) -> bool:
        """Whether there are enough of these rows to choose an epoch by."""
        return bool(self.rows.all() or np.bincount(self.clicks[self.rows], minlength=2).min() >= _MIN_ROWS_PER_CLASS)


def hold_out_unlearned(ancestor: RestoredModel, log: ClickLog) -> ClickLog | None:
    """Returns the log with only those rows held out that are new to `ancestor`.

    Returns None if too few validation rows, or conversions to validate on, would be left.
    """
    whole = log
    for split in log.held_out_splits:
        if unlearned := unlearned_rows(log, ancestor, split):
            if split == "valid" and not unlearned.is_enough:
                return None
            kept = int(unlearned.rows.sum())
            say(f"{split}: using the {kept:,} of {len(unlearned.rows):,} rows that are new to {ancestor.description}")
            log = log.narrow_split(split, unlearned.rows)
    until = conversions_learned_until(log, ancestor)
    if log.data.conversion and (log is not whole or until > -MAX_TIME):
        log = log.with_conversions_learned(until)
        if rarer_outcome_count(read_validating_clicks(log)[0]) < MIN_TO_VALIDATE:
            return None
    return log


def conversions_learned_until(log: ClickLog, version: RestoredModel) -> int:
    """Returns the time in the log after which the version and its ancestors learned no row's conversion."""
    return version.provenance.learned_rows.last_conversion_time(log.data.time, log.time_format)


def has_learned_held_out_rows(log: ClickLog, version: RestoredModel) -> bool:
    """Returns whether the version has learned from a held-out row, or from a training row's held-out conversion."""
    if any(unlearned_rows(log, version, split) for split in log.held_out_splits):
        return True
    until = conversions_learned_until(log, version)
    if not log.data.conversion_delay or until == -MAX_TIME:
        return False
    clicks, num_training_rows = read_validating_clicks(log)
    return bool((clicks.times[:num_training_rows] <= until).any())


def unlearned_rows(log: ClickLog, version: RestoredModel, split: Split) -> UnlearnedRows | None:
    """Returns the rows of the split that are new to the version and its ancestors, or None if all of them are."""
    try:
        return _unlearned_rows(log, version, split, by_samples=True)
    except InputError:  # the log no longer has the columns that were sampled, as they were then
        return _unlearned_rows(log, version, split, by_samples=False)


def _unlearned_rows(log: ClickLog, version: RestoredModel, split: Split, by_samples: bool) -> UnlearnedRows | None:
    """A row is new if it is later than all learned rows, or if every record of learned rows rules it out.

    Those records are samples of row hashes, which are usable only if `by_samples`, and what ancestors of format 1 say
    of their held-out rows.
    """
    learned = version.provenance.learned_rows
    valid_from = log.split_rule.valid_from if split == "valid" else None

    def is_after(until: TimeCutoff | None, times: Times) -> Mask:
        return until.is_before(times, log.data.time, log.time_format) if until else np.zeros(len(times), bool)

    if valid_from is not None and is_after(learned.until, np.array([valid_from]))[0]:
        return None
    # Where the version's times compare with this log's, the log's own past was there to be learned, whatever has
    # changed in it since. So samples cannot clear validation rows that were cut from its end.
    if valid_from is not None and is_after(learned.until, np.array([np.iinfo(np.int64).max]))[0]:
        by_samples = False
    samples = learned.samples if by_samples else {}
    labels, files = [], []
    hashes = {columns: list[NDArray[np.uint64]]() for columns in samples}
    for rows in log.read([split], extra_columns=[name for columns in samples for name, _, _ in columns]):
        labels.append(rows.labels)
        files.append(np.full(len(rows.chunk), hash(rows.chunk.source)))
        for columns, chunk_hashes in hashes.items():
            chunk_hashes.append(row_hashes(rows.chunk, columns, {}))
    if not labels:
        return None
    all_labels = Labels.concat(labels)
    is_new = is_after(learned.until, all_labels.times)
    in_doubt = np.flatnonzero(~is_new)
    file_of_row = np.concatenate(files)
    is_cleared = np.full(len(is_new), by_samples)
    for columns, chunk_hashes in hashes.items():
        is_cleared[in_doubt] &= _is_new_by_file(
            samples[columns], np.concatenate(chunk_hashes)[in_doubt], file_of_row[in_doubt]
        )
    if not learned.samples:
        is_cleared[:] = True
    for ancestor in learned.unsampled:
        is_cleared &= is_after(ancestor.until, all_labels.times) | _was_held_out(ancestor, all_labels, split)
    is_new |= is_cleared
    return None if is_new.all() else UnlearnedRows(is_new, all_labels.clicks)


def _is_new_by_file(sample: RowSample, hashes: NDArray[np.uint64], files: NDArray[np.int64]) -> Mask:
    """Returns whether the sample shows each row to be new.

    A file's rows are tested together, and so are those of all the files that are too small to test alone.
    """
    is_new = np.zeros(len(hashes), bool)
    order = np.argsort(files, kind="stable")
    groups: Sequence[NDArray[np.intp]] = np.split(order, 1 + np.flatnonzero(np.diff(files[order])))
    small = [indices for indices in groups if not sample.can_decide(hashes[indices])]
    for indices in [*groups, *([np.concatenate(small)] if small else [])]:
        is_new[indices] = sample.excludes(hashes[indices])
    return is_new


def _was_held_out(ancestor: Format1Rows, labels: Labels, split: Split) -> bool:
    """Returns whether an ancestor of format 1 held out these same rows.

    If its validation labels come first here, rows are held out as they were then. Test rows have only their count to go
    by.
    """
    if split == "test":
        return ancestor.test_rows == len(labels.clicks)
    return labels_digest(labels.take(slice(ancestor.valid_rows))) == ancestor.valid_digest
