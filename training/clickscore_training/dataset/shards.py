"""Encoded rows on disk, a file for each column, read back through memory maps."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128

from clickscore.data.chunks import Indices
from clickscore.data.times import Times
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.fields import PADDING, Rows, padded
from clickscore.schema import SIDES
from clickscore_training.dataset.log import Impressions

_SCAN_ROWS = 1 << 18


@dataclass(frozen=True)
class Labels:
    clicks: NDArray[np.bool_]
    weights: NDArray[np.float32]
    times: Times


class Shard:
    """Append all rows, then read. Lists lie end to end, so one long list costs only its own length."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        folder.mkdir(parents=True)
        self._folder, self._encoder, self._blocks = folder, encoder, encoder.blocks(SIDES)
        self._members = {block.name: 0 for block in self._blocks if block.is_list}
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: Impressions) -> None:
        for name, block in self._encoder.encode_chunk(rows.chunk, SIDES).items():
            if name in self._members:
                lengths = (block != PADDING).sum(axis=1)
                starts = self._members[name] + lengths.cumsum() - lengths
                self._write(f"{name}.spans", np.column_stack([starts, lengths]).astype(np.int64))
                self._members[name] += int(lengths.sum())
            self._write(name, block[block != PADDING] if name in self._members else block)
        self._write("clicks", rows.clicks)
        self._write("weights", rows.weights.astype(np.float32))
        self._write("times", rows.times)
        self._rows += len(rows.clicks)

    def _write(self, name: str, values: NDArray[Any]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(np.ascontiguousarray(values).data)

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

    def counts(self) -> NDArray[np.int64]:
        """How often each row of the embedding table is used."""
        counts = np.zeros(self._encoder.table_rows, np.int64)
        step = max(_SCAN_ROWS, len(counts))
        for ids in self._ids.values():
            for start in range(0, len(ids), step):
                counts += np.bincount(ids[start : start + step], minlength=len(counts))
        return counts

    def digest(self) -> str:
        content = xxh3_128()
        columns: list[NDArray[Any]] = [*self._ids.values(), *self._spans.values(), *vars(self.labels).values()]
        for column in columns:
            content.update(column.data)
        return content.hexdigest()
