"""The tower cache: the part of the model's work that depends on a candidate alone, kept between requests.

A tower is a function of a candidate's encoded row, and is kept under a 64-bit hash of that row. So none is ever stale.
"""

from functools import reduce
from threading import Lock
from time import monotonic

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.runtime.session import Session, Tensors
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_service.inference.hash_index import BYTES_PER_SLOT, HashIndex, Int64s, mmap_zeros
from clickscore_service.observability import metrics

# The share of all time that misses may take beyond what hits have gained. More fills the cache, or follows a change in
# the ads, sooner; less slows traffic that never repeats an ad less.
_SHARE_RISKED_WHILE_FILLING, _SHARE_RISKED_WHEN_FULL = 0.15, 0.02
_MAX_CREDIT_SECONDS = 0.01  # that can be saved up: more absorbs a larger burst of misses, and delays those requests
_SECONDS_TO_FETCH_A_BYTE = 1e-10  # of a cached tower, as measured


class TowerCache:
    """One version's towers. The oldest leave first. Safe to call from several threads.

    A miss costs several times what a hit saves. So misses are paid from a credit, which hits earn and which grows by a
    small share of all time. Traffic that seldom repeats an ad runs out of it, and stays on the slate graph.
    """

    def __init__(self, session: Session, example: Inputs, max_bytes: int, seconds_saved: float) -> None:
        """`seconds_saved` is what the head takes less than the slate graph, for a row."""
        self._session, self._lock = session, Lock()
        towers = session.outputs(example)
        self._entry_bytes = BYTES_PER_SLOT + sum(values[:1].nbytes for values in towers.values())
        capacity = max(1, max_bytes // self._entry_bytes)
        self._tables = {
            name: mmap_zeros((capacity, *values.shape[1:]), values.dtype) for name, values in towers.items()
        }
        self._gain = seconds_saved - self._entry_bytes * _SECONDS_TO_FETCH_A_BYTE
        self._slots, random = HashIndex(capacity), np.random.default_rng()
        self._factors = {
            name: random.integers(2**63, size=max(ids.shape[1], MAX_LIST_LENGTH)) * 2 + 1
            for name, ids in example.items()
        }
        self._credit, self._credited_at = _MAX_CREDIT_SECONDS, monotonic()
        self._row_counts = dict.fromkeys(["kept", "computed", "skipped"], 0)

    @property
    def bytes(self) -> int:
        return len(self._slots) * self._entry_bytes

    def get(self, candidates: Inputs) -> Tensors | None:
        """The candidates' towers, computed where they are not cached; or None if the slate graph is quicker."""
        if self._lock.acquire(blocking=False):
            try:
                if self._has_credit():
                    return self._look_up(candidates)
            finally:
                self._lock.release()
        self._row_counts["skipped"] += len(next(iter(candidates.values())))
        return None

    def _has_credit(self) -> bool:
        share = _SHARE_RISKED_WHILE_FILLING if len(self._slots) < self._slots.capacity else _SHARE_RISKED_WHEN_FULL
        before, self._credited_at = self._credited_at, monotonic()
        self._credit = min(self._credit + share * (self._credited_at - before), _MAX_CREDIT_SECONDS)
        return self._credit > 0

    def publish_counts(self) -> None:
        counts, self._row_counts = self._row_counts, dict.fromkeys(self._row_counts, 0)
        for outcome, count in counts.items():
            metrics.tower_rows.labels(outcome).inc(count)

    def _look_up(self, candidates: Inputs) -> Tensors:
        hashes = self._hashes(candidates)
        slots, misses = self._slots.find(hashes)
        towers = {name: table.take(slots, axis=0) for name, table in self._tables.items()}
        self._credit += self._gain * len(slots)
        self._row_counts["kept"] += len(slots) - len(misses)
        if misses:
            self._row_counts["computed"] += len(misses)
            started, indices = monotonic(), np.array(misses)
            for name, values in self._compute(candidates, hashes, indices).items():
                towers[name][indices] = values
            self._credit -= min(monotonic() - started, 2 * _MAX_CREDIT_SECONDS)  # any more was the machine's stall
        return towers

    def _compute(self, candidates: Inputs, hashes: Int64s, indices: Int64s) -> Tensors:
        towers = self._session.outputs({name: ids[indices] for name, ids in candidates.items()})
        slots = np.array(self._slots.insert(hashes[indices]))
        for name, values in towers.items():
            self._tables[name][slots] = values
        return towers

    def fill(self, candidates: Inputs) -> None:
        """Cache some candidates' towers before any traffic. What came first is not pushed out."""
        hashes = self._hashes(candidates)
        if len(self._slots) + len(hashes) <= self._slots.capacity:
            self._compute(candidates, hashes, np.arange(len(hashes)))

    def _hashes(self, candidates: Inputs) -> Int64s:
        """Each candidate's hash: its ids times random factors, summed with wrap-around.

        Padding adds nothing, and a vector's floats count as the integers that have their bits.
        """
        hashes: Int64s = reduce(
            np.add, [ids.view(np.int32).dot(self._factors[name][: ids.shape[1]]) for name, ids in candidates.items()]
        )
        return hashes
