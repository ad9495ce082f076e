"""Count values and sample numbers, to learn the encoder."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import parallel_map
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField, in_buckets
from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Schema
from clickscore.values.hashing import NO_HASH, Hashes
from clickscore_training.config import TrainingConfig

_SAMPLED_ROWS = 200_000


class ValueCounts:
    """Counts by hash, in 16 bytes for each distinct value."""

    def __init__(self) -> None:
        self._hashes, self._counts = [np.empty(0, np.uint64)], [np.empty(0)]

    def add(self, hashes: Hashes, counts: NDArray[np.int64]) -> None:
        self._hashes.append(hashes)
        self._counts.append(counts.astype(np.float64))
        if sum(map(len, self._hashes)) > 2 * len(self._hashes[0]):  # so the total work stays n log n
            self._merge()

    def _merge(self) -> None:
        hashes, inverse = np.unique(np.concatenate(self._hashes), return_inverse=True)
        self._hashes, self._counts = (
            [hashes],
            [np.bincount(inverse, np.concatenate(self._counts)).astype(np.float64)],
        )

    def frequent(self, min_count: int, most: int | None, inherited: Hashes) -> Hashes:
        """Sorted. Inherited values stay, unless `most` needs their room for values that are in use now."""
        self.add(inherited, np.zeros(len(inherited), np.int64))
        self._merge()
        hashes, counts = self._hashes[0], self._counts[0]
        kept = np.flatnonzero(((counts >= min_count) | np.isin(hashes, inherited)) & (hashes != NO_HASH))
        if most and len(kept) > most:
            kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[:most]])
        return np.array(hashes[kept], np.uint64)


class VocabularyBuilder:
    def __init__(self, schema: Schema, training: TrainingConfig) -> None:
        self._schema, self._training = schema, training
        self._owners = {
            name: feature.shares or name
            for name, feature in schema.features.items()
            if feature.type in ("category", "list")
        }
        self._tallies = {owner: ValueCounts() for owner in self._owners.values()}
        self._samples = {name: np.empty(0) for name, feature in schema.features.items() if feature.type == "number"}
        self._draws = np.empty(0)

    def count(self, readings: Mapping[str, ParsedColumn]) -> None:
        def count_for(owner: str) -> None:
            for reading in [readings[name] for name, own in self._owners.items() if own == owner]:
                counts = np.bincount(reading.codes)
                hashes = in_buckets(reading.values, self._schema.features[owner].hash_buckets)
                self._tallies[owner].add(hashes, counts.repeat(reading.lengths) if len(reading.lengths) else counts)

        parallel_map(count_for, self._tallies)

    def sample(self, readings: Mapping[str, ParsedColumn], draws: NDArray[np.float64]) -> None:
        """Keep the numbers of the rows with the highest draws, however the log is cut into chunks."""
        joins = draws > (self._draws.min() if len(self._draws) == _SAMPLED_ROWS else -1)
        draws = np.concatenate([self._draws, draws[joins]])
        kept = np.argpartition(draws, max(0, len(draws) - _SAMPLED_ROWS))[-_SAMPLED_ROWS:]
        self._draws = draws[kept]
        for name, sample in self._samples.items():
            self._samples[name] = np.concatenate([sample, readings[name].values[joins]])[kept]

    def encoder(self, inherited: Mapping[str, Field]) -> Encoder:
        """`inherited` fields, from a warm start, keep their values and their bucket edges."""
        vocabularies, edges = {}, {}
        for name, feature in self._schema.features.items():
            earlier = inherited.get(name)
            if isinstance(earlier, NumberField):
                edges[name] = earlier.edges
            elif isinstance(feature.buckets, tuple):
                edges[name] = list(feature.buckets)
            elif feature.type == "number":
                edges[name] = quantile_edges(self._samples[name], feature.buckets or self._training.buckets)
            elif name in self._tallies:
                vocabularies[name] = self._tallies[name].frequent(
                    feature.min_count or self._training.min_count,
                    feature.max_values or self._training.max_values,
                    earlier.hashes if isinstance(earlier, CategoryField) else np.empty(0, np.uint64),
                )
        return Encoder(self._schema, vocabularies, edges)


def quantile_edges(sample: NDArray[np.float64], buckets: int) -> list[float]:
    """Edges that share the rows evenly. A very common value gets one bucket, and the rest share the others.

    Each lies halfway between two values that were seen, so that rounding cannot move a value across it.
    """
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    cuts = np.arange(1, len(values))
    if len(values) > buckets:
        share = counts.sum() / buckets
        for _ in range(50):
            share = np.minimum(counts, share).sum() / buckets
        weights = np.minimum(counts, share)
        cuts = 1 + np.flatnonzero(np.diff((weights.cumsum() - weights / 2) // share))
    return [float(edge) for edge in np.unique(values[cuts - 1] / 2 + values[cuts] / 2)]
