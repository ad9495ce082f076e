"""The rows that one fit learns from, and the part of the vocabulary that they teach."""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.encoder import Encoder, Inputs, concat_batches
from clickscore.values.chunks import Indices
from clickscore_training.config import TrainingConfig
from clickscore_training.data.shards import Shard

_BLOCK_ROWS, _BLOCKS_SHUFFLED_TOGETHER = 1024, 2048


class TrainSet:
    """The encoder may know values that only the validation rows have. To this stage they are unseen."""

    def __init__(
        self, encoder: Encoder, shards: Sequence[Shard], training: TrainingConfig, inherited: NDArray[np.bool_]
    ) -> None:
        self.encoder, self._shards, self._kept_share = encoder, shards, training.negative_rate
        self._starts = np.cumsum([0, *map(len, shards)])
        self.inherited = inherited
        self.teacher_logits: NDArray[np.float64] | None = None
        self.counts = sum((shard.counts for shard in shards[1:]), shards[0].counts)
        self.stands_for = np.arange(encoder.num_embeddings, dtype=np.int32)
        for field in encoder.vocabularies.values():
            known = slice(field.first_known, field.end)
            too_rare = self.counts[known] < (field.feature.min_count or training.min_count)
            self.stands_for[known][too_rare & ~inherited[known]] = field.unseen
        others, clicks = np.sum([shard.totals.rows for shard in shards], axis=0)
        self.rows = round(float(clicks + others * self._kept_share))  # in an epoch, about
        weights = np.sum([shard.totals.weights for shard in shards], axis=0)
        self.mean_weight, self.logged_odds = float(weights.sum() / len(self)), float(weights[1] / weights[0])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def view_of(self, shard: Shard) -> "TrainSet":
        """Other rows, as this stage's vocabulary sees them."""
        view = copy(self)
        view._shards, view._starts = [shard], np.array([0, len(shard)])
        return view

    def sample(self, most_clicks: int, most_others: int, random: np.random.Generator) -> tuple[Indices, float]:
        """Rising rows, and the rate at which non-clicks were kept relative to clicks."""
        clicks = np.concatenate([shard.labels.clicks for shard in self._shards])
        count = int(clicks.sum())
        of_clicks, of_others = min(1, most_clicks / count), min(1, most_others / (len(clicks) - count))
        draws = random.random(len(clicks), np.float32)
        return np.flatnonzero(np.where(clicks, draws < of_clicks, draws < of_others)), of_others / of_clicks

    def batches(self, size: int, random: np.random.Generator) -> Iterator[Indices]:
        """One epoch. Rows are drawn from a few million at a time, so that reads stay in the page cache."""
        total = len(self)
        blocks = random.permutation(-(-total // _BLOCK_ROWS))
        for group in np.array_split(blocks, -(-len(blocks) // _BLOCKS_SHUFFLED_TOGETHER)):
            rows = (np.sort(group)[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
            rows = rows[rows < total]
            if self._kept_share < 1:
                rows = rows[self.labels(rows)[0] | (random.random(len(rows)) < self._kept_share)]
            # Even sizes, since batch norm cannot learn from a last batch of one row.
            yield from map(np.sort, np.array_split(random.permutation(rows), max(1, round(len(rows) / size))))
            for shard in self._shards:
                shard.unmap()

    def _by_shard(self, rows: Indices) -> list[tuple[Shard, Indices]]:
        parts = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        return [
            (shard, part - start)
            for shard, part, start in zip(self._shards, parts, self._starts, strict=False)
            if len(part)
        ]

    def inputs(self, rows: Indices) -> Inputs:
        """`rows` rise, and count through the shards in turn."""
        inputs = concat_batches([shard.inputs(own) for shard, own in self._by_shard(rows)])
        return {name: self.stands_for[ids] for name, ids in inputs.items()}

    def labels(self, rows: Indices) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        parts = self._by_shard(rows)
        return (
            np.concatenate([shard.labels.clicks[own] for shard, own in parts]),
            np.concatenate([shard.labels.weights[own] for shard, own in parts]),
        )
