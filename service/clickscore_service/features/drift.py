"""Count one version's scores, and how often each feature is known, missing or unseen, for the drift metrics.

Requests are buffered and counted many at a time, since NumPy's fixed cost for a call would dwarf one request's work.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from clickscore.encoding.encoder import Encoder, InputSpec
from clickscore.encoding.ragged import PADDING, IdArray
from clickscore.runtime.outputs import LOGIT
from clickscore.runtime.session import Scores
from clickscore_service.features.encoded import ID_BYTES, EncodedRequest, concat_lists
from clickscore_service.observability import metrics

# The upper bounds of the score histogram's buckets. More show a smaller shift, and each is a series for each version.
_SCORE_BOUNDS = np.array([0.0001, 0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, np.inf])
_BOUND_LABELS = [f"{bound:g}" for bound in _SCORE_BOUNDS[:-1]] + ["+Inf"]

# The buffer is counted once it is this full. More costs less for each row; less holds the event loop more briefly.
_MAX_BUFFERED_ROWS = 8000
_ROWS_PER_REQUEST = 20  # a request fills the buffer like this many more rows; more counts small requests sooner
_MEMBERS_PER_ROW = 64  # list members or floats that fill it like a row; more counts less often, fewer frees them sooner
_LISTS_PER_COUNT = 1024  # more needs fewer NumPy calls, and fewer needs less memory


class _StateCounter:
    """Counts the known, missing and unseen values of each field of one model input."""

    def __init__(self, model: str, spec: InputSpec) -> None:
        self.spec = spec
        self._labels = [(model, field.name, state) for state in ("known", "missing", "unseen") for field in spec.fields]
        # Each field's ids for missing and for unseen: (2, fields, 1).
        self._special_ids = np.array([[field.missing, field.unseen] for field in spec.fields], np.int32).T[..., None]
        self._counts = np.zeros((3, len(spec.fields)), np.int64)  # in the order of the labels

    def add(self, parts: list[IdArray]) -> None:
        """Count arrays of this input's ids: each (rows, fields), or of any shape for a list."""
        # (fields, values), contiguous along the values so that they are compared and packed quickly.
        ids = np.concatenate(parts, axis=None)[None] if self.spec.is_list else np.concatenate(parts).T.copy()
        # (2, fields). Counting packed bits is quicker than summing booleans.
        num_special = np.bitwise_count(np.packbits(ids == self._special_ids, axis=2)).sum(axis=2, dtype=np.int64)
        num_values = np.count_nonzero(ids != PADDING) if self.spec.is_list else ids.shape[1]
        self._counts[0] += num_values - num_special.sum(axis=0)
        self._counts[1:] += num_special

    def add_packed(self, lists: Sequence[bytes]) -> None:
        """Count the members of packed lists, without padding them."""
        for start in range(0, len(lists), _LISTS_PER_COUNT):
            self.add([np.frombuffer(b"".join(lists[start : start + _LISTS_PER_COUNT]), np.int32)])

    def publish(self) -> None:
        """Add the counts to the metrics, and start again from zero."""
        for labels, count in zip(self._labels, self._counts.ravel().tolist(), strict=True):
            metrics.feature_values.labels(*labels).inc(count)
        self._counts[:] = 0


class _ScoreCounter:
    """Counts one output's scores in a histogram's buckets, and adds them up."""

    def __init__(self, output: str, version_labels: tuple[str, str]) -> None:
        self.output, self._labels = output, version_labels
        self._cumulative_buckets = np.zeros(len(_SCORE_BOUNDS), np.int64)
        self._sum = 0.0

    def add(self, parts: list[Scores]) -> None:
        scores = np.sort(np.concatenate(parts))
        self._sum += float(scores.sum())
        self._cumulative_buckets += scores.searchsorted(_SCORE_BOUNDS, "right")

    def publish(self) -> None:
        """Add the counts to the metrics, and start again from zero."""
        metrics.score_sums[self.output].labels(*self._labels).inc(self._sum)
        for bound, count in zip(_BOUND_LABELS, self._cumulative_buckets.tolist(), strict=True):
            metrics.score_buckets[self.output].labels(*self._labels, bound).inc(count)
        self._cumulative_buckets[:], self._sum = 0, 0.0


class DriftCounter:
    """One version's counts of scores and feature states since they were last published. Use it on the event loop only.

    It looks its metric series up at each flush and holds none. So a counter that is dropped, or that shares its version
    number with another, leaves nothing wrong.
    """

    def __init__(self, name: str, version: int, encoder: Encoder, outputs: Sequence[str]) -> None:
        self._state_counters = [_StateCounter(name, spec) for spec in encoder.input_specs()]
        self.version_labels = (name, str(version))
        self.feature_labels = {(name, field.name) for spec in encoder.input_specs() for field in spec.fields}
        self._score_counters = [_ScoreCounter(output, self.version_labels) for output in outputs]
        self._requests: list[EncodedRequest] = []
        self._scores: list[Mapping[str, Scores]] = []
        self._buffered_rows = 0

    def observe(self, request: EncodedRequest | None, scores: Mapping[str, Scores]) -> None:
        """Buffer a scored request for counting. Without `request`, as for a shadow, only the scores are counted.

        `scores` are by the graph's output. Neither is copied, so the caller must not change them afterwards.
        """
        if request:
            self._requests.append(request)
            for name in request.candidate_lists:
                self._buffered_rows += request.num_rows * request.list_widths[name] // _MEMBERS_PER_ROW
            for packed in request.candidate_vectors.values():
                self._buffered_rows += request.num_rows * len(packed[0]) // (ID_BYTES * _MEMBERS_PER_ROW)
        self._scores.append(scores)
        self._buffered_rows += len(scores[LOGIT]) + _ROWS_PER_REQUEST
        if self._buffered_rows > _MAX_BUFFERED_ROWS:
            self._count_buffer()

    def _count_buffer(self) -> None:
        if self._scores:
            for counter in self._score_counters:
                counter.add([scores[counter.output] for scores in self._scores])
        if self._requests:
            self._count_states()
        self._requests, self._scores, self._buffered_rows = [], [], 0

    def _count_states(self) -> None:
        lists = concat_lists([request.candidate_lists for request in self._requests])
        for counter in self._state_counters:
            side, name = counter.spec.side, counter.spec.name
            if name in lists:
                counter.add_packed(lists[name])
            else:
                counter.add(
                    [
                        (request.context if side == "context" else request.candidate_fields)[name]
                        for request in self._requests
                    ]
                )

    def flush(self) -> None:
        """Count what is buffered, and add all counts to the metrics."""
        self._count_buffer()
        for counter in self._state_counters:
            counter.publish()
        for score_counter in self._score_counters:
            score_counter.publish()


def publish_drift(counters: Sequence[DriftCounter]) -> None:
    """Bring the series of the loaded versions up to date, and drop all others. `counters` has one for each version."""
    for counter in counters:
        counter.flush()
    metrics.keep_versions(
        {counter.version_labels for counter in counters}, set().union(*(counter.feature_labels for counter in counters))
    )
