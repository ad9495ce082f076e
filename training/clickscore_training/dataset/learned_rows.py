"""Which rows a version and its ancestors learned from, so that later runs measure on other rows.

Times settle most of it. Where they cannot, a sample of the rows' hashes shows whether a file's rows were among them.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.hashing import NO_ROW, Hashes, positions, read_hashes, text_hash
from clickscore.data.times import read_times
from clickscore.data.values import canonical_text, read_numbers
from clickscore.encoding.readings import Reading

Kind = Literal["category", "number", "time"]
Column = tuple[str, Kind, str | None]  # with a time's format

_SAMPLE_SIZE = 32_768  # 256 kB in a bundle; fewer would need larger files to judge them
_MIN_SAMPLED = 20  # of a file's rows, to tell anything
_TOLERATED_SHARE = 0.02


def mixed(values: NDArray[np.uint64]) -> Hashes:
    """SplitMix64's finaliser, without its last shift: each bit of a value moves the top bits of the result."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def row_hashes(chunk: Chunk, columns: Iterable[Column], readings: Mapping[str, Reading]) -> Hashes:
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


@dataclass(frozen=True)
class LearnedRows:
    until: int | None  # the latest row's time; None if some rows had none
    samples: Mapping[tuple[Column, ...], RowSample]  # by the columns that were hashed; format 1 has none

    def plus(self, other: "LearnedRows") -> "LearnedRows":
        samples = dict(self.samples)
        for columns, sample in other.samples.items():
            samples[columns] = samples[columns].plus(sample.hashes) if columns in samples else sample
        return LearnedRows(None if self.until is None or other.until is None else max(self.until, other.until), samples)

    def as_arrays(self, name: str) -> dict[str, NDArray[np.generic]]:
        samples = [[columns, sample.repeats] for columns, sample in self.samples.items()]
        facts = np.frombuffer(json.dumps({"until": self.until, "samples": samples}).encode(), np.uint8)
        return {name: facts, **{f"{name}.{at}": sample.hashes for at, sample in enumerate(self.samples.values())}}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[np.uint64]], name: str) -> Self:
        facts = json.loads(arrays[name].tobytes())
        samples = {
            tuple(map(tuple, columns)): RowSample(arrays[f"{name}.{at}"], repeats)
            for at, (columns, repeats) in enumerate(facts["samples"])
        }
        return cls(facts["until"], samples)


class RowSampler:
    """Samples one run's training and validation rows as they are read."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self._columns, self._train, self._valid = tuple(columns), EMPTY_SAMPLE, np.empty(0, np.uint64)

    def add(self, chunk: Chunk, readings: Mapping[str, Reading], is_valid: bool) -> None:
        hashes = row_hashes(chunk, self._columns, readings)
        if is_valid:
            self._valid = np.concatenate([self._valid, hashes])
        else:
            self._train = self._train.plus(hashes)

    def learned(self, until: int | None, with_valid: bool, ancestors: Iterable[LearnedRows]) -> LearnedRows:
        rows = reduce(LearnedRows.plus, ancestors, LearnedRows(until, {self._columns: self._train}))
        matches = (sample := rows.samples[self._columns]).matches(self._valid)
        sample = replace(
            sample.plus(self._valid) if with_valid else sample, repeats=matches.sum() / max(len(matches), 1)
        )
        return replace(rows, samples={**rows.samples, self._columns: sample})
