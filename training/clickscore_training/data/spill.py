"""Rows that have been read, kept on disk until the encoder is known."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickscore.encoding.parsing import ParsedColumn
from clickscore_training.data.shards import Labels
from clickscore_training.data.split import Split


@dataclass(frozen=True)
class SpilledChunk:
    split: Split
    readings: dict[str, ParsedColumn]
    labels: Labels


class Spill:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder, self._parts = folder, list[tuple[Split, list[str]]]()
        self.rows = 0

    def add(self, part: SpilledChunk) -> None:
        with (self._folder / str(len(self._parts))).open("wb") as file:
            for array in (array for group in [part.labels, *part.readings.values()] for array in group):
                np.save(file, array)
        self._parts.append((part.split, list(part.readings)))
        self.rows += len(part.labels.clicks)

    def drain(self) -> Iterator[SpilledChunk]:
        """In the order added. Each part's file is deleted as it is read."""
        for number, (split, names) in enumerate(self._parts):
            with (path := self._folder / str(number)).open("rb") as file:
                labels = Labels(*(np.load(file) for _ in Labels._fields))
                readings = {name: ParsedColumn(*(np.load(file) for _ in ParsedColumn._fields)) for name in names}
            path.unlink()
            yield SpilledChunk(split, readings, labels)
