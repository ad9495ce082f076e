"""Count one version's scores and feature states, many requests at a time."""

from contextlib import suppress

import numpy as np

from clickscore.bundles.runtime import Scores
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import PADDING
from clickscore_service import metrics
from clickscore_service.features.lookup import Encoded

_SCORE_BOUNDS = (
    0.0001,
    0.0003,
    0.001,
    0.002,
    0.005,
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.35,
    0.5,
    0.75,
    float("inf"),
)
_BOUND_LABELS = [f"{bound:g}" for bound in _SCORE_BOUNDS[:-1]] + ["+Inf"]
_MOST_WAITING_ROWS = 50_000


class Drift:
    def __init__(self, name: str, version: int, encoder: Encoder) -> None:
        self._name, self._version, self._blocks = name, str(version), encoder.blocks()
        self._waiting: list[tuple[Encoded | None, Scores]] = []
        self._rows = 0

    def note(self, request: Encoded | None, scores: Scores) -> None:
        """Without `request`, as for a shadow, only the scores are counted."""
        self._waiting.append((request, scores))
        self._rows += len(scores)
        if self._rows > _MOST_WAITING_ROWS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._rows = self._waiting, [], 0
        if not waiting:
            return
        scores = np.concatenate([own for _, own in waiting])
        metrics.score_sum.labels(self._name, self._version).inc(scores.sum())
        for bound, label in zip(_SCORE_BOUNDS, _BOUND_LABELS, strict=True):
            metrics.scores.labels(self._name, self._version, label).inc(int(np.count_nonzero(scores <= bound)))
        requests = [request for request, _ in waiting if request]
        for block in self._blocks if requests else ():
            parts = [
                (request.context if block.side == "context" else request.candidates)[block.name] for request in requests
            ]
            columns = np.concatenate(parts, axis=None)[None] if block.is_list else np.concatenate(parts).T.copy()
            for field, ids in zip(block.fields, columns, strict=True):
                missing, unseen, padding = (
                    np.count_nonzero(ids == row) for row in (field.missing, field.unseen, PADDING)
                )
                counts = {
                    "missing": missing,
                    "unseen": unseen,
                    "known": len(ids) - missing - unseen - padding,
                }
                for state, count in counts.items():
                    metrics.feature_values.labels(self._name, field.name, state).inc(int(count))

    def retire(self) -> None:
        """Shared files cannot forget a series, so with several workers a scrape leaves it out instead."""
        self.flush()
        if not metrics.SHARED_FOLDER:
            with suppress(KeyError):
                metrics.score_sum.remove(self._name, self._version)
                for label in _BOUND_LABELS:
                    metrics.scores.remove(self._name, self._version, label)
