"""The rows that one fit learns from, as shuffled batches, and the part of the vocabulary that they cover."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.encoder import Encoder, Inputs, concat_batches, holds_ids
from clickscore.values.chunks import Indices
from clickscore_training.config import TrainingConfig
from clickscore_training.data.shards import Labels, Shard
from clickscore_training.data.split import MAX_TIME

# Adjacent rows that enter the shuffle buffer together. More reads the disk in longer runs, and fewer mixes better.
_BLOCK_ROWS = 1024
# The shuffle buffer's size. More mixes better, and fewer needs less of the page cache.
_BLOCKS_SHUFFLED_TOGETHER = 2048


class TrainSet:
    """One or more shards, read as one sequence of rows. A row's index counts through the shards in order.

    The encoder may know values that reach `min_count` only with the validation rows. A train set without those rows
    gives such a value its field's `unseen` id, so that a model is never measured on embeddings that it did not train.
    """

    def __init__(
        self, encoder: Encoder, shards: Sequence[Shard], training: TrainingConfig, is_inherited: NDArray[np.bool_]
    ) -> None:
        self.encoder = encoder
        self.is_inherited = is_inherited  # for each id, whether a warm start has its weights
        # The trainer sets these two: by output, each row's logit to distil; and the last time that teaches conversions.
        self.teacher_logits: dict[str, NDArray[np.float64]] = {}
        self.conversions_until = MAX_TIME
        self.has_conversions = shards[0].has_conversions
        self._shards = shards
        self._starts = np.cumsum([0, *map(len, shards)])  # each shard's first index, and then the number of rows
        self._negative_rate = training.negative_rate

        # How often the rows use each id.
        self.id_counts = sum((shard.id_counts for shard in shards[1:]), shards[0].id_counts)
        # For each id, the one that `inputs` gives in its place: itself, or `unseen` if it is too rare in these rows.
        self.id_map = np.arange(encoder.num_embeddings, dtype=np.int32)
        for field in encoder.vocabularies.values():
            known = slice(field.first_known, field.end)
            too_rare = self.id_counts[known] < (field.feature.min_count or training.min_count)
            self.id_map[known][too_rare & ~is_inherited[known]] = field.unseen

        num_non_clicks, num_clicks = np.sum([shard.totals.row_counts for shard in shards], axis=0)
        # The expected number of rows in an epoch, which samples the non-clicks down.
        self.rows_per_epoch = round(float(num_clicks + num_non_clicks * self._negative_rate))
        weights = np.sum([shard.totals.weights for shard in shards], axis=0)
        self.mean_weight = float(weights.sum() / len(self))
        # The weighted odds of a click in the log as it is, with no correction for negative sampling.
        self.click_odds = float(weights[1] / weights[0])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def view_of(self, *shards: Shard) -> "TrainSet":
        """Other shards' rows under this train set's vocabulary, to evaluate on. The statistics stay this set's."""
        view = copy(self)
        view._shards = shards
        view._starts = np.cumsum([0, *map(len, shards)])
        return view

    def sample(self, max_clicks: int, max_non_clicks: int, random: np.random.Generator) -> tuple[Indices, float]:
        """Draw up to about so many rows of each class.

        Returns their ascending indices, and the rate at which non-clicks were kept relative to clicks.
        """
        clicks = np.concatenate([shard.labels.clicks for shard in self._shards])
        num_clicks = int(clicks.sum())
        click_share = min(1, max_clicks / num_clicks)
        non_click_share = min(1, max_non_clicks / (len(clicks) - num_clicks))
        draws = random.random(len(clicks), np.float32)
        is_kept = np.where(clicks, draws < click_share, draws < non_click_share)
        return np.flatnonzero(is_kept), non_click_share / click_share

    def batches(self, size: int, random: np.random.Generator) -> Iterator[Indices]:
        """Yield one epoch's batches, each as about `size` ascending indices.

        Random blocks of adjacent rows fill a shuffle buffer, and batches are drawn from that, so reads stay in the page
        cache. Under `training.negative_rate`, each epoch keeps a different share of the non-clicks.
        """
        num_rows = len(self)
        blocks = random.permutation(-(-num_rows // _BLOCK_ROWS))
        for buffered in np.array_split(blocks, -(-len(blocks) // _BLOCKS_SHUFFLED_TOGETHER)):
            indices = (np.sort(buffered)[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
            indices = indices[indices < num_rows]
            if self._negative_rate < 1:
                indices = indices[self.labels(indices)[0] | (random.random(len(indices)) < self._negative_rate)]
            # Batches of equal size, since batch norm cannot learn from a last batch of one row.
            yield from map(np.sort, np.array_split(random.permutation(indices), max(1, round(len(indices) / size))))
            for shard in self._shards:
                shard.unmap()

    def _by_shard(self, indices: Indices) -> list[tuple[Shard, Indices]]:
        """Each shard that holds some of these rows, with their indices within it."""
        parts = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        return [
            (shard, part - start)
            for shard, part, start in zip(self._shards, parts, self._starts, strict=False)
            if len(part)
        ]

    def inputs(self, indices: Indices) -> Inputs:
        """The model's inputs for these rows, whose indices must ascend."""
        inputs = concat_batches([shard.inputs(part) for shard, part in self._by_shard(indices)])
        return {name: self.id_map[values] if holds_ids(values) else values for name, values in inputs.items()}

    def find(self, is_wanted: Callable[[Labels], NDArray[np.bool_]]) -> Indices:
        """The ascending indices of the rows whose labels pass a test."""
        return np.flatnonzero(np.concatenate([is_wanted(shard.labels) for shard in self._shards]))

    def all_labels(self, indices: Indices) -> Labels:
        """Every column of these rows' labels. Their indices must ascend."""
        parts = self._by_shard(indices) or [(self._shards[0], indices)]
        return Labels.concat(shard.labels.take(part) for shard, part in parts)

    def labels(self, indices: Indices) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """The clicks and the weights of these rows, whose indices must ascend."""
        parts = self._by_shard(indices)
        return (
            np.concatenate([shard.labels.clicks[part] for shard, part in parts]),
            np.concatenate([shard.labels.weights[part] for shard, part in parts]),
        )
