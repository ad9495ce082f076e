"""Learns an encoder from a log: vocabularies from the counts of values, and bucket edges from a sample of numbers."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import parallel_map
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField, to_hash_buckets
from clickscore.encoding.parsing import ParsedColumn
from clickscore.schema import Schema
from clickscore.values.hashing import NO_HASH, Hashes
from clickscore_training.config import TrainingConfig
from clickscore_training.data.vector_samples import VectorSamples

# Rows whose numbers set the bucket edges. More gives truer quantiles, at 8 bytes a row for each number feature.
_SAMPLED_ROWS = 200_000
# Steps towards a bucket's size in `quantile_edges`. More settles it when common values fill nearly all buckets, and
# each costs a pass over the distinct values.
_BUCKET_SIZE_ITERATIONS = 50


class ValueCounts:
    """Exact counts of one vocabulary's values, by hash. Once merged, they take 16 bytes for each distinct value."""

    def __init__(self) -> None:
        # The first array of each list holds the merged counts. The others were added since.
        self._hashes = [np.empty(0, np.uint64)]
        self._counts = [np.empty(0)]

    def add(self, hashes: Hashes, counts: NDArray[np.int64]) -> None:
        self._hashes.append(hashes)
        self._counts.append(counts.astype(np.float64))
        if sum(map(len, self._hashes)) > 2 * len(self._hashes[0]):  # so the total work stays n log n
            self._merge()

    def _merge(self) -> None:
        hashes, inverse = np.unique(np.concatenate(self._hashes), return_inverse=True)
        self._hashes = [hashes]
        self._counts = [np.bincount(inverse, np.concatenate(self._counts)).astype(np.float64)]

    def frequent(self, min_count: int, max_values: int | None, inherited: Hashes) -> Hashes:
        """The vocabulary: the sorted hashes of the commonest values that occur at least `min_count` times.

        Inherited values stay however rare they are, unless `max_values` needs their room for commoner ones.
        """
        self.add(inherited, np.zeros(len(inherited), np.int64))
        self._merge()
        hashes, counts = self._hashes[0], self._counts[0]
        kept = np.flatnonzero(((counts >= min_count) | np.isin(hashes, inherited)) & (hashes != NO_HASH))
        if max_values and len(kept) > max_values:
            kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[:max_values]])
        return np.array(hashes[kept], np.uint64)


class VocabularyBuilder:
    """Gathers what an encoder needs, chunk by chunk, and then builds it."""

    def __init__(self, schema: Schema, training: TrainingConfig) -> None:
        self._schema = schema
        self._training = training
        # For each category or list, the feature whose vocabulary it uses: itself, unless it `shares` another's.
        # A `clicked` list is not counted: an ad that was shown once would be known if clicked, and else unseen.
        self._owners = {
            name: feature.shares or name
            for name, feature in schema.features.items()
            if feature.type in ("category", "list") and name not in schema.history_features
        }
        self._value_counts = {owner: ValueCounts() for owner in self._owners.values()}
        self._samples = {name: np.empty(0) for name, feature in schema.features.items() if feature.type == "number"}
        self._draws = np.empty(0)  # of the sampled rows
        self._vectors = VectorSamples(schema)

    def count_values(self, parsed: Mapping[str, ParsedColumn]) -> None:
        """Count a chunk's categories and list members. Vocabularies are counted in parallel, each on one thread."""

        def count_for(owner: str) -> None:
            for column in [parsed[name] for name in self._owners if self._owners[name] == owner]:
                counts = np.bincount(column.codes)
                hashes = to_hash_buckets(column.values, self._schema.features[owner].hash_buckets)
                self._value_counts[owner].add(hashes, counts.repeat(column.lengths) if len(column.lengths) else counts)

        parallel_map(count_for, self._value_counts)

    def sample_numbers(self, parsed: Mapping[str, ParsedColumn], draws: NDArray[np.float64]) -> None:
        """Offer a chunk's numbers to the sample. It keeps the rows with the highest draws, however the log is cut."""
        self._vectors.add(parsed, draws)
        may_enter = draws > (self._draws.min() if len(self._draws) == _SAMPLED_ROWS else -1)
        draws = np.concatenate([self._draws, draws[may_enter]])
        kept = np.argpartition(draws, max(0, len(draws) - _SAMPLED_ROWS))[-_SAMPLED_ROWS:]
        self._draws = draws[kept]
        for name, sample in self._samples.items():
            self._samples[name] = np.concatenate([sample, parsed[name].values[may_enter]])[kept]

    def build_encoder(self, inherited: Mapping[str, Field]) -> Encoder:
        """Build the encoder. `inherited` fields, from a warm start, keep their values and their bucket edges."""
        vocabularies, edges = {}, {}
        for name, feature in self._schema.features.items():
            earlier = inherited.get(name)
            if isinstance(earlier, NumberField):
                edges[name] = earlier.edges
            elif isinstance(feature.buckets, tuple):
                edges[name] = list(feature.buckets)
            elif feature.type == "number":
                edges[name] = quantile_edges(self._samples[name], feature.buckets or self._training.buckets)
            elif name in self._value_counts:
                vocabularies[name] = self._value_counts[name].frequent(
                    feature.min_count or self._training.min_count,
                    feature.max_values or self._training.max_values,
                    earlier.hashes if isinstance(earlier, CategoryField) else np.empty(0, np.uint64),
                )
        return Encoder(self._schema, vocabularies, edges, self._vectors.scalings(inherited))


def quantile_edges(sample: NDArray[np.float64], buckets: int) -> list[float]:
    """Bucket edges that share a sample's rows evenly.

    A very common value gets one bucket, and the rest share the others. Each edge lies halfway between two values that
    were seen, so that rounding cannot move a value across it.
    """
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    cuts = np.arange(1, len(values))  # the indices of the values that start a bucket
    if len(values) > buckets:
        # Find the size at which the counts, each capped at one bucket's worth, fill exactly all the buckets.
        bucket_size = counts.sum() / buckets
        for _ in range(_BUCKET_SIZE_ITERATIONS):
            bucket_size = np.minimum(counts, bucket_size).sum() / buckets
        capped = np.minimum(counts, bucket_size)
        cuts = 1 + np.flatnonzero(np.diff((capped.cumsum() - capped / 2) // bucket_size))
    return [float(edge) for edge in np.unique(values[cuts - 1] / 2 + values[cuts] / 2)]
