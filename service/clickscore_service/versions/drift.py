"""Count one version's scores and feature states, many requests at a time."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from clickscore.bundles.runtime import Scores
from clickscore.encoding.encoder import Block, Encoder
from clickscore.encoding.ragged import PADDING, Rows
from clickscore_service import metrics
from clickscore_service.features.encoded import Encoded, joined

_SCORE_BOUNDS = np.array([0.0001, 0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, np.inf])
_BOUND_LABELS = [f"{bound:g}" for bound in _SCORE_BOUNDS[:-1]] + ["+Inf"]
_MOST_WAITING_ROWS, _ROWS_A_REQUEST_WEIGHS = 8000, 20  # so that counting them delays nobody by much
_MEMBERS_A_ROW_WEIGHS = 64  # more counts less often; fewer lets go of long lists sooner
_LISTS_AT_ONCE = 1024  # more needs fewer calls, and fewer needs less memory


class _States:
    """Counts for the fields of one block."""

    def __init__(self, model: str, block: Block) -> None:
        self.block = block
        self._counters = [
            metrics.feature_values.labels(model, field.name, state)
            for state in ("known", "missing", "unseen")
            for field in block.fields
        ]
        self._special = np.array([[field.missing, field.unseen] for field in block.fields], np.int32).T[..., None]
        self._counts = np.zeros((3, len(block.fields)), np.int64)

    def add(self, parts: list[Rows]) -> None:
        columns = np.concatenate(parts, axis=None)[None] if self.block.is_list else np.concatenate(parts).T.copy()
        special = np.bitwise_count(np.packbits(columns == self._special, axis=2)).sum(axis=2, dtype=np.int64)
        given = np.count_nonzero(columns != PADDING) if self.block.is_list else columns.shape[1]
        self._counts[0] += given - special.sum(axis=0)
        self._counts[1:] += special

    def add_packed(self, lists: Sequence[bytes]) -> None:
        for start in range(0, len(lists), _LISTS_AT_ONCE):
            self.add([np.frombuffer(b"".join(lists[start : start + _LISTS_AT_ONCE]), np.int32)])

    def publish(self) -> None:
        for counter, count in zip(self._counters, self._counts.ravel().tolist(), strict=True):
            if count:
                counter.inc(count)
        self._counts[:] = 0


class Drift:
    def __init__(self, name: str, version: int, encoder: Encoder) -> None:
        self._labels, self._states = (name, str(version)), [_States(name, block) for block in encoder.blocks()]
        self._buckets = [metrics.scores.labels(*self._labels, label) for label in _BOUND_LABELS]
        self._sum = metrics.score_sum.labels(*self._labels)
        self._requests: list[Encoded] = []
        self._scores: list[Scores] = []
        self._rows = 0

    def note(self, request: Encoded | None, scores: Scores) -> None:
        """Without `request`, as for a shadow, only the scores are counted."""
        if request:
            self._requests.append(request)
            for own in request.lists:
                self._rows += request.rows * request.widths[own] // _MEMBERS_A_ROW_WEIGHS
        self._scores.append(scores)
        self._rows += len(scores) + _ROWS_A_REQUEST_WEIGHS
        if self._rows > _MOST_WAITING_ROWS:
            self._count()

    def _count(self) -> None:
        if self._scores:
            scores = np.sort(np.concatenate(self._scores))
            self._sum.inc(float(scores.sum()))
            for bucket, count in zip(self._buckets, scores.searchsorted(_SCORE_BOUNDS, "right").tolist(), strict=True):
                bucket.inc(count)
        if self._requests:
            self._count_states()
        self._requests, self._scores, self._rows = [], [], 0

    def _count_states(self) -> None:
        lists = joined([each.lists for each in self._requests])
        for states in self._states:
            side, name = states.block.side, states.block.name
            if name in lists:
                states.add_packed(lists[name])
            else:
                states.add([(each.context if side == "context" else each.singles)[name] for each in self._requests])

    def flush(self) -> None:
        self._count()
        for states in self._states:
            states.publish()

    def retire(self) -> None:
        """Shared files cannot forget a series, so with several workers a scrape leaves it out instead."""
        self.flush()
        if not metrics.SHARED_FOLDER:
            with suppress(KeyError):
                metrics.score_sum.remove(*self._labels)
                for label in _BOUND_LABELS:
                    metrics.scores.remove(*self._labels, label)
