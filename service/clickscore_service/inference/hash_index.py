"""An index from 64-bit hashes to numbered slots, looked up many at a time."""

import mmap
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Int64s = NDArray[np.int64]

BYTES_PER_SLOT = 400  # its hints, and Python's own cost for its place in a dict
# More hints are wrong less often, and take more memory and more of the CPU's cache.
_HINTS_PER_SLOT, _MAX_HINT_BITS = 32, 21


def mmap_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """A large array of zeros in ordinary pages, which takes memory only as it is written.

    NumPy asks for huge pages, and on a virtual machine the first use of each can stall every request for milliseconds.
    """
    return np.ndarray(shape, dtype, mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE))


class HashIndex:
    """Gives each hash one of `capacity` slots. When all are taken, the oldest is given out again.

    A dict waits for memory at each key, where NumPy asks for all at once. So a table of hints comes first, and the
    dict is asked only where a hint is wrong.
    """

    def __init__(self, capacity: int) -> None:
        bits = min((capacity * _HINTS_PER_SLOT).bit_length(), _MAX_HINT_BITS)
        self._hints, self._shift = mmap_zeros((1 << bits,), np.int32), np.int64(64 - bits)
        self.capacity, self._hashes = capacity, np.zeros(capacity, np.int64)
        self._slot_of_hash: dict[int, int] = {}
        self._next = 0

    def __len__(self) -> int:
        return len(self._slot_of_hash)

    def find(self, hashes: Int64s) -> tuple[NDArray[np.int32], list[int]]:
        """Each hash's slot, and the positions of those that have none. No hash may be 0."""
        hint_indices = hashes >> self._shift
        slots, misses = self._hints.take(hint_indices), []
        for index in (self._hashes.take(slots) != hashes).nonzero()[0].tolist():
            slot = self._slot_of_hash.get(hashes.item(index))
            if slot is None:
                misses.append(index)
            else:
                slots[index] = self._hints[hint_indices[index]] = slot
        return slots, misses

    def insert(self, hashes: Int64s) -> list[int]:
        """Give each hash a slot. Of more hashes than there are slots, the last ones keep theirs."""
        slots = []
        for value, hint_index in zip(hashes.tolist(), (hashes >> self._shift).tolist(), strict=True):
            if value not in self._slot_of_hash:
                self._slot_of_hash.pop(self._hashes.item(self._next), None)
                self._slot_of_hash[value] = self._hints[hint_index] = self._next
                self._hashes[self._next], self._next = value, (self._next + 1) % self.capacity
            slots.append(self._slot_of_hash[value])
        return slots
