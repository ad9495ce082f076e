"""Hashed feature crosses: the wide part of Wide & Deep, and Poly-2's pairs."""

from collections.abc import Sequence
from itertools import count
from math import isqrt

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.fields import CategoryField
from clickscore.encoding.ragged import PADDING
from clickscore.errors import TooLarge, quote
from clickscore.runtime.batch_limits import MAX_COMBINATIONS
from clickscore_training.layers.base import sum_tensors
from clickscore_training.layers.embedding import EmbeddingBase, IdTensors, list_lengths
from clickscore_training.layers.footprint import Footprint

# Estimates of memory, in float32 values.
_VALUES_PER_CROSS = 250  # its entry in the groups and in the graphs
_ACTIVATIONS_PER_CROSS = 8  # its int64 codes, for each row
_VALUES_PER_GROUP = 400_000  # to trace the group's part of each graph

# 2^64 divided by the golden ratio, for multiplicative hashing. Stored weights depend on it.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# For each of a cross's fields: the name of the input that holds it, and whether that input is a list.
CrossInputs = tuple[tuple[str, bool], ...]
# For each cross in a group: the column of each of its fields, within that field's input.
CrossColumns = list[list[int]]


def _has_list(cross_inputs: CrossInputs) -> bool:
    return any(is_list for _, is_list in cross_inputs)


def _next_prime(start: int) -> int:
    """The smallest prime that is at least `start`."""
    return next(number for number in count(start) if all(number % divisor for divisor in range(2, isqrt(number) + 1)))


def _hash_codes(encoder: Encoder, prime: int) -> Tensor:
    """Give each id a code from 1 to prime - 1, and padding 0: (num_embeddings,).

    A code comes from the field's name and the value, not from the id, so it stays the same when the vocabulary grows.
    """
    codes = np.zeros(encoder.num_embeddings, np.uint64)
    missing_and_unseen = np.array([-1, -2]).astype(np.uint64)
    for name, field in encoder.fields.items():
        known = field.hashes if isinstance(field, CategoryField) else np.arange(field.end - field.first_known)
        keys = np.concatenate([missing_and_unseen, known.astype(np.uint64)])
        salt = np.uint64(xxh3_64_intdigest(name.encode()))
        hashes = (keys ^ salt) * _HASH_MULTIPLIER >> np.uint64(20)
        codes[field.ids] = 1 + hashes % np.uint64(prime - 1)
    codes[PADDING] = 0
    return torch.from_numpy(codes.astype(np.int64))


