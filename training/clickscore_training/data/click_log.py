"""An experiment's click log, as joined and labelled chunks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import BadValue, InputError, quoted
from clickscore.schema import Schema
from clickscore.tables.joins import JoinedChunk, Joiner, in_some_file
from clickscore.tables.reader import TableFile, TableSource, open_table
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.scalars import canonical_text, number
from clickscore.values.times import Times, read_times
from clickscore_training.config import Experiment, located
from clickscore_training.data.learned_rows import Column
from clickscore_training.data.shards import Labels
from clickscore_training.data.split import Split, select
from clickscore_training.data.splitmix import row_hash_uniform

SPLITS: tuple[Split, ...] = ("train", "valid", "test")

_LABELS = {"-1": -1.0} | dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1.0)
_LABELS |= dict.fromkeys(["0", "false", "f", "no", "n"], 0.0)


@dataclass(frozen=True)
class Impressions:
    split: Split
    chunk: JoinedChunk
    labels: Labels
    draws: NDArray[np.float64]  # uniform, and fixed for each row


class ClickLog:
    """Opening it checks that every column is there."""

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self.data, self._folder, self._schema = experiment.data, folder, experiment.features
        self._own_columns = [name for name in (self.data.label, self.data.time, self.data.weight) if name]
        self.tables, self.time_format = experiment.tables(folder), experiment.features.time_format
        self._open(experiment.features, self.tables)
        self._check_no_overlap()
        self.selection = select(self.data, self.time_format, self.files)
        self._held_out: dict[Split, NDArray[np.bool_]] = {}  # of the rows that `selection` holds out; default: all

    def _open(self, schema: Schema, tables: Mapping[str, TableSource]) -> None:
        expected = [*self._own_columns, *schema.column_sides]
        self.files: dict[Split, list[TableFile]] = {
            split: open_table(located(patterns, self._folder), expected, self.data.columns)
            for split in SPLITS
            if (patterns := getattr(self.data, split))
        }
        for file in self.all_files:
            for name in self._own_columns:
                file.require(name)
        optional = in_some_file(self.all_files, filter(schema.is_optional, schema.features))
        self.joiner = Joiner(schema, self.all_files, tables, schema.features, optional)

    @property
    def held_out_splits(self) -> list[Split]:
        has_test = "test" in self.files and self._held_out.get("test", np.ones(1, bool)).any()
        return ["valid", "test"] if has_test else ["valid"]

    @property
    def identifying_columns(self) -> list[Column]:
        """What tells one row from another: its time, and the single values that every file itself holds."""
        schema, columns = self._schema, list[Column]()
        for name in sorted(schema.column_sides.keys() - schema.maps):
            kind = schema.features[name].type if name in schema.features else "category"
            if kind in ("category", "number") and all(file.find(name) for file in self.all_files):
                columns.append((name, kind, None))
        return [*columns, (schema.time, "time", schema.time_format)] if schema.time else columns

    @property
    def all_files(self) -> list[TableFile]:
        return [file for files in self.files.values() for file in files]

    def _check_no_overlap(self) -> None:
        trained_on = {Path(file.address).resolve() for file in self.files["train"]}
        for split in self.files.keys() - {"train"}:
            for file in self.files[split]:
                if Path(file.address).resolve() in trained_on:
                    raise InputError(f"{file.address} is in both data.train and data.{split}")

    def joined_for(self, schema: Schema, tables: Mapping[str, TableSource]) -> "ClickLog":
        """The same rows, with another model's features."""
        other = copy(self)
        timed = self._schema if self._schema.time else schema
        other._open(schema.model_copy(update={"time": timed.time, "time_format": timed.time_format}), tables)
        known = {file.address for file in self.all_files}  # a part that has arrived since is not of this run
        other.files = {split: [file for file in own if file.address in known] for split, own in other.files.items()}
        return other

    def holding_out(self, split: Split, rows: NDArray[np.bool_]) -> "ClickLog":
        """With only these of a split's rows in it. The others train if they are of `data.train`, and else go unused."""
        other, kept = copy(self), self._held_out.get(split, np.ones(len(rows), bool)).copy()
        kept[kept] = rows
        other._held_out = self._held_out | {split: kept}
        return other

    def read(self, splits: Collection[Split], also: Iterable[str] = ()) -> Iterator[Impressions]:
        """`also` names more columns to read."""
        seen_labels: set[float] = set()
        for split, chunk, times, draws in self._parts(splits, [*self._own_columns, *also]):
            clicks, weights = read_clicks(chunk, self.data.label, seen_labels), self._weights(chunk)
            yield Impressions(split, self.joiner.join(chunk), Labels(clicks, weights.astype(np.float32), times), draws)

    def unused_matches(self, entities: Collection[str]) -> Iterator[tuple[dict[str, Indices], NDArray[np.bool_]]]:
        """Of the rows that `window` and `label_delay` leave out: their rows in these tables, and their clicks."""
        if not self.data.time or not (self.data.window or self.data.label_delay):
            return
        for chunk in (chunk for file in self.files["train"] for chunk in self.joiner.chunks(file, self._own_columns)):
            times = read_times(chunk, self.data.time, self.time_format)
            if len(unused := chunk.where((times < self.selection.train_from) | (times > self.selection.train_until))):
                yield self.joiner.table_rows(unused, entities), read_clicks(unused, self.data.label, set())

    def _parts(
        self, splits: Collection[Split], columns: list[str]
    ) -> Iterator[tuple[Split, Chunk, Times, NDArray[np.float64]]]:
        passed = dict.fromkeys(self._held_out, 0)
        for source, files in self.files.items():
            if source not in splits and not (source == "train" and self.selection.cuts_valid):
                continue
            ordinal = 0
            for chunk in (chunk for file in files for chunk in self.joiner.chunks(file, columns)):
                draws, ordinal = row_hash_uniform(np.arange(ordinal, ordinal + len(chunk))), ordinal + len(chunk)
                time = self.data.time
                times = read_times(chunk, time, self.time_format) if time else np.zeros(len(chunk), np.int64)
                assigned = self.selection.assign(source, times, draws)
                for split in assigned.keys() & self._held_out.keys():
                    rows = np.flatnonzero(assigned[split])
                    kept, passed[split] = self._held_out[split][passed[split] :], passed[split] + len(rows)
                    if len(kept) < len(rows):
                        raise InputError(f"{chunk.source} has changed while it was being read; train on a finished log")
                    assigned[split][released := rows[~kept[: len(rows)]]] = False
                    if "train" in assigned:
                        assigned["train"][released] = True
                for split, keep in assigned.items():
                    if split in splits and keep.any():
                        yield split, chunk.where(keep), times[keep], draws[keep]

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
