"""The first pass over the log: count values and sample numbers, to learn the encoder."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.keys import NO_HASH, Hashes, value_hash
from clickscore.data.values import number, reader_of, text_hash
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField
from clickscore.schema import Feature, Schema
from clickscore_training.config import Training
from clickscore_training.dataset.log import Impressions

_SAMPLED_ROWS = 200_000


class Tally:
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

    def frequent(self, min_count: int) -> Hashes:
        self._merge()
        hashes: Hashes = self._hashes[0][(self._counts[0] >= min_count) & (self._hashes[0] != NO_HASH)]
        return hashes


class Statistics:
    def __init__(self, schema: Schema, training: Training) -> None:
        self._schema, self._training = schema, training
        numbers = [name for name, feature in schema.features.items() if feature.type == "number"]
        self._tallies = {name: Tally() for name in schema.features if name not in numbers}
        self._samples = {name: np.empty(0) for name in numbers}
        self._draws = np.empty(0)

    def add(self, rows: Impressions) -> None:
        """Values are counted in whatever rows are given; bucket edges come from training rows alone."""
        for name, tally in self._tallies.items():
            tally.add(*_counts(rows.chunk, name, self._schema.features[name]))
        if rows.split == "train":
            self._sample(rows)

    def _sample(self, rows: Impressions) -> None:
        """Keep the rows with the highest draws, which does not depend on how the log is cut into chunks."""
        joins = rows.draws > (self._draws.min() if len(self._draws) == _SAMPLED_ROWS else -1)
        draws = np.concatenate([self._draws, rows.draws[joins]])
        kept = np.argsort(draws)[-_SAMPLED_ROWS:]
        self._draws = draws[kept]
        joining = Chunk(
            {name: rows.chunk.columns[name] for name in self._samples},
            rows.chunk.source,
            rows.chunk.row_numbers,
        ).where(joins)
        for name, sample in self._samples.items():
            self._samples[name] = np.concatenate([sample, joining.floats(name, number)])[kept]

    def encoder(self, inherited: Mapping[str, Field]) -> Encoder:
        """`inherited` fields, from a warm start, keep their values and their bucket edges."""
        vocabularies, edges = {}, {}
        for name, feature in self._schema.features.items():
            earlier = inherited.get(name)
            if isinstance(earlier, NumberField):
                edges[name] = earlier.edges.tolist()
            elif isinstance(feature.buckets, tuple):
                edges[name] = list(feature.buckets)
            elif feature.type == "number":
                edges[name] = quantile_edges(self._samples[name], feature.buckets or self._training.buckets)
            else:
                vocabularies[name] = self._tallies[name].frequent(feature.min_count or self._training.min_count)
                if isinstance(earlier, CategoryField):
                    vocabularies[name] = np.union1d(vocabularies[name], earlier.hashes)
        return Encoder(self._schema, vocabularies, edges)


def _counts(chunk: Chunk, name: str, feature: Feature) -> tuple[Hashes, NDArray[np.int64]]:
    if feature.type == "category":
        hashes, codes = chunk.convert(name, value_hash)
        return np.array(hashes, np.uint64), np.bincount(codes)
    lists, codes = chunk.convert(name, reader_of(feature))
    members = np.fromiter(map(text_hash, chain.from_iterable(lists)), np.uint64)
    return members, np.bincount(codes).repeat(list(map(len, lists)))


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
