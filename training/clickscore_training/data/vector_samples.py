"""Samples a log's vectors, to fit the scaling that standardises them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.fields import Field, VectorField
from clickscore.encoding.parsing import ParsedColumn
from clickscore.encoding.vectors import Scaling
from clickscore.schema import Schema
from clickscore.values.vectors import is_given

_SAMPLED_VECTORS = 4096  # of each feature; more give a truer scaling, and take more memory


class VectorSamples:
    """For each vector feature, the vectors of the rows that have the highest draws, however the log is cut."""

    def __init__(self, schema: Schema) -> None:
        self._samples = {
            name: (np.empty(0), np.empty((0, feature.size or 0), np.float32))
            for name, feature in schema.vectors.items()
        }

    def add(self, parsed: Mapping[str, ParsedColumn], draws: NDArray[np.float64]) -> None:
        for name, (kept_draws, kept) in self._samples.items():
            vectors, codes, _ = parsed[name]
            rows = np.flatnonzero(is_given(vectors)[codes])
            rows = rows[np.argsort(draws[rows])[-_SAMPLED_VECTORS:]]
            all_draws = np.concatenate([kept_draws, draws[rows]])
            chosen = np.argsort(all_draws)[-_SAMPLED_VECTORS:]
            self._samples[name] = all_draws[chosen], np.concatenate([kept, vectors[codes[rows]]])[chosen]

    def scalings(self, inherited: Mapping[str, Field]) -> dict[str, Scaling]:
        """Fit each feature's scaling. An `inherited` field keeps its own, since a warm start's weights depend on it."""
        return {
            name: earlier.scaling if isinstance(earlier := inherited.get(name), VectorField) else Scaling.fit(sample)
            for name, (_, sample) in self._samples.items()
        }
