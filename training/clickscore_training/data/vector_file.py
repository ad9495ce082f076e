"""Keeps one feature's vectors on disk, each once, however many rows and chunks of the log have it."""

from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from clickscore.values.chunks import Indices
from clickscore.values.vectors import Floats32

# Vectors that are known by their hash; any others are written again. More saves disk, at 100 bytes of memory for each.
_MAX_REMEMBERED = 2**21


class VectorFile:
    """A matrix on disk that grows by the rows that it lacks. Append them all before reading any."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self._size = path, size
        self.content_hash = xxh3_128()
        self._index_by_hash: dict[int, int] = {}
        self._num_vectors = 0

    def append(self, vectors: Floats32) -> Indices:
        """Write those of the (vectors, size) that are new. Returns the index of each in the file."""
        indices, new = np.empty(len(vectors), np.int64), []
        for row, key in enumerate(map(xxh3_64_intdigest, vectors)):
            indices[row] = index = self._index_by_hash.get(key, self._num_vectors)
            if index == self._num_vectors:
                new.append(row)
                self._num_vectors += 1
                if len(self._index_by_hash) < _MAX_REMEMBERED:
                    self._index_by_hash[key] = index
        content = vectors[new].ravel().data
        with self.path.open("ab") as file:
            file.write(content)
        self.content_hash.update(content)
        return indices

    def map(self) -> Floats32:
        """Return all vectors as a read-only memory map, and free the memory that appending needs."""
        self._index_by_hash = {}
        return np.asarray(np.memmap(self.path, np.float32, "r")).reshape(-1, self._size)
