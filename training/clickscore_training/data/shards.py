"""Encoded rows on disk, a file for each column, read back through memory maps."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128

from clickscore.encoding.encoder import Columns, Encoder, Inputs, take_batch
from clickscore.encoding.ragged import IdArray, Ragged
from clickscore.schema import SIDES
from clickscore.values.chunks import Indices
from clickscore.values.times import Times


class Labels(NamedTuple):
    clicks: NDArray[np.bool_]
    weights: NDArray[np.float32]  # from data.weight
    times: Times  # zeros without data.time


def labels_digest(labels: Iterable[NDArray[Any]]) -> str:
    return xxh3_128(b"".join(xxh3_128(np.ascontiguousarray(column).data).digest() for column in labels)).hexdigest()


class ShardTotals:
    """Sums over a shard's rows; each array holds the non-clicks' and then the clicks'."""

    def __init__(self) -> None:
        self.rows, self.weights, self.squared_weights = np.zeros((3, 2))
        self.first_time, self.last_time = 2**63, -(2**63)

    def add(self, rows: Labels) -> None:
        for power, total in enumerate([self.rows, self.weights, self.squared_weights]):
            total += np.bincount(rows.clicks, rows.weights.astype(np.float64) ** power, minlength=2)
        self.first_time = min(self.first_time, int(rows.times.min()))
        self.last_time = max(self.last_time, int(rows.times.max()))


class Shard:
    """Append all rows, then read. Lists lie end to end, so one long list costs only its own length."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        folder.mkdir(parents=True)
        self._folder, self._blocks = folder, encoder.input_specs(SIDES)
        self._members = {block.name: 0 for block in self._blocks if block.is_list}
        self._rows, self._content = 0, dict[str, xxh3_128]()
        self.counts = np.zeros(encoder.num_embeddings, np.int64)  # how often each row of the embedding table is used
        self.totals = ShardTotals()

    def __len__(self) -> int:
        return self._rows

    def append(self, columns: Columns, rows: Labels) -> None:
        for name, column in columns.items():
            if isinstance(column, Ragged):
                spans = np.column_stack([self._members[name] + column.starts, column.lengths])
                self._write(f"{name}.spans", spans.astype(np.int64))
                self._members[name] += len(column.members)
            ids, uses = (column.members, column.uses()) if isinstance(column, Ragged) else (column.ravel(), 1)
            self._write(name, ids)
            np.add.at(self.counts, ids.astype(np.intp), uses)
        self._write("clicks", rows.clicks)
        self._write("weights", rows.weights)
        self._write("times", rows.times)
        self._rows += len(rows.clicks)
        self.totals.add(rows)

    def _write(self, name: str, values: NDArray[Any]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(content := np.ascontiguousarray(values).data)
        self._content.setdefault(name, xxh3_128()).update(content)

    def _map(self, name: str, dtype: DTypeLike) -> NDArray[Any]:
        return np.asarray(np.memmap(self._folder / name, dtype, "r"))

    @cached_property
    def labels(self) -> Labels:
        return Labels(self._map("clicks", bool), self._map("weights", np.float32), self._map("times", np.int64))

    @cached_property
    def _columns(self) -> Columns:
        def column(name: str) -> IdArray | Ragged:
            if name not in self._members:
                return self._map(name, np.int32).reshape(self._rows, -1)
            return Ragged(self._map(name, np.int32), *self._map(f"{name}.spans", np.int64).reshape(-1, 2).T)

        return {block.name: column(block.name) for block in self._blocks}

    def inputs(self, rows: Indices) -> Inputs:
        return take_batch(self._columns, rows)

    def unmap(self) -> None:
        """Pages that were read count as the process's memory until their map is dropped."""
        for name in ("_columns", "labels"):
            vars(self).pop(name, None)

    def digest(self) -> str:
        return xxh3_128(b"".join(content.digest() for content in self._content.values())).hexdigest()
