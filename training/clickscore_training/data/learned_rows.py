"""Records which rows a version and its ancestors learned from, so that later runs measure it on other rows.

Times settle most cases: a row that is later than the last one learned is new. Where they cannot, a sample of the
learned rows' hashes shows whether a whole file's rows were among them. The record is stored in the bundle, and
`trainer.held_out` applies it to a later log.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.parsing import ParsedColumn
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import NOT_FOUND, Hashes, find_sorted, read_hashes, text_hash
from clickscore.values.scalars import canonical_text, read_numbers
from clickscore.values.times import Times, read_times
from clickscore_training.data.split import MAX_TIME
from clickscore_training.data.splitmix import mix_bits

# A column that goes into a row's hash: its name, how it is parsed, and its format if it is a time.
HashedColumn = tuple[str, Literal["category", "number", "time"], str | None]

# Hashes in a sample, at 256 kB in a bundle. More can decide about smaller files. It is part of the stored format,
# since a sample with fewer is taken to hold every row.
_SAMPLE_SIZE = 32_768
# Rows of a file that must fall in a full sample's range. More decides more surely, and fewer decides smaller files.
_MIN_SAMPLED = 20
# The share of learned rows that a file may hold and still count as new. More lets learned rows flatter a model's
# figures, and less discards files over a few duplicates.
_TOLERATED_SHARE = 0.02
# Allowed for sampling noise in a count of matches. More misses small overlaps, and fewer discards files by chance.
_STANDARD_ERRORS = 3
# How far validation rows may repeat training rows beyond the rate at which those repeat each other. More misses small
# overlaps, and less holds versions whose log merely became more repetitive.
_OVERLAP_MARGIN = 0.05


def row_hashes(chunk: Chunk, columns: Iterable[HashedColumn], parsed: Mapping[str, ParsedColumn]) -> Hashes:
    """One hash for each row, of its values in these columns. Columns that are in `parsed` are not parsed again."""
    total = np.zeros(len(chunk), np.uint64)
    for name, kind, time_format in columns:
        column = parsed.get(name)
        salt = np.uint64(text_hash(name))
        if kind == "category" and column:
            total += mix_bits(column.values ^ salt).take(column.codes)
        elif kind == "category":
            total += mix_bits(read_hashes(chunk, name, canonical_text) ^ salt)
        elif kind == "time":
            total += mix_bits(read_times(chunk, name, time_format).view(np.uint64) ^ salt)
        else:
            # As float32, so that a few digits more or less do not make another row. `fmin` turns every NaN into 2e38.
            numbers = column.values if column else read_numbers(chunk, name)
            total += mix_bits(np.fmin(np.clip(numbers, -1e38, 1e38), 2e38).astype(np.float32).view(np.uint32) ^ salt)
    return mix_bits(total)


@dataclass(frozen=True)
class RowSample:
    """A bottom-k sketch of a set of rows: their `_SAMPLE_SIZE` smallest distinct hashes.

    It does not depend on the rows' order. A row whose hash is in range, at or below the largest one kept, is in the
    set exactly if it is in the sample. So the rows of a file that are in range are a fair sample of that file.
    """

    hashes: Hashes  # sorted
    repeat_rate: float = 0  # the share of new rows that equal one of the set's by chance, as when columns are few

    @property
    def _max_hash(self) -> np.uint64:
        """The end of the range. A sample that is not full holds the whole set, so every hash is in range."""
        return np.uint64(self.hashes[-1] if len(self.hashes) == _SAMPLE_SIZE else 2**64 - 1)

    def plus(self, hashes: Hashes) -> Self:
        """The sample of the set with these rows added."""
        return replace(self, hashes=np.union1d(self.hashes, hashes[hashes <= self._max_hash])[:_SAMPLE_SIZE])

    def matches(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Whether each of the rows that are in range is in the set. The other rows get no entry."""
        found: NDArray[np.bool_] = find_sorted(self.hashes, hashes[hashes <= self._max_hash]) != NOT_FOUND
        return found

    def can_decide(self, hashes: Hashes) -> bool:
        """Whether enough of these rows are in range to tell if they overlap the set."""
        return len(self.hashes) < _SAMPLE_SIZE or len(self.matches(hashes)) >= _MIN_SAMPLED

    def excludes(self, hashes: Hashes) -> bool:
        """Whether these rows, taken together, are new: they match the set no more often than chance explains.

        False if they are too few to tell.
        """
        matches = self.matches(hashes)
        allowed_rate = self.repeat_rate + _TOLERATED_SHARE * (1 - self.repeat_rate)
        # The variance of a binomial count, doubled since `repeat_rate` is an estimate too.
        error = np.sqrt(2 * len(matches) * self.repeat_rate * (1 - self.repeat_rate))
        return self.can_decide(hashes) and bool(matches.sum() <= allowed_rate * len(matches) + _STANDARD_ERRORS * error)


EMPTY_SAMPLE = RowSample(np.empty(0, np.uint64))


class TimeCutoff(NamedTuple):
    """The time of the last row that a version learned from. Its fields are stored by position."""

    moment: int
    column: str
    time_format: str | None

    def is_before(self, times: Times, column: str | None, time_format: str | None) -> NDArray[np.bool_]:
        """Whether each time is later. All false for times from another column or format, which are not comparable."""
        return (times > self.moment) & ((self.column, self.time_format) == (column, time_format))


class Format1Rows(NamedTuple):
    """What a bundle of format 1, which has no sample, says of its rows. Its fields are stored by position."""

    until: TimeCutoff | None
    valid_rows: int  # how many
    valid_digest: str | None  # of its validation labels, unless it went on to learn from those rows
    test_rows: int | None  # how many


