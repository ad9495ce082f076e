"""Attention over lists, after DIN (Zhou et al., KDD 2018, arXiv 1706.06978). L is a batch's longest list."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clickscore.encoding.ragged import PADDING
from clickscore.schema import MAX_LIST_LENGTH
from clickscore_training.layers.base import sum_tensors

# Added to an embedding's squared length in the similarity. With less, rare ids, whose short embeddings are mostly
# noise, match as strongly as common ones; with more, matches between different ids are learned more slowly.
_SQUARED_LENGTH_FLOOR = 0.01
# The weight of the similarity at the start. More picks one member sooner; less lets all of them learn at first.
_INIT_SHARPNESS = 2.0
# The latest member's score at the start, against the 0 of choosing none. More gives a plain mean, which memorises less;
# less lets the field's length say sooner whether anything matched.
_INIT_LEVEL = 4.0
# The score that a member gains at the start by being the query's own id. More finds it in a longer list; less leaves
# the other members more weight.
_INIT_REPEAT_BONUS = 6.0
_INIT_REPEAT_STD = 0.1  # of the vector that marks such a member; more is noticed sooner, and disturbs the rest more
# Multiplies the weighted mean, which is much shorter than a sum. More lets the network learn from it sooner, and from
# smaller embeddings; less makes it memorise more slowly.
_GAIN = 7.0
# Multiplies the few weights that all rows share, which have far to go. More takes fewer steps; less is steadier.
_PACE = 10.0
_DROPOUT = 0.3  # of the field, in training; more memorises fewer histories, and less leaves a clearer signal
_AGES_PER_DOUBLING = 2  # buckets with a recency weight each; more follow a finer curve, with fewer rows for each
_MASKED = -1e4  # a score whose weight is exactly 0, also in 16 bits


class Members(NamedTuple):
    """One list's members, latest first."""

    embeddings: Tensor  # (1 or B, L, D)
    is_given: Tensor  # (1 or B, L): neither padding nor a null
    is_known: Tensor  # (1 or B, L): given, and in the vocabulary
    is_query: Tensor  # (1 or B, L): known, and the query's own id


def latest_first(lists: Sequence[Tensor]) -> list[Tensor]:
    """Reverse padded lists of ids, and pad them to one width: (1 or B, length) -> (1 or B, L).

    A column is then one age in all rows and lists, whatever their lengths and however far they were padded.
    """
    width = lists[0].shape[1]
    for ids in lists[1:]:
        width = torch.sym_max(width, ids.shape[1])
    ages = torch.arange(width, device=lists[0].device)
    reversed_lists = []
    for ids in lists:
        columns = (ids != PADDING).sum(dim=1, keepdim=True) - 1 - ages
        reversed_lists.append(torch.where(columns >= 0, ids.gather(1, columns.clamp(min=0)), PADDING))
    return reversed_lists


def _normalize(embeddings: Tensor) -> Tensor:
    """Scale embeddings, (..., D), to a length near 1. Short ones stay short."""
    return embeddings * (embeddings.square().sum(dim=-1, keepdim=True) + _SQUARED_LENGTH_FLOOR).rsqrt()


class ListAttention(nn.Module):
    """One field from parallel lists: the mean of their members, weighted by recency and by their match with queries.

    With k a list's member at some age, q that list's query, and each sum over the lists:

        score[age] = recency[age] + sum(sharpness * cos(q, k) + repeat_bonus * [k is q])
        field      = sum over ages of softmax([scores | 0])[age] * sum(gain * k + repeat * [k is q])

    The extra score of 0 takes the weight that no member earns, and all of it for an empty list, which gives zeros.
    Only the scores' matrix product and the softmax are computed for each of a slate's candidates.
    """

    age_buckets: Tensor  # (MAX_LIST_LENGTH,)
    log_ages: Tensor  # (MAX_LIST_LENGTH,): log(1 + age)

    def __init__(self, num_lists: int, dim: int) -> None:
        super().__init__()
        places = 1 + torch.arange(MAX_LIST_LENGTH, dtype=torch.float64)
        buckets = (_AGES_PER_DOUBLING * places.log2() + 1e-9).long()
        self.register_buffer("age_buckets", buckets, persistent=False)
        self.register_buffer("log_ages", places.log().float(), persistent=False)
        # These five are changes from the initial values, in units of _PACE.
        self.recency = nn.Parameter(torch.zeros(1 + int(buckets[-1])))
        self.recency_line = nn.Parameter(torch.zeros(2))  # a level and a slope, which all ages learn together
        self.log_sharpness = nn.Parameter(torch.zeros(num_lists))
        self.repeat_bonus = nn.Parameter(torch.zeros(num_lists))
        self.log_gain = nn.Parameter(torch.zeros(num_lists))
        self.repeat = nn.Parameter(torch.randn(num_lists, dim) * _INIT_REPEAT_STD)

    @staticmethod
    def member_bytes(dim: int) -> int:
        """A training step's memory for each member: copies of its embedding, its scores, and their gradients."""
        return 4 * (8 * dim + 16)

    def _recency_scores(self, width: int) -> Tensor:
        """The score of each age: (L,). At the start, it gives weights in proportion to 1 / (1 + age)."""
        level, slope = self.recency_line
        changes = self.recency[self.age_buckets] + level + slope * self.log_ages
        scores: Tensor = _INIT_LEVEL - self.log_ages + _PACE * changes
        return scores.index_select(0, torch.arange(width, device=scores.device))

    def forward(self, queries: Sequence[Tensor], lists: Sequence[Members]) -> Tensor:
        """For each list, its query (1 or B, 1, D) and its members -> (B, 1, D)."""
        sharpness = _INIT_SHARPNESS * (_PACE * self.log_sharpness).exp()
        repeat_bonus = _INIT_REPEAT_BONUS + _PACE * self.repeat_bonus
        gain = _GAIN * (_PACE * self.log_gain).exp()
        terms = [self._recency_scores(lists[0].embeddings.shape[1])]
        for index, (query, members) in enumerate(zip(queries, lists, strict=True)):
            keys = _normalize(members.embeddings) * (sharpness[index] * members.is_known[..., None])
            terms += [(_normalize(query) @ keys.transpose(1, 2))[:, 0], repeat_bonus[index] * members.is_query]
        has_member = reduce(torch.logical_or, [members.is_given for members in lists])
        scores = torch.where(has_member, sum_tensors(terms), _MASKED)
        weights = nn.functional.pad(scores, (0, 1)).softmax(dim=1)[:, None, :-1]  # (B, 1, L)
        parts = []
        for index, members in enumerate(lists):
            parts.append(weights @ (members.embeddings * (gain[index] * members.is_given[..., None])))
            parts.append((weights * members.is_query[:, None]).sum(dim=2, keepdim=True) * self.repeat[index])
        return nn.functional.dropout(sum_tensors(parts), _DROPOUT, self.training)
