"""Candidates' towers, kept from one request to the next.

A tower is a function of a candidate's encoded row, and is kept under a 64-bit hash of that row. So none is ever stale.
"""

from collections.abc import Iterator
from functools import reduce
from threading import Lock
from time import monotonic

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.runtime.session import Session, Tensors
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_service.inference import mmap_arrays
from clickscore_service.inference.hash_index import BYTES_PER_SLOT, HashIndex, Numbers
from clickscore_service.observability import metrics

_SHARE_RISKED_WHILE_FILLING, _SHARE_RISKED_WHEN_FULL = 0.15, 0.02  # of all time
_MOST_SECONDS_RISKED = 0.01
_SECONDS_TO_FETCH_A_BYTE = 1e-10


class TowerCache:
    """The oldest leave first. Misses are paid for by what hits have gained, and by a small share of all time.

    So traffic that seldom repeats an ad stays on the slate graph. Safe to call from several threads.
    """

    def __init__(self, graph: Session, example: Inputs, most_bytes: int, saved: float) -> None:
        """`saved` is the seconds that the head takes less than the slate graph, for a row."""
        self._graph, self._lock = graph, Lock()
        towers = graph.outputs(example)
        self._entry_bytes = BYTES_PER_SLOT + sum(each[:1].nbytes for each in towers.values())
        capacity = max(1, most_bytes // self._entry_bytes)
        self._tables = {name: mmap_arrays.zeros((capacity, *own.shape[1:]), own.dtype) for name, own in towers.items()}
        self._gain = saved - self._entry_bytes * _SECONDS_TO_FETCH_A_BYTE
        self._slots, random = HashIndex(capacity), np.random.default_rng()
        self._factors = {
            name: random.integers(2**63, size=max(block.shape[1], MAX_LIST_LENGTH)) * 2 + 1
            for name, block in example.items()
        }
        self._credit, self._credited_at = _MOST_SECONDS_RISKED, monotonic()
        self._rows = dict.fromkeys(["kept", "computed", "skipped"], 0)

    @property
    def bytes(self) -> int:
        return len(self._slots) * self._entry_bytes

    def towers(self, candidates: Inputs) -> Tensors | None:
        """None if the slate graph is the quicker way."""
        if self._lock.acquire(blocking=False):
            try:
                if self._has_credit():
                    return self._towers(candidates)
            finally:
                self._lock.release()
        self._rows["skipped"] += len(next(iter(candidates.values())))
        return None

    def _has_credit(self) -> bool:
        share = _SHARE_RISKED_WHILE_FILLING if len(self._slots) < self._slots.capacity else _SHARE_RISKED_WHEN_FULL
        before, self._credited_at = self._credited_at, monotonic()
        self._credit = min(self._credit + share * (self._credited_at - before), _MOST_SECONDS_RISKED)
        return self._credit > 0

    def publish_counts(self) -> None:
        rows, self._rows = self._rows, dict.fromkeys(self._rows, 0)
        for outcome, count in rows.items():
            metrics.tower_rows.labels(outcome).inc(count)

    def _towers(self, candidates: Inputs) -> Tensors:
        hashes = self._hashes(candidates)
        slots, lacking = self._slots.find(hashes)
        towers = {name: table.take(slots, axis=0) for name, table in self._tables.items()}
        self._credit += self._gain * len(slots)
        self._rows["kept"] += len(slots) - len(lacking)
        if lacking:
            self._rows["computed"] += len(lacking)
            started, rows = monotonic(), np.array(lacking)
            for name, values in self._work_out(candidates, hashes, rows).items():
                towers[name][rows] = values
            self._credit -= min(monotonic() - started, 2 * _MOST_SECONDS_RISKED)  # any more was the machine's stall
        return towers

    def _work_out(self, candidates: Inputs, hashes: Numbers, rows: Numbers) -> Tensors:
        towers = self._graph.outputs({name: block[rows] for name, block in candidates.items()})
        slots = np.array(self._slots.take(hashes[rows]))
        for name, values in towers.items():
            self._tables[name][slots] = values
        return towers

    def fill(self, candidates: Inputs) -> None:
        """Before any traffic. What came first is not pushed out."""
        hashes = self._hashes(candidates)
        if len(self._slots) + len(hashes) <= self._slots.capacity:
            self._work_out(candidates, hashes, np.arange(len(hashes)))

    def forgetting(self) -> Iterator[None]:
        """Each step frees a little. Requests that still hold this version take the slate graph."""
        while not self._lock.acquire(blocking=False):
            yield
        for table in self._tables.values():
            yield from mmap_arrays.freeing(table, len(self._slots))

    def _hashes(self, candidates: Inputs) -> Numbers:
        """Sums with random factors, which wrap around. A list's padding adds nothing."""
        hashes: Numbers = reduce(
            np.add, [ids.dot(self._factors[name][: ids.shape[1]]) for name, ids in candidates.items()]
        )
        return hashes
