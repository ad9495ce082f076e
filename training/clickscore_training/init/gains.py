"""What each undecided column would add to the enabled ones, by a quick additive model on a sample of the log."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore.encoding.parsing import ParsedColumn
from clickscore.runtime.session import probabilities
from clickscore.schema import Schema
from clickscore.values.times import SECOND
from clickscore_training.data.click_log import Impressions
from clickscore_training.data.vocabulary import quantile_edges

Floats = NDArray[np.float64]

_SAMPLED_ROWS = 200_000
_ROUNDS, _PRIOR, _BUCKETS, _JUDGED_SHARE = 4, 5.0, 16, 0.25  # a larger prior trusts rare values less


class Gains:
    def __init__(self, schema: Schema, log_rows: int) -> None:
        self._schema, self._share = schema, _SAMPLED_ROWS / log_rows
        self._values: dict[str, list[NDArray[Any]]] = {name: [] for name in schema.features}
        self._clicks: list[NDArray[np.bool_]] = []
        self._order: list[Floats] = []

    def add(self, rows: Impressions, readings: Mapping[str, ParsedColumn]) -> None:
        kept = rows.draws < self._share
        self._clicks.append(rows.labels.clicks[kept])
        self._order.append((rows.labels.times if self._schema.time else rows.draws)[kept].astype(np.float64))
        for name, reading in readings.items():
            kind, values = self._schema.features[name].type, reading.values
            if kind == "list":  # by its last member
                values = values[reading.lengths.cumsum() - 1]
            elif kind == "timestamp":
                values = values // (3600 * SECOND) % 24
            self._values[name].append(values[kept] if kind == "number" else values[reading.codes[kept]])

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def of(self, undecided: Iterable[str], without: Collection[str]) -> dict[str, float]:
        """The rise in AUC on the latest rows, or on random ones, when each is added alone to the other features."""
        clicks, order, undecided = np.concatenate(self._clicks), np.concatenate(self._order), list(undecided)
        is_fitted = np.argsort(np.argsort(order, kind="stable")) < (1 - _JUDGED_SHARE) * len(order)
        if not undecided or any(len(np.unique(clicks[rows])) < 2 for rows in (is_fitted, ~is_fitted)):
            return {}
        rate = clicks[is_fitted].mean()

        def fitted(logits: Floats, names: Iterable[str]) -> Floats:
            terms = [(groups, np.zeros(groups.max() + 1)) for groups in map(self._groups, names)]
            for groups, weights in terms * _ROUNDS:  # one Newton step for one feature's weights at a time
                scores = probabilities(logits)
                slope = np.bincount(groups, is_fitted * (clicks - scores)) - _PRIOR * weights
                step = np.clip(slope / (np.bincount(groups, is_fitted * scores * (1 - scores)) + _PRIOR), -1, 1)
                weights += step
                logits = logits + step[groups]
            return logits

        def auc(logits: Floats) -> float:
            return float(roc_auc_score(clicks[~is_fitted], logits[~is_fitted]))

        enabled = [name for name in self._values if name not in undecided and name not in without]
        base = fitted(np.full(len(clicks), np.log(rate / (1 - rate))), enabled)
        return {name: auc(fitted(base, [name])) - auc(base) for name in undecided}

    def _groups(self, name: str) -> NDArray[np.intp]:
        values = np.concatenate(self._values[name])
        if self._schema.features[name].type == "number":
            values = np.where(np.isnan(values), -1, np.searchsorted(quantile_edges(values, _BUCKETS), values))
        return np.unique(values, return_inverse=True)[1]
