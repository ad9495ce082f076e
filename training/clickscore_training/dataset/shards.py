"""Encoded rows on disk, a file for each column, read back through memory maps."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128

from clickscore.data.chunks import Indices
from clickscore.data.times import Times
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.fields import PADDING, Rows, padded
from clickscore.schema import SIDES


class Labels(NamedTuple):
    clicks: NDArray[np.bool_]
    weights: NDArray[np.float32]  # from data.weight
    times: Times  # zeros without data.time


class Totals:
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
        self._folder, self._blocks = folder, encoder.blocks(SIDES)
        self._members = {block.name: 0 for block in self._blocks if block.is_list}
        self._rows, self._content = 0, dict[str, xxh3_128]()
        self.counts = np.zeros(encoder.table_rows, np.int64)  # how often each row of the embedding table is used
        self.totals = Totals()

    def __len__(self) -> int:
        return self._rows

    def append(self, inputs: Inputs, rows: Labels) -> None:
        for name, block in inputs.items():
            if name in self._members:
                lengths = (block != PADDING).sum(axis=1)
                starts = self._members[name] + lengths.cumsum() - lengths
                self._write(f"{name}.spans", np.column_stack([starts, lengths]).astype(np.int64))
                self._members[name] += int(lengths.sum())
            ids = block[block != PADDING] if name in self._members else block.ravel()
            self._write(name, ids)
            np.add.at(self.counts, ids.astype(np.intp), 1)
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
    def _ids(self) -> dict[str, Rows]:
        return {block.name: self._map(block.name, np.int32) for block in self._blocks}

    @cached_property
    def _spans(self) -> dict[str, NDArray[np.int64]]:
        return {name: self._map(f"{name}.spans", np.int64).reshape(-1, 2) for name in self._members}

    def inputs(self, rows: Indices) -> Inputs:
        inputs = {}
        for name, ids in self._ids.items():
            if name in self._spans:
                starts, lengths = self._spans[name][rows].T
                members = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
                inputs[name] = padded(ids[members], lengths)
            else:
                inputs[name] = ids.reshape(self._rows, -1)[rows]
        return inputs

    def unmap(self) -> None:
        """Pages that were read count as the process's memory until their map is dropped."""
        for name in ("_ids", "_spans", "labels"):
            vars(self).pop(name, None)

    def digest(self, *columns: str) -> str:
        """Of the named columns, or of all."""
        return xxh3_128(b"".join(self._content[name].digest() for name in columns or self._content)).hexdigest()
