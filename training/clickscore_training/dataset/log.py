"""An experiment's click log, as joined and labelled chunks."""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.joins import Joined, Joiner
from clickscore.data.tables import Source, TableFile, open_table
from clickscore.data.times import read_times
from clickscore.data.values import canonical_text, number
from clickscore.errors import BadValue, InputError, quoted
from clickscore.schema import Schema
from clickscore_training.config import Experiment, located
from clickscore_training.dataset.selection import Split, lottery, select
from clickscore_training.dataset.shards import Labels

SPLITS: tuple[Split, ...] = ("train", "valid", "test")

_LABELS = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0, "-1": -1.0}


@dataclass(frozen=True)
class Impressions:
    split: Split
    chunk: Joined
    labels: Labels
    draws: NDArray[np.float64]  # uniform, and fixed for each row


class Log:
    """Opening it checks that every column is there."""

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.data = data = experiment.data
        self._own_columns = [name for name in (data.label, data.time, data.weight) if name]
        expected = [*self._own_columns, *experiment.features.column_sides]
        self.files: dict[Split, list[TableFile]] = {
            split: open_table(located(patterns, folder), expected, data.columns)
            for split in SPLITS
            if (patterns := getattr(data, split))
        }
        for file in self.all_files:
            for name in self._own_columns:
                file.require(name)
        self._check_no_overlap()
        self.tables = experiment.tables(folder)
        self.joiner = Joiner(experiment.features, self.all_files, self.tables, experiment.features.features)
        self.selection = select(data, self.files)

    @property
    def all_files(self) -> list[TableFile]:
        return [file for files in self.files.values() for file in files]

    def _check_no_overlap(self) -> None:
        trained_on = {Path(file.address).resolve() for file in self.files["train"]}
        for split in self.files.keys() - {"train"}:
            for file in self.files[split]:
                if Path(file.address).resolve() in trained_on:
                    raise InputError(f"{file.address} is in both data.train and data.{split}")

    def joined_for(self, schema: Schema, tables: Mapping[str, Source]) -> "Log":
        """The same rows, with another model's features."""
        other = copy(self)
        other.joiner = Joiner(schema, self.all_files, tables, schema.features)
        return other

    def read(self, splits: Collection[Split]) -> Iterator[Impressions]:
        seen_labels: set[float] = set()
        for source, files in self.files.items():
            if source not in splits and not (source == "train" and self.selection.cuts_valid):
                continue
            ordinal = 0
            for file in files:
                for chunk in file.chunks([*self._own_columns, *self.joiner.log_columns(file)]):
                    draws = lottery(np.arange(ordinal, ordinal + len(chunk)))
                    ordinal += len(chunk)
                    times = read_times(chunk, self.data.time) if self.data.time else np.zeros(len(chunk), np.int64)
                    for split, keep in self.selection.assign(source, times, draws).items():
                        if split in splits and keep.any():
                            part = chunk.where(keep)
                            clicks, weights = read_clicks(part, self.data.label, seen_labels), self._weights(part)
                            yield Impressions(
                                split,
                                self.joiner.join(part),
                                Labels(clicks, weights.astype(np.float32), times[keep]),
                                draws[keep],
                            )

    def _weights(self, chunk: Chunk) -> NDArray[np.float64]:
        return chunk.floats(self.data.weight, _weight) if self.data.weight else np.ones(len(chunk))


def _weight(value: object) -> float:
    weight = number(value)
    if weight is None or not 0 <= weight < 1e30:
        raise BadValue(f"a weight is a number, 0 or more; got {quoted(value)}")
    return weight


def read_clicks(chunk: Chunk, name: str, seen: set[float]) -> NDArray[np.bool_]:
    """`seen` gathers the label's values from chunk to chunk."""

    def label(value: object) -> float:
        meaning = _LABELS.get((canonical_text(value) or "").lower())
        if meaning is None:
            found = "it is empty" if canonical_text(value) is None else f"got {quoted(value)}"
            raise BadValue(f"a label is 0/1, -1/1 or true/false; {found}")
        seen.add(meaning)
        if {0.0, -1.0} <= seen:
            raise BadValue("the label holds both 0 and -1; use one of them for 'no click'")
        return meaning

    return chunk.floats(name, label) > 0
