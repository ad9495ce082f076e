"""Count one version's scores and feature states, many requests at a time."""

from collections.abc import Sequence

import numpy as np

from clickscore.encoding.encoder import Encoder, InputSpec
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.runtime.session import Scores
from clickscore_service.features.encoded import EncodedRequest, joined
from clickscore_service.observability import metrics

_SCORE_BOUNDS = np.array([0.0001, 0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, np.inf])
_BOUND_LABELS = [f"{bound:g}" for bound in _SCORE_BOUNDS[:-1]] + ["+Inf"]
_MOST_WAITING_ROWS, _ROWS_A_REQUEST_WEIGHS = 8000, 20  # so that counting them delays nobody by much
_MEMBERS_A_ROW_WEIGHS = 64  # more counts less often; fewer lets go of long lists sooner
_LISTS_AT_ONCE = 1024  # more needs fewer calls, and fewer needs less memory


class _States:
    """Counts for the fields of one block."""

    def __init__(self, model: str, block: InputSpec) -> None:
        self.block = block
        self._labels = [
            (model, field.name, state) for state in ("known", "missing", "unseen") for field in block.fields
        ]
        self._special = np.array([[field.missing, field.unseen] for field in block.fields], np.int32).T[..., None]
        self._counts = np.zeros((3, len(block.fields)), np.int64)

    def add(self, parts: list[IdArray]) -> None:
        columns = np.concatenate(parts, axis=None)[None] if self.block.is_list else np.concatenate(parts).T.copy()
        special = np.bitwise_count(np.packbits(columns == self._special, axis=2)).sum(axis=2, dtype=np.int64)
        given = np.count_nonzero(columns != PADDING) if self.block.is_list else columns.shape[1]
        self._counts[0] += given - special.sum(axis=0)
        self._counts[1:] += special

    def add_packed(self, lists: Sequence[bytes]) -> None:
        for start in range(0, len(lists), _LISTS_AT_ONCE):
            self.add([np.frombuffer(b"".join(lists[start : start + _LISTS_AT_ONCE]), np.int32)])

    def publish(self) -> None:
        for labels, count in zip(self._labels, self._counts.ravel().tolist(), strict=True):
            metrics.feature_values.labels(*labels).inc(count)
        self._counts[:] = 0


class DriftCounter:
    """It holds no series, so one that is dropped, or that shares its number with another, leaves nothing wrong."""

    def __init__(self, name: str, version: int, encoder: Encoder) -> None:
        self.labels, self._states = (name, str(version)), [_States(name, block) for block in encoder.input_specs()]
        self.features = {(name, field.name) for block in encoder.input_specs() for field in block.fields}
        self._buckets, self._sum = np.zeros(len(_SCORE_BOUNDS), np.int64), 0.0
        self._requests: list[EncodedRequest] = []
        self._scores: list[Scores] = []
        self._rows = 0

    def note(self, request: EncodedRequest | None, scores: Scores) -> None:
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
            self._sum += float(scores.sum())
            self._buckets += scores.searchsorted(_SCORE_BOUNDS, "right")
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
        metrics.score_sum.labels(*self.labels).inc(self._sum)
        for bound, count in zip(_BOUND_LABELS, self._buckets.tolist(), strict=True):
            metrics.scores.labels(*self.labels, bound).inc(count)
        self._buckets[:], self._sum = 0, 0.0

    def retire(self) -> None:
        """Publish the last counts. The next `publish_drift` drops the series that only this version had."""
        self.flush()


def publish_drift(loaded: Sequence[DriftCounter]) -> None:
    """Bring the series of the loaded versions up to date, and drop all others."""
    for drift in loaded:
        drift.flush()
    metrics.keep_versions({each.labels for each in loaded}, set().union(*(each.features for each in loaded)))
