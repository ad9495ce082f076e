"""Candidates' towers, kept from one request to the next.

A tower is a function of a candidate's encoded row, and is kept under a 64-bit hash of that row. So none is ever stale.
"""

from dataclasses import dataclass
from functools import reduce
from threading import Lock
from time import monotonic

import numpy as np

from clickscore.bundles.runtime import Graph, Tensors
from clickscore.encoding.encoder import Inputs
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_service.versions.slots import BYTES_PER_SLOT, Numbers, Slots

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
        self._entry_bytes = BYTES_PER_SLOT + sum(each[:1].nbytes for each in towers.values())
        capacity = max(1, most_bytes // self._entry_bytes)
        self._tables = {name: np.empty((capacity, *own.shape[1:]), own.dtype) for name, own in towers.items()}
        self._slots, random = Slots(capacity), np.random.default_rng()
        self._factors = {
            name: random.integers(2**63, size=max(block.shape[1], MAX_LIST_LENGTH)) * 2 + 1
            for name, block in example.items()
        }
        self._credit, self._credited_at = _MOST_SECONDS_RISKED, monotonic()

    @property
    def bytes(self) -> int:
        return len(self._slots) * self._entry_bytes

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
        hashes = self._hashes(candidates)
        slots, lacking = self._slots.find(hashes)
        towers = {name: table.take(slots, axis=0) for name, table in self._tables.items()}
        if lacking:
            rows = np.array(lacking)
            fresh = self._graph.outputs({name: block[rows] for name, block in candidates.items()})
            places = np.array(self._slots.take(hashes[rows]))
            for name, values in fresh.items():
                towers[name][rows] = self._tables[name][places] = values
        self._credit += self._stakes.gained * (len(slots) - len(lacking)) - self._stakes.lost * len(lacking)
        return towers

    def _hashes(self, candidates: Inputs) -> Numbers:
        """Sums with random factors, which wrap around. A list's padding adds nothing."""
        hashes: Numbers = reduce(
            np.add, [ids.dot(self._factors[name][: ids.shape[1]]) for name, ids in candidates.items()]
        )
        return hashes