@dataclass(frozen=True)
class LearnedRows:
    """All that is known of the rows that a version learned from, itself or through a warm start or a teacher."""

    until: TimeCutoff | None  # None if some rows had no time, or had it in another column or format
    samples: Mapping[tuple[HashedColumn, ...], RowSample]  # by the columns that were hashed
    unsampled: frozenset[Format1Rows] = frozenset()  # one for each version of format 1 in the lineage
    conversions_until: int | None = None  # the time, as in `until`, of the last row that taught conversions, if any did

    def union(self, other: "LearnedRows") -> "LearnedRows":
        """The rows that either learned from. Where both sampled the same columns, this one's repeat rate stays."""
        samples = dict(self.samples)
        for columns, sample in other.samples.items():
            samples[columns] = samples[columns].plus(sample.hashes) if columns in samples else sample
        until = None
        if self.until and other.until and self.until[1:] == other.until[1:]:  # the same column and format
            until = max(self.until, other.until)
        conversions = [rows.conversions_until for rows in (self, other) if rows.conversions_until is not None]
        return LearnedRows(until, samples, self.unsampled | other.unsampled, max(conversions, default=None))

    def last_conversion_time(self, column: str | None, time_format: str | None) -> int:
        """The time in a log's column after which no row taught conversions. If times do not compare, any may have."""
        if self.conversions_until is None:
            return -MAX_TIME
        return self.conversions_until if self.until and self.until[1:] == (column, time_format) else MAX_TIME

    def as_arrays(self, name: str) -> dict[str, NDArray[np.generic]]:
        """As arrays for a safetensors file: a JSON header under `name`, and each sample's hashes under `name.INDEX`."""
        samples = [[columns, sample.repeat_rate] for columns, sample in self.samples.items()]
        header: dict[str, object] = {
            "until": self.until,
            "samples": samples,
            "unsampled": sorted(self.unsampled, key=repr),
        }
        if self.conversions_until is not None:
            header["conversions_until"] = self.conversions_until
        arrays = {f"{name}.{index}": sample.hashes for index, sample in enumerate(self.samples.values())}
        return {name: np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[np.uint64]], name: str) -> Self:
        """The inverse of `as_arrays`."""
        header = json.loads(arrays[name].tobytes())
        samples = {
            tuple(map(tuple, columns)): RowSample(arrays[f"{name}.{index}"], repeat_rate)
            for index, (columns, repeat_rate) in enumerate(header["samples"])
        }
        unsampled = frozenset(Format1Rows(until and TimeCutoff(*until), *rest) for until, *rest in header["unsampled"])
        return cls(
            header["until"] and TimeCutoff(*header["until"]), samples, unsampled, header.get("conversions_until")
        )


class RowSampler:
    """Builds one run's `LearnedRows` as the log is read. It samples training rows, and hashes all validation rows."""

    def __init__(self, columns: Iterable[HashedColumn]) -> None:
        self._columns = tuple(columns)
        self._train = EMPTY_SAMPLE
        self._train_counts = np.empty(0)  # how many training rows have each of the sample's hashes
        self._valid_hashes = np.empty(0, np.uint64)

    def add(self, chunk: Chunk, parsed: Mapping[str, ParsedColumn], is_valid: bool) -> None:
        """Take in a chunk of validation rows if `is_valid`, and otherwise of training rows."""
        hashes = row_hashes(chunk, self._columns, parsed)
        if is_valid:
            self._valid_hashes = np.concatenate([self._valid_hashes, hashes])
            return
        previous = self._train
        self._train = previous.plus(hashes)
        hashes = hashes[hashes <= self._train.hashes[-1]]
        # Move the old counts to the new sample's order, and add this chunk's. Bin 0 takes the hashes that dropped out.
        bins = 1 + find_sorted(self._train.hashes, np.concatenate([previous.hashes, hashes]))
        counts = np.concatenate([self._train_counts, np.ones(len(hashes))])
        self._train_counts = np.bincount(bins, counts)[1:].astype(np.float64)

    @property
    def _train_repeat_rate(self) -> float:
        """The share of training rows that equal another training row."""
        return float(self._train_counts[self._train_counts > 1].sum() / self._train_counts.sum())

    def overlap(self) -> float:
        """The share of validation rows that are training rows too, or 0 unless that is clearly more than chance."""
        sample = replace(self._train, repeat_rate=min(1, self._train_repeat_rate + _OVERLAP_MARGIN))
        is_clear = sample.can_decide(self._valid_hashes) and not sample.excludes(self._valid_hashes)
        return float(sample.matches(self._valid_hashes).mean()) if is_clear else 0

    def learned_rows(
        self,
        until: TimeCutoff | None,
        conversions_until: int | None,
        with_valid: bool,
        ancestors: Iterable[LearnedRows],
    ) -> LearnedRows:
        """The record for a model of the training rows, and of the validation rows too if `with_valid`."""
        own = LearnedRows(until, {self._columns: self._train}, conversions_until=conversions_until)
        combined = reduce(LearnedRows.union, ancestors, own)
        sample = combined.samples[self._columns]
        # The validation rows show how often new rows match by chance, unless they overlap the training rows.
        matches = sample.matches(self._valid_hashes)
        repeat_rate = self._train_repeat_rate if self.overlap() else matches.sum() / max(len(matches), 1)
        sample = replace(sample.plus(self._valid_hashes) if with_valid else sample, repeat_rate=repeat_rate)
        return replace(combined, samples={**combined.samples, self._columns: sample})
