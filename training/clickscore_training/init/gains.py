"""Estimates the AUC that each undecided column would add to the enabled ones, to rank them for the user.

The model is a logistic regression with a weight for each value of each feature, on a sample of the log. It is quick,
and blind to what a column adds only by interacting with others.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore.encoding.parsing import ParsedColumn
from clickscore.runtime.session import probabilities
from clickscore.schema import Schema
from clickscore.values.times import SECOND
from clickscore_training.data.click_log import LogChunk
from clickscore_training.data.vocabulary import quantile_edges

Floats = NDArray[np.float64]

_SAMPLED_ROWS = 200_000  # more gives steadier gains, and takes more time and memory
_ROUNDS = 4  # passes over the features; more converges further, and is slower
_L2 = 5.0  # the penalty on each weight; more trusts rare values less, and less overfits them
_BUCKETS = 16  # for a number; more follows a finer curve, with fewer rows for each weight
_HELD_OUT_SHARE = 0.25  # more measures the AUC more steadily, and leaves fewer rows to fit


class GainEstimator:
    """Samples the log's rows as they are read, and then estimates gains on that sample."""

    def __init__(self, schema: Schema, num_log_rows: int) -> None:
        self._schema = schema
        self._sampled_share = _SAMPLED_ROWS / num_log_rows
        # Each list has an array for each chunk.
        self._values: dict[str, list[NDArray[Any]]] = {
            name: [] for name in schema.features if name not in schema.vectors
        }
        self._clicks: list[NDArray[np.bool_]] = []
        self._sort_keys: list[Floats] = []  # times, or else draws; the rows with the highest are held out

    def add(self, rows: LogChunk, parsed: Mapping[str, ParsedColumn]) -> None:
        """Sample a chunk. A list is reduced to its last member, and a timestamp to its hour of the day in UTC."""
        kept = rows.draws < self._sampled_share
        self._clicks.append(rows.labels.clicks[kept])
        self._sort_keys.append((rows.labels.times if self._schema.time else rows.draws)[kept].astype(np.float64))
        for name in self._values:
            column = parsed[name]
            kind, values = self._schema.features[name].type, column.values
            if kind == "list":
                values = values[column.lengths.cumsum() - 1]
            elif kind == "timestamp":
                values = values // (3600 * SECOND) % 24
            self._values[name].append(values[kept] if kind == "number" else values[column.codes[kept]])

    @property
    def names(self) -> list[str]:
        """The features that were sampled. Vectors are not, since this model has no weights for them."""
        return list(self._values)

    def num_distinct(self, name: str) -> int:
        """The number of a feature's values in the sample."""
        return int(self._codes(name).max()) + 1

    def estimate(self, undecided: Collection[str], without: Collection[str]) -> dict[str, float]:
        """The rise in held-out AUC when each undecided feature is added alone to the base model.

        The base model has every feature that is neither undecided nor in `without`. The result is empty if the fitted
        or the held-out rows have one class only.
        """
        clicks, sort_keys = np.concatenate(self._clicks), np.concatenate(self._sort_keys)
        ranks = np.argsort(np.argsort(sort_keys, kind="stable"))
        is_train = ranks < (1 - _HELD_OUT_SHARE) * len(ranks)
        if not undecided or any(len(np.unique(clicks[mask])) < 2 for mask in (is_train, ~is_train)):
            return {}
        rate = clicks[is_train].mean()

        def fit(logits: Floats, names: Iterable[str]) -> Floats:
            """Fit these features on top of fixed logits, and return the new logits of all rows."""
            terms = [(codes, np.zeros(codes.max() + 1)) for codes in map(self._codes, names)]
            for codes, weights in terms * _ROUNDS:  # one Newton step for one feature's weights at a time
                scores = probabilities(logits)
                gradient = np.bincount(codes, is_train * (clicks - scores)) - _L2 * weights
                curvature = np.bincount(codes, is_train * scores * (1 - scores)) + _L2
                step = np.clip(gradient / curvature, -1, 1)  # a full step overshoots where scores are near 0 or 1
                weights += step
                logits = logits + step[codes]
            return logits

        def auc(logits: Floats) -> float:
            return float(roc_auc_score(clicks[~is_train], logits[~is_train]))

        enabled = [name for name in self._values if name not in undecided and name not in without]
        base = fit(np.full(len(clicks), np.log(rate / (1 - rate))), enabled)
        return {name: auc(fit(base, [name])) - auc(base) for name in undecided}

    def _codes(self, name: str) -> NDArray[np.intp]:
        """Each sampled row's index into a feature's distinct values, or into a number's buckets."""
        values = np.concatenate(self._values[name])
        if self._schema.features[name].type == "number":
            values = np.where(np.isnan(values), -1, np.searchsorted(quantile_edges(values, _BUCKETS), values))
        return np.unique(values, return_inverse=True)[1]
