"""Reads an experiment's click log as chunks of rows, joined to their entity tables, labelled and split."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.experiment.settings import resolve_patterns
from clickscore.schema import Schema
from clickscore.tables.joins import JoinedChunk, Joiner, in_some_file
from clickscore.tables.labels import read_clicks, read_conversions, read_weights
from clickscore.tables.reader import TableFile, TableSource, open_table
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.times import Times, read_times
from clickscore_training.config import Experiment
from clickscore_training.data.history import LogHistory
from clickscore_training.data.learned_rows import HashedColumn
from clickscore_training.data.shards import IMMATURE, Labels
from clickscore_training.data.split import MAX_TIME, Split, choose_split_rule
from clickscore_training.data.splitmix import row_hash_uniform

SPLITS: tuple[Split, ...] = ("train", "valid", "test")


@dataclass(frozen=True)
class LogChunk:
    """Some of the log's rows, all of one split, with their joined columns and their labels."""

    split: Split
    chunk: JoinedChunk
    labels: Labels
    draws: NDArray[np.float64]  # each row's `row_hash_uniform`, for samples that are the same in every run

    def where(self, mask: NDArray[np.bool_]) -> "LogChunk":
        """The rows in a mask."""
        kept = self.chunk.where(mask)
        matches = {entity: indices[mask] for entity, indices in self.chunk.table_indices.items()}
        chunk = replace(self.chunk, columns=kept.columns, row_numbers=kept.row_numbers, table_indices=matches)
        return LogChunk(self.split, chunk, self.labels.take(mask), self.draws[mask])


