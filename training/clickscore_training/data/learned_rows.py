"""Which rows a version and its ancestors learned from, so that later runs measure on other rows.

Times settle most of it. Where they cannot, a sample of the rows' hashes shows whether a file's rows were among them.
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
from clickscore.values.hashing import NO_ROW, Hashes, positions, read_hashes, text_hash
from clickscore.values.scalars import canonical_text, read_numbers
from clickscore.values.times import Times, read_times
from clickscore_training.data.splitmix import mixed

Kind = Literal["category", "number", "time"]
Column = tuple[str, Kind, str | None]  # with a time's format

_SAMPLE_SIZE = 32_768  # 256 kB in a bundle; fewer would need larger files to judge them
_MIN_SAMPLED = 20  # of a file's rows, to tell anything
_TOLERATED_SHARE = 0.02


def row_hashes(chunk: Chunk, columns: Iterable[Column], readings: Mapping[str, ParsedColumn]) -> Hashes:
    """Of the log's own columns but not the label, which may arrive late. `readings` spare reading a column again."""
    total = np.zeros(len(chunk), np.uint64)
    for name, kind, time_format in columns:
        reading, salt = readings.get(name), np.uint64(text_hash(name))
        if kind == "category" and reading:
            total += mixed(reading.values ^ salt).take(reading.codes)
        elif kind == "category":
            total += mixed(read_hashes(chunk, name, canonical_text) ^ salt)
        elif kind == "time":
            total += mixed(read_times(chunk, name, time_format).view(np.uint64) ^ salt)
        else:  # as float32, so that a few digits more or less do not make another row
            numbers = reading.values if reading else read_numbers(chunk, name)
            total += mixed(np.fmin(np.clip(numbers, -1e38, 1e38), 2e38).astype(np.float32).view(np.uint32) ^ salt)
    return mixed(total)


@dataclass(frozen=True)
class RowSample:
    """The smallest hashes of some rows. Whether any row is in the sample does not depend on the rows' order."""

    hashes: Hashes
    repeats: float = 0  # the share of other rows that equal one of these rows by chance

    @property
    def _largest(self) -> np.uint64:
        return np.uint64(self.hashes[-1] if len(self.hashes) == _SAMPLE_SIZE else 2**64 - 1)

    def plus(self, hashes: Hashes) -> Self:
        return replace(self, hashes=np.union1d(self.hashes, hashes[hashes <= self._largest])[:_SAMPLE_SIZE])

    def matches(self, hashes: Hashes) -> NDArray[np.bool_]:
        """For each of the rows that would be in the sample if it were one of these rows, whether it is."""
        found: NDArray[np.bool_] = positions(self.hashes, hashes[hashes <= self._largest]) != NO_ROW
        return found

    def can_judge(self, hashes: Hashes) -> bool:
        return len(self.hashes) < _SAMPLE_SIZE or len(self.matches(hashes)) >= _MIN_SAMPLED

    def excludes(self, hashes: Hashes) -> bool:
        """Whether other rows match no more often than chance has it."""
        matches, usual = self.matches(hashes), self.repeats + _TOLERATED_SHARE * (1 - self.repeats)
        noise = np.sqrt(2 * len(matches) * self.repeats * (1 - self.repeats))
        return self.can_judge(hashes) and bool(matches.sum() <= usual * len(matches) + 3 * noise)


EMPTY_SAMPLE = RowSample(np.empty(0, np.uint64))


class Until(NamedTuple):
    """The time of the last row learned. It says nothing of a log whose time is another column, or is read otherwise."""

    moment: int
    column: str
    time_format: str | None

    def is_before(self, times: Times, column: str | None, time_format: str | None) -> NDArray[np.bool_]:
        return (times > self.moment) & ((self.column, self.time_format) == (column, time_format))


class Unsampled(NamedTuple):
    """What a version of format 1, which has no sample, says of its rows."""

    until: Until | None
    valid_rows: int
    valid_digest: str | None  # of its validation labels, unless it went on to learn from those rows
    test_rows: int | None


@dataclass(frozen=True)
class LearnedRows:
    until: Until | None  # None if some rows had no time, or another one
    samples: Mapping[tuple[Column, ...], RowSample]  # by the columns that were hashed
    unsampled: frozenset[Unsampled] = frozenset()

    def plus(self, other: "LearnedRows") -> "LearnedRows":
        samples = dict(self.samples)
        for columns, sample in other.samples.items():
            samples[columns] = samples[columns].plus(sample.hashes) if columns in samples else sample
        until = (
            max(self.until, other.until) if self.until and other.until and self.until[1:] == other.until[1:] else None
        )
        return LearnedRows(until, samples, self.unsampled | other.unsampled)

    def as_arrays(self, name: str) -> dict[str, NDArray[np.generic]]:
        samples = [[columns, sample.repeats] for columns, sample in self.samples.items()]
        facts = {"until": self.until, "samples": samples, "unsampled": sorted(self.unsampled, key=repr)}
        arrays = {f"{name}.{at}": sample.hashes for at, sample in enumerate(self.samples.values())}
        return {name: np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[np.uint64]], name: str) -> Self:
        facts = json.loads(arrays[name].tobytes())
        samples = {
            tuple(map(tuple, columns)): RowSample(arrays[f"{name}.{at}"], repeats)
            for at, (columns, repeats) in enumerate(facts["samples"])
        }
        unsampled = frozenset(Unsampled(until and Until(*until), *rest) for until, *rest in facts["unsampled"])
        return cls(facts["until"] and Until(*facts["until"]), samples, unsampled)


class RowSampler:
    """Samples one run's training and validation rows as they are read."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self._columns, self._train, self._valid = tuple(columns), EMPTY_SAMPLE, np.empty(0, np.uint64)
        self._counts = np.empty(0)  # of the sampled training rows

    def add(self, chunk: Chunk, readings: Mapping[str, ParsedColumn], is_valid: bool) -> None:
        hashes = row_hashes(chunk, self._columns, readings)
        if is_valid:
            self._valid = np.concatenate([self._valid, hashes])
            return
        before, self._train = self._train, self._train.plus(hashes)
        hashes = hashes[hashes <= self._train.hashes[-1]]
        places = 1 + positions(self._train.hashes, np.concatenate([before.hashes, hashes]))  # 0 for those that left
        self._counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(hashes))]))[1:].astype(np.float64)

    @property
    def _within_training(self) -> RowSample:
        """With the share of training rows that equal another of them."""
        return replace(self._train, repeats=float(self._counts[self._counts > 1].sum() / self._counts.sum()))

    def overlap(self) -> float:
        """The share of validation rows that are training rows too, if that is clearly more than chance."""
        sample = self._within_training
        is_clear = sample.can_judge(self._valid) and not replace(
            sample, repeats=min(1, sample.repeats + 0.05)
        ).excludes(self._valid)
        return float(sample.matches(self._valid).mean()) if is_clear else 0

    def learned(self, until: Until | None, with_valid: bool, ancestors: Iterable[LearnedRows]) -> LearnedRows:
        rows = reduce(LearnedRows.plus, ancestors, LearnedRows(until, {self._columns: self._train}))
        matches = (sample := rows.samples[self._columns]).matches(self._valid)
        repeats = self._within_training.repeats if self.overlap() else matches.sum() / max(len(matches), 1)
        sample = replace(sample.plus(self._valid) if with_valid else sample, repeats=repeats)
        return replace(rows, samples={**rows.samples, self._columns: sample})
