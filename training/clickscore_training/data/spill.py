"""Keeps parsed rows on disk between the two passes of preprocessing, until the encoder is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickscore.encoding.parsing import ParsedColumn
from clickscore_training.data.shards import Labels
from clickscore_training.data.split import Split
from clickscore_training.data.vector_file import VectorFile


@dataclass(frozen=True)
class SpilledChunk:
    """Some rows of one split, parsed but not yet encoded."""

    split: Split
    parsed: dict[str, ParsedColumn]  # by feature
    labels: Labels


class Spill:
    """A queue of chunks on disk, a file for each. Add them all, and then drain it once."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._contents: list[tuple[Split, list[str]]] = []  # each file's split and feature names
        self._vectors: dict[str, VectorFile] = {}  # by feature; a chunk's file has its vectors' indices there
        self.num_rows = 0

    def add(self, chunk: SpilledChunk) -> None:
        parsed = dict(chunk.parsed)
        for index, (name, column) in enumerate(chunk.parsed.items()):
            if column.values.ndim == 2:
                new_file = VectorFile(self._folder / f"vectors_{index}", column.values.shape[1])
                parsed[name] = column._replace(values=self._vectors.setdefault(name, new_file).append(column.values))
        with (self._folder / str(len(self._contents))).open("wb") as file:
            for arrays in [chunk.labels, *parsed.values()]:
                for array in arrays:
                    np.save(file, array)
        self._contents.append((chunk.split, list(chunk.parsed)))
        self.num_rows += len(chunk.labels.clicks)

    def drain(self) -> Iterator[SpilledChunk]:
        """Yield the chunks in the order added. Each file is deleted once read, which makes room for the shards."""
        for index, (split, names) in enumerate(self._contents):
            path = self._folder / str(index)
            with path.open("rb") as file:
                labels = Labels(*(np.load(file) for _ in Labels._fields))
                parsed = {name: ParsedColumn(*(np.load(file) for _ in ParsedColumn._fields)) for name in names}
            path.unlink()
            for name, vectors in self._vectors.items():
                parsed[name] = parsed[name]._replace(values=vectors.map()[parsed[name].values])
            yield SpilledChunk(split, parsed, labels)
        for vectors in self._vectors.values():
            vectors.path.unlink()