class Crosses(EmbeddingBase):
    """A weight for each combination of some fields' values, for `count` crosses that are hashed into one table.

        bucket = (the product of the values' codes) mod num_embeddings
        logit  = the sum of weight[bucket] over the crosses, and over every combination of their lists' members

    `num_embeddings` is `min_buckets` rounded up to a prime. So a combination falls in bucket 0, whose weight stays
    zero, only if it includes padding.

    Lists' combinations are summed in float64: in float32, a million terms give each order of summing its own result.
    """

    codes: Tensor

    def __init__(self, encoder: Encoder, crosses: Sequence[Sequence[str]], min_buckets: int) -> None:
        prime = _next_prime(min_buckets)
        super().__init__(prime, dim=1, init_std=0)
        self.register_buffer("codes", _hash_codes(encoder, prime), persistent=False)
        self.count = len(crosses)
        specs = encoder.input_specs()
        self._list_features = {spec.name: spec.fields[0].name for spec in specs if spec.is_list}  # by input name
        input_of = {field.name: (spec.name, spec.is_list) for spec in specs for field in spec.fields}
        column_of = {field.name: column for spec in specs for column, field in enumerate(spec.fields)}
        # Crosses of the same inputs are computed together, and those within the context once for a slate.
        self._groups: dict[CrossInputs, CrossColumns] = {}
        for cross in crosses:
            cross_inputs = tuple(input_of[name] for name in cross)
            self._groups.setdefault(cross_inputs, []).append([column_of[name] for name in cross])

    @staticmethod
    def footprint(num_crosses: int, num_groups: int) -> Footprint:
        buffers = _VALUES_PER_CROSS * num_crosses + _VALUES_PER_GROUP * num_groups
        return Footprint(buffers=buffers, activations=_ACTIVATIONS_PER_CROSS * num_crosses)

    def list_bytes(self, inputs: Inputs) -> float:
        lengths = {name: list_lengths(inputs[name]).astype(float) for name in self._list_features}
        lookups = 0.0
        for cross_inputs, columns in self._groups.items():
            if crossed_lengths := [lengths[name] for name, is_list in cross_inputs if is_list]:
                lookups += len(columns) * float(np.prod(crossed_lengths, axis=0).sum())
        return lookups * self.member_bytes()

    def forward(self, ids: IdTensors) -> Tensor:  # type: ignore[override]
        """Encoded ids -> (1 or B,) logits. Outside export, raises TooLarge if a row has too many combinations."""
        logits = []
        for cross_inputs, columns in self._groups.items():
            is_ragged = _has_list(cross_inputs) and not torch.compiler.is_exporting()
            logits.append((self._sum_ragged if is_ragged else self._sum_padded)(ids, cross_inputs, columns))
        return sum_tensors(logits)

    def _single_codes(self, input_ids: Tensor, columns: CrossColumns, position: int) -> Tensor:
        """The codes of each cross's field at `position`, which is not a list: (1 or B, crosses)."""
        return self.codes[input_ids.long()][:, [cross[position] for cross in columns]]

    def _sum_padded(self, ids: IdTensors, cross_inputs: CrossInputs, columns: CrossColumns) -> Tensor:
        """Sum one group's weights, padding included, so that sizes follow from the inputs' sizes, as a graph needs."""
        buckets = None  # (1 or B, crosses, combinations of list members)
        for position, (name, is_list) in enumerate(cross_inputs):
            if is_list:
                codes = self.codes[ids[name].long()][:, None]
            else:
                codes = self._single_codes(ids[name], columns, position)[..., None]
            if buckets is None:
                buckets = codes
            else:
                buckets = (buckets[..., None] * codes[:, :, None]).flatten(2) % self.num_embeddings
        assert buckets is not None
        weights = self.lookup(buckets)
        return (weights.double() if _has_list(cross_inputs) else weights).sum(dim=(1, 2, 3)).to(weights.dtype)

    def _sum_ragged(self, ids: IdTensors, cross_inputs: CrossInputs, columns: CrossColumns) -> Tensor:
        """Sum one group's weights over the real members' combinations alone, so that padding costs nothing."""
        num_rows = max(len(ids[name]) for name, _ in cross_inputs)
        lists = [name for name, is_list in cross_inputs if is_list]
        lengths = torch.stack([(ids[name] != PADDING).sum(dim=1).expand(num_rows) for name in lists])
        combinations = int(lengths.prod(dim=0).max())
        if combinations > MAX_COMBINATIONS:
            raise TooLarge(
                f"crossing {' and '.join(quote(self._list_features[name]) for name in lists)} gives {combinations:,} "
                f"combinations in one row, over the limit of {MAX_COMBINATIONS:,}; give those lists a max_length"
            )
        # Each row starts as one combination, of its single values.
        row_indices = torch.arange(num_rows, device=lengths.device)  # (combinations,)
        buckets = row_indices.new_ones(num_rows, len(columns))  # (combinations, crosses)
        for position, (name, is_list) in enumerate(cross_inputs):
            if not is_list:
                buckets = buckets * self._single_codes(ids[name], columns, position) % self.num_embeddings
        # Each list then replaces a combination, the parent, by one for each of the list's members in that row.
        for name, row_lengths in zip(lists, lengths, strict=True):
            repeats = row_lengths[row_indices]
            parents = torch.repeat_interleave(repeats)
            members = torch.arange(len(parents), device=parents.device) - (repeats.cumsum(0) - repeats)[parents]
            row_indices = row_indices[parents]
            codes = self.codes[ids[name].expand(num_rows, -1)[row_indices, members].long()]
            buckets = buckets[parents] * codes[:, None] % self.num_embeddings
        sums = self.embed_input(buckets, is_list=False).double().sum(dim=(1, 2))
        return sums.new_zeros(num_rows).index_add(0, row_indices, sums).to(self.weight.dtype)
