"""Candidates' towers, kept from one request to the next.

A tower is a function of a candidate's encoded row, and is kept under that row. So none is ever stale.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat
from threading import Lock
from time import monotonic

import numpy as np

from clickscore.bundles.runtime import Graph, Tensors
from clickscore.encoding.encoder import Inputs

_ENTRY_BYTES = 200  # Python's own cost for a key, a slot number and their places
_ABSENT = -1
_SHARE_OF_TIME_RISKED, _MOST_SECONDS_RISKED = 0.02, 0.01


@dataclass(frozen=True)
class Stakes:
    """Seconds that a row gains if its tower is kept, and loses if not, beside the slate graph."""

    gained: float
    lost: float


class TowerCache:
    """The oldest leave first. Misses are paid for by what hits have gained, and by a small share of all time.

    So traffic that seldom repeats an ad stays on the slate graph. Safe to call from several threads.
    """

    def __init__(self, graph: Graph, example: Inputs, most_bytes: int, stakes: Stakes) -> None:
        self._graph, self._stakes, self._lock = graph, stakes, Lock()
        towers = graph.outputs(example)
        self._entry_bytes = _ENTRY_BYTES + sum(each[:1].nbytes for each in towers.values())
        self._most_bytes, self._capacity = most_bytes, most_bytes // self._entry_bytes
        self._tables = {name: np.empty((self._capacity, *own.shape[1:]), own.dtype) for name, own in towers.items()}
        self._slots: dict[Hashable, int] = {}
        self._keys: list[Hashable] = []  # by slot
        self._oldest = 0
        self._credit, self._credited_at = _MOST_SECONDS_RISKED, monotonic()

    @property
    def bytes(self) -> int:
        return len(self._keys) * self._entry_bytes

    def towers(self, candidates: Inputs) -> Tensors | None:
        """None if the slate graph is the quicker way."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            now = monotonic()
            self._credit = min(self._credit + _SHARE_OF_TIME_RISKED * (now - self._credited_at), _MOST_SECONDS_RISKED)
            self._credited_at = now
            return self._towers(candidates) if self._credit > 0 else None
        finally:
            self._lock.release()

    def _towers(self, candidates: Inputs) -> Tensors:
        keys = _keys_of(candidates)
        slots = np.fromiter(map(self._slots.get, keys, repeat(_ABSENT)), np.intp, len(keys))
        (lacking,) = (slots == _ABSENT).nonzero()
        towers = {name: table.take(slots, axis=0, mode="clip") for name, table in self._tables.items()}
        if len(lacking):
            fresh = self._graph.outputs({name: block[lacking] for name, block in candidates.items()})
            for name, values in fresh.items():
                towers[name][lacking] = values
            self._keep([keys[row] for row in lacking.tolist()], fresh)
        self._credit += self._stakes.gained * (len(keys) - len(lacking)) - self._stakes.lost * len(lacking)
        return towers

    def _keep(self, keys: Sequence[Hashable], towers: Tensors) -> None:
        slots = []
        for key in keys:
            if key not in self._slots:
                self._slots[key] = self._slot_for(key)
            slots.append(self._slots[key])
        for name, values in towers.items():
            self._tables[name][slots] = values

    def _slot_for(self, key: Hashable) -> int:
        if len(self._keys) < self._capacity:
            self._keys.append(key)
            return len(self._keys) - 1
        slot, self._oldest = self._oldest, (self._oldest + 1) % self._capacity
        del self._slots[self._keys[slot]]
        self._keys[slot] = key
        return slot


def _keys_of(candidates: Inputs) -> Sequence[Hashable]:
    """Each row's bytes. NumPy drops the zeros at their end, and with them a list's padding."""
    parts = [block.view(f"S{block[0].nbytes}").ravel().tolist() for _, block in sorted(candidates.items())]
    return list(zip(*parts, strict=True)) if parts[1:] else parts[0]
