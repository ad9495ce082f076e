"""Stores a split's encoded rows on disk, a file for each column, and reads them back through memory maps."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128

from clickscore.encoding.encoder import Column, Columns, Encoder, Inputs, take_batch
from clickscore.encoding.ragged import Ragged
from clickscore.encoding.vectors import Vectors
from clickscore.schema import SIDES
from clickscore.values.chunks import Indices
from clickscore.values.times import Times
from clickscore_training.data.vector_file import VectorFile

# In `Labels.conversions`, beside 0 and 1: the row is younger than `data.conversion_delay`, whatever the log says.
IMMATURE = -1


class Labels(NamedTuple):
    """What the log says of each row besides its features."""

    clicks: NDArray[np.bool_]
    weights: NDArray[np.float32]  # ones without data.weight
    times: Times  # zeros without data.time
    conversions: NDArray[np.int8] = np.empty(0, np.int8)  # 0, 1 or IMMATURE; empty without data.conversion

    @classmethod
    def concat(cls, parts: Iterable["Labels"]) -> "Labels":
        """The rows of one or more parts, end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Indices | NDArray[np.bool_] | slice) -> "Labels":
        """The rows at some indices, or in a mask."""
        conversions = self.conversions[rows] if len(self.conversions) else self.conversions
        return Labels(self.clicks[rows], self.weights[rows], self.times[rows], conversions)

    @property
    def is_mature_click(self) -> NDArray[np.bool_]:
        """Whether each row is a click whose conversion, if any, has had time to arrive."""
        is_mature: NDArray[np.bool_] = self.conversions != IMMATURE
        return self.clicks & is_mature


def labels_digest(labels: Labels) -> str:
    """A hash of the labels that format 1 had, by which its bundles identified their validation rows."""
    columns = labels.clicks, labels.weights, labels.times
    return xxh3_128(b"".join(xxh3_128(np.ascontiguousarray(column).data).digest() for column in columns)).hexdigest()


class ShardTotals:
    """Sums over a shard's rows, and their range of times. Each array is (2,): the non-clicks' sum, then the clicks'."""

    def __init__(self) -> None:
        self.row_counts, self.weights, self.squared_weights = np.zeros((3, 2))
        self.first_time, self.last_time = 2**63, -(2**63)

    def add(self, labels: Labels) -> None:
        for power, total in enumerate([self.row_counts, self.weights, self.squared_weights]):
            total += np.bincount(labels.clicks, labels.weights.astype(np.float64) ** power, minlength=2)
        self.first_time = min(self.first_time, int(labels.times.min()))
        self.last_time = max(self.last_time, int(labels.times.max()))


class Shard:
    """One split's encoded rows, in a folder of their own.

    Append all rows before reading any, since a memory map does not grow. A list input's members lie end to end, with
    each row's start and length in a second file, so one long list costs only its own length. Rows with
    the same vector share it likewise.
    """

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._input_specs = encoder.graph_specs(SIDES)
        self._vectors = {
            spec.name: VectorFile(folder / spec.name, field.size) for spec, field in encoder.vector_specs()
        }
        self._member_counts = {spec.name: 0 for spec in self._input_specs if spec.is_list}  # written so far
        # Of a `clicked` list, only `missing` is counted: an ad's count would give its clicks away, as how rare it is.
        self._counted_only = {
            spec.name: spec.fields[0].missing
            for spec in self._input_specs
            if spec.is_list and spec.fields[0].name in encoder.schema.history_features
        }
        self._num_rows = 0
        self._file_hashes: dict[str, xxh3_128] = {}
        self.id_counts = np.zeros(encoder.num_embeddings, np.int64)  # how often the rows use each embedding id
        self.totals = ShardTotals()

    def __len__(self) -> int:
        return self._num_rows

    @property
    def has_conversions(self) -> bool:
        return "conversions" in self._file_hashes

    def append(self, columns: Columns, labels: Labels) -> None:
        for name, column in columns.items():
            if isinstance(column, Vectors):
                self._write(f"{name}.codes", self._vectors[name].append(column.distinct)[column.codes])
                continue
            if isinstance(column, Ragged):
                spans = np.column_stack([self._member_counts[name] + column.starts, column.lengths])
                self._write(f"{name}.spans", spans.astype(np.int64))
                self._member_counts[name] += len(column.members)
            ids, uses = (column.members, column.member_counts()) if isinstance(column, Ragged) else (column.ravel(), 1)
            self._write(name, ids)
            if name in self._counted_only:
                self.id_counts[self._counted_only[name]] += ((ids == self._counted_only[name]) * uses).sum()
            else:
                np.add.at(self.id_counts, ids.astype(np.intp), uses)
        self._write("clicks", labels.clicks)
        self._write("weights", labels.weights)
        self._write("times", labels.times)
        if len(labels.conversions):
            self._write("conversions", labels.conversions)
        self._num_rows += len(labels.clicks)
        self.totals.add(labels)

    def _write(self, name: str, values: NDArray[Any]) -> None:
        content = np.ascontiguousarray(values).data
        with (self._folder / name).open("ab") as file:
            file.write(content)
        self._file_hashes.setdefault(name, xxh3_128()).update(content)

    def _map(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        return np.asarray(np.memmap(self._folder / name, dtype, "r"))

    @cached_property
    def labels(self) -> Labels:
        """The labels of all rows, as read-only memory maps."""
        labels = Labels(self._map("clicks", bool), self._map("weights", np.float32), self._map("times", np.int64))
        return labels._replace(conversions=self._map("conversions", np.int8)) if self.has_conversions else labels

    @cached_property
    def _columns(self) -> Columns:
        def map_column(name: str) -> Column:
            if name in self._vectors:
                return Vectors(self._vectors[name].map(), self._map(f"{name}.codes", np.int64))
            if name not in self._member_counts:
                return self._map(name, np.int32).reshape(self._num_rows, -1)
            return Ragged(self._map(name, np.int32), *self._map(f"{name}.spans", np.int64).reshape(-1, 2).T)

        return {spec.name: map_column(spec.name) for spec in self._input_specs}

    def inputs(self, indices: Indices) -> Inputs:
        """The model's inputs for these rows. Lists are padded to the longest among them."""
        return take_batch(self._columns, indices)

    def unmap(self) -> None:
        """Drop the memory maps until the next read. Mapped pages that were read count as the process's memory."""
        for name in ("_columns", "labels"):
            vars(self).pop(name, None)

    def digest(self) -> str:
        """A hash of all that was appended, to tell whether two processes or runs have the same data."""
        hashes = [*self._file_hashes.values(), *(vectors.content_hash for vectors in self._vectors.values())]
        return xxh3_128(b"".join(file_hash.digest() for file_hash in hashes)).hexdigest()
