"""Numbered slots for 64-bit hashes, looked up many at a time."""

import numpy as np
from numpy.typing import NDArray

from clickscore_service.inference import mmap_arrays

Numbers = NDArray[np.int64]

BYTES_PER_SLOT = 400  # its hints, and Python's own cost for its place in a dict
_HINTS_PER_SLOT, _MOST_HINT_BITS = 32, 21


class HashIndex:
    """When all are taken, the oldest is given out again.

    A dict waits for memory at each key, where NumPy asks for all at once. So a table of hints comes first, and the
    dict is asked only where a hint is wrong.
    """

    def __init__(self, capacity: int) -> None:
        bits = min((capacity * _HINTS_PER_SLOT).bit_length(), _MOST_HINT_BITS)
        self._hints, self._shift = mmap_arrays.zeros((1 << bits,), np.int32), np.int64(64 - bits)
        self.capacity, self._hashes = capacity, np.zeros(capacity, np.int64)
        self._of_hash: dict[int, int] = {}
        self._next = 0

    def __len__(self) -> int:
        return len(self._of_hash)

    def find(self, hashes: Numbers) -> tuple[NDArray[np.int32], list[int]]:
        """Each hash's slot, and the positions of those that have none. No hash may be 0."""
        places = hashes >> self._shift
        slots, lacking = self._hints.take(places), []
        for at in (self._hashes.take(slots) != hashes).nonzero()[0].tolist():
            slot = self._of_hash.get(hashes.item(at))
            if slot is None:
                lacking.append(at)
            else:
                slots[at] = self._hints[places[at]] = slot
        return slots, lacking

    def take(self, hashes: Numbers) -> list[int]:
        """A slot for each. Of more hashes than there are slots, the last ones keep theirs."""
        slots = []
        for own, place in zip(hashes.tolist(), (hashes >> self._shift).tolist(), strict=True):
            if own not in self._of_hash:
                self._of_hash.pop(self._hashes.item(self._next), None)
                self._of_hash[own] = self._hints[place] = self._next
                self._hashes[self._next], self._next = own, (self._next + 1) % self.capacity
            slots.append(self._of_hash[own])
        return slots