class ClickLog:
    """An experiment's log files and entity tables, which can be read any number of times.

    Constructing it checks that every column is there, and loads the entity tables into memory. It also reads the
    log's times if the split depends on them, and computes any history features. `schema` is then the experiment's, with
    the history's prior.
    """

    def __init__(self, experiment: Experiment, folder: Path, work: Path | None = None) -> None:
        """`folder` is the experiment file's, from which relative paths start. `work` takes temporary files."""
        self.data = experiment.data
        self.tables = experiment.tables(folder)
        self.time_format = experiment.features.time_format
        self._folder, self._work = folder, work
        self._label_columns = [*filter(None, [self.data.label, self.data.time, self.data.weight, self.data.conversion])]
        self._open(experiment.features, self.tables)
        self._check_no_overlap()
        self.split_rule = choose_split_rule(self.data, self.time_format, self.files)
        self._history: LogHistory | None = None
        self._set_schema(experiment.features, self.tables)
        # For a split that `narrow_split` has narrowed: which of the rows that the split rule gives it remain in it.
        self._held_out_masks: dict[Split, NDArray[np.bool_]] = {}
        # The time up to which an ancestor has learned conversions. No training row until then may validate them.
        self.conversions_learned_until = -MAX_TIME

    def _open(self, schema: Schema, tables: Mapping[str, TableSource]) -> None:
        """Set `files` and `joiner` for a schema's features."""
        expected = [*self._label_columns, *schema.column_sides]
        history = schema.history_features  # not joined, though their keys are
        features = [column for name in schema.features for column in (history[name].by if name in history else [name])]
        self.files: dict[Split, list[TableFile]] = {
            split: open_table(resolve_patterns(patterns, self._folder), expected, self.data.columns)
            for split in SPLITS
            if (patterns := getattr(self.data, split))
        }
        for file in self.all_files:
            for name in self._label_columns:
                file.require(name)
        optional = in_some_file(self.all_files, filter(schema.is_optional, features))
        self.joiner = Joiner(schema, self.all_files, tables, features, optional)

    def _set_schema(self, schema: Schema, tables: Mapping[str, TableSource]) -> None:
        """Set `schema`, and compute its history unless that of the last schema will do."""
        if not schema.history:
            self._history = None
        elif not (self._history and self._history.suits(schema)):
            self._history = LogHistory(schema, self.data, self.files, tables, self.split_rule, self._work)
        self.schema = self._history.with_prior(schema) if self._history else schema

    @property
    def held_out_splits(self) -> list[Split]:
        """The splits that a model is measured on. "test" is left out if narrowing it has left no rows."""
        has_test = "test" in self.files and self._held_out_masks.get("test", np.ones(1, bool)).any()
        return ["valid", "test"] if has_test else ["valid"]

    @property
    def identifying_columns(self) -> list[HashedColumn]:
        """The columns that tell one row from another: the time, and the categories and numbers in every log file.

        Joined columns are not among them, and nor is the label, which may arrive late.
        """
        schema = self.schema
        columns: list[HashedColumn] = []
        for name in sorted(schema.column_sides.keys() - schema.maps - schema.history_features.keys()):
            kind = schema.features[name].type if name in schema.features else "category"
            if kind in ("category", "number") and all(file.find(name) for file in self.all_files):
                columns.append((name, kind, None))
        return [*columns, (schema.time, "time", schema.time_format)] if schema.time else columns

    @property
    def all_files(self) -> list[TableFile]:
        return [file for files in self.files.values() for file in files]

    def _check_no_overlap(self) -> None:
        train_paths = {Path(file.address).resolve() for file in self.files["train"]}
        for split in self.files.keys() - {"train"}:
            for file in self.files[split]:
                if Path(file.address).resolve() in train_paths:
                    raise InputError(f"{file.address} is in both data.train and data.{split}")

    def with_schema(self, schema: Schema, tables: Mapping[str, TableSource]) -> "ClickLog":
        """A copy that has the same rows in the same splits, and reads another model's features."""
        other = copy(self)
        timed = self.schema if self.schema.time else schema
        schema = schema.model_copy(update={"time": timed.time, "time_format": timed.time_format})
        other._open(schema, tables)
        known = {file.address for file in self.all_files}  # a file that has arrived since is not part of this run
        other.files = {split: [file for file in files if file.address in known] for split, files in other.files.items()}
        other._set_schema(schema, tables)
        return other

    def narrow_split(self, split: Split, mask: NDArray[np.bool_]) -> "ClickLog":
        """A copy in which a held-out split keeps only the rows in `mask`, which has an entry for each of its rows.

        The other rows become training rows if they come from `data.train`. Otherwise they go unused.
        """
        kept = self._held_out_masks.get(split, np.ones(len(mask), bool)).copy()
        kept[kept] = mask
        other = copy(self)
        other._held_out_masks = self._held_out_masks | {split: kept}
        return other

    def with_conversions_learned(self, until: int) -> "ClickLog":
        """A copy that knows of an ancestor that has learned conversions up to a time."""
        other = copy(self)
        other.conversions_learned_until = max(self.conversions_learned_until, until)
        return other

    def read(self, splits: Collection[Split], extra_columns: Iterable[str] = ()) -> Iterator[LogChunk]:
        """Yield the rows of these splits in the files' order, so chunks of different splits may alternate.

        `extra_columns` names columns to read besides those that the features and labels need.
        """
        seen_labels, seen_conversions = set[float](), set[float]()
        for split, chunk, times, draws in self._split_chunks(splits, [*self._label_columns, *extra_columns]):
            clicks = read_clicks(chunk, self.data.label, seen_labels)
            weights = read_weights(chunk, self.data.weight)
            labels = Labels(clicks, weights.astype(np.float32), times)
            if self.data.conversion:
                conversions = read_conversions(chunk, self.data.conversion, clicks, seen_conversions).astype(np.int8)
                conversions[~self.split_rule.is_mature(split, times)] = IMMATURE
                labels = labels._replace(conversions=conversions)
            yield LogChunk(split, self.joiner.join(chunk), labels, draws)

    def read_unused(self, entities: Collection[str]) -> Iterator[tuple[dict[str, Indices], NDArray[np.bool_]]]:
        """Read the rows that `window` and `label_delay` leave out of `data.train`.

        For each chunk, yield the index of every row's match in each of these entities' tables, and the rows' clicks.
        """
        if not self.data.time or not (self.data.window or self.data.label_delay):
            return
        for chunk in self._chunks(self.files["train"], self._label_columns):
            times = read_times(chunk, self.data.time, self.time_format)
            unused = chunk.where((times < self.split_rule.train_from) | (times > self.split_rule.train_until))
            if len(unused):
                yield self.joiner.table_indices(unused, entities), read_clicks(unused, self.data.label, set())

    def _chunks(self, files: Iterable[TableFile], columns: list[str]) -> Iterator[Chunk]:
        return (chunk for file in files for chunk in self.joiner.chunks(file, columns))

    def _chunks_with_history(self, file: TableFile, columns: list[str]) -> Iterator[Chunk]:
        chunks = self.joiner.chunks(file, columns)
        return self._history.add_to(chunks, file, self.schema) if self._history else chunks

    def _split_chunks(
        self, splits: Collection[Split], columns: list[str]
    ) -> Iterator[tuple[Split, Chunk, Times, NDArray[np.float64]]]:
        """Cut each raw chunk by split, and yield the wanted parts with their rows' times and draws."""
        mask_offsets = dict.fromkeys(self._held_out_masks, 0)  # how much of each mask earlier chunks have used
        for source, files in self.files.items():
            if source not in splits and not (source == "train" and self.split_rule.cuts_valid):
                continue
            first_index = 0
            for chunk in (chunk for file in files for chunk in self._chunks_with_history(file, columns)):
                draws = row_hash_uniform(np.arange(first_index, first_index + len(chunk)))
                first_index += len(chunk)
                time = self.data.time
                times = read_times(chunk, time, self.time_format) if time else np.zeros(len(chunk), np.int64)
                assigned = self.split_rule.assign(source, times, draws)
                for split in assigned.keys() & self._held_out_masks.keys():
                    indices = np.flatnonzero(assigned[split])
                    kept = self._held_out_masks[split][mask_offsets[split] :]
                    mask_offsets[split] += len(indices)
                    if len(kept) < len(indices):
                        raise InputError(f"{chunk.source} has changed while it was being read; train on a finished log")
                    released = indices[~kept[: len(indices)]]
                    assigned[split][released] = False
                    if "train" in assigned:
                        assigned["train"][released] = True
                for split, mask in assigned.items():
                    if split in splits and mask.any():
                        yield split, chunk.where(mask), times[mask], draws[mask]
