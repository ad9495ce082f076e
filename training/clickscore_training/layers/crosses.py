"""A free weight for each combination of some fields' values, hashed into one table."""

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
from clickscore.errors import TooLarge, quoted
from clickscore.runtime.batch_limits import MAX_COMBINATIONS
from clickscore_training.layers.base import total
from clickscore_training.layers.embedding import EmbeddingBase, IdTensors, list_lengths
from clickscore_training.layers.footprint import Footprint

_VALUES_PER_CROSS, _ACTIVATIONS_PER_CROSS = 250, 8  # its place in the groups and the graphs; its int64 codes in a row
_VALUES_PER_GROUP = 400_000  # to trace its part of each graph

Blocks = tuple[tuple[str, bool], ...]  # each one's name, and whether it is a list


def _has_list(blocks: Blocks) -> bool:
    return any(is_list for _, is_list in blocks)


def _prime_from(least: int) -> int:
    return next(number for number in count(least) if all(number % each for each in range(2, isqrt(number) + 1)))


def _codes(encoder: Encoder, prime: int) -> Tensor:
    """For each table row, a number from 1 to prime - 1 that stays the same when the vocabulary grows."""
    codes = np.zeros(encoder.num_embeddings, np.uint64)
    for name, field in encoder.fields.items():
        known = field.hashes if isinstance(field, CategoryField) else np.arange(field.end - field.first_known)
        salt = np.uint64(xxh3_64_intdigest(name.encode()))
        mixed = (np.array([-1, -2]).astype(np.uint64), known.astype(np.uint64))
        own = (np.concatenate(mixed) ^ salt) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(20)
        codes[field.ids] = 1 + own % np.uint64(prime - 1)
    codes[PADDING] = 0
    return torch.from_numpy(codes.astype(np.int64))


class Crosses(EmbeddingBase):
    """A combination's row is the product of its values' codes modulo a prime, so padding gives row 0.

    Lists' combinations are summed in float64: in float32, a million terms give each order of summing its own result.
    """

    codes: Tensor

    def __init__(self, encoder: Encoder, crosses: Sequence[Sequence[str]], buckets: int) -> None:
        prime = _prime_from(buckets)
        super().__init__(prime, dim=1, spread=0)
        self.register_buffer("codes", _codes(encoder, prime), persistent=False)
        self.count = len(crosses)
        self._list_names = {block.name: block.fields[0].name for block in encoder.input_specs() if block.is_list}
        places = {field.name: (block, at) for block in encoder.input_specs() for at, field in enumerate(block.fields)}
        # Crosses of the same blocks are worked out together, and those within the context once for a slate.
        self._groups: dict[Blocks, list[list[int]]] = {}
        for cross in crosses:
            blocks = tuple((places[name][0].name, places[name][0].is_list) for name in cross)
            self._groups.setdefault(blocks, []).append([places[name][1] for name in cross])

    @staticmethod
    def footprint(crosses: int, groups: int) -> Footprint:
        buffers = _VALUES_PER_CROSS * crosses + _VALUES_PER_GROUP * groups
        return Footprint(buffers=buffers, activations=_ACTIVATIONS_PER_CROSS * crosses)

    def list_bytes(self, inputs: Inputs) -> float:
        lengths, looked_up = {name: list_lengths(inputs[name]).astype(float) for name in self._list_names}, 0.0
        for blocks, columns in self._groups.items():
            if own := [lengths[name] for name, is_list in blocks if is_list]:
                looked_up += len(columns) * float(np.prod(own, axis=0).sum())
        return looked_up * self.member_bytes()

    def forward(self, ids: IdTensors) -> Tensor:  # type: ignore[override]
        """-> (1 or B,)."""
        logits = []
        for blocks, columns in self._groups.items():
            is_ragged = _has_list(blocks) and not torch.compiler.is_exporting()
            logits.append((self._ragged if is_ragged else self._padded)(ids, blocks, columns))
        return total(logits)

    def _single_codes(self, block: Tensor, columns: list[list[int]], at: int) -> Tensor:
        """Of each cross's field at the given place: (1 or B, crosses)."""
        return self.codes[block.long()][:, [cross[at] for cross in columns]]

    def _padded(self, ids: IdTensors, blocks: Blocks, columns: list[list[int]]) -> Tensor:
        """With sizes that follow from the inputs' sizes, as a graph needs."""
        rows = None  # (1 or B, crosses, combinations of list members)
        for at, (name, is_list) in enumerate(blocks):
            block = ids[name]
            own = self.codes[block.long()][:, None] if is_list else self._single_codes(block, columns, at)[..., None]
            rows = own if rows is None else (rows[..., None] * own[:, :, None]).flatten(2) % self.num_embeddings
        assert rows is not None
        weights = self.rows(rows)
        return (weights.double() if _has_list(blocks) else weights).sum(dim=(1, 2, 3)).to(weights.dtype)

    def _ragged(self, ids: IdTensors, blocks: Blocks, columns: list[list[int]]) -> Tensor:
        """Of the real members' combinations alone."""
        count = max(len(ids[name]) for name, _ in blocks)
        lists = [name for name, is_list in blocks if is_list]
        lengths = torch.stack([(ids[name] != PADDING).sum(dim=1).expand(count) for name in lists])
        if (most := int(lengths.prod(dim=0).max())) > MAX_COMBINATIONS:
            raise TooLarge(
                f"crossing {' and '.join(quoted(self._list_names[name]) for name in lists)} gives {most:,} "
                f"combinations in one row, over the limit of {MAX_COMBINATIONS:,}; give those lists a max_length"
            )
        owners = torch.arange(count, device=lengths.device)  # each combination's row of the batch
        rows = owners.new_ones(count, len(columns))  # (combinations, crosses)
        for at, (name, is_list) in enumerate(blocks):
            if not is_list:
                rows = rows * self._single_codes(ids[name], columns, at) % self.num_embeddings
        for name, own in zip(lists, lengths, strict=True):
            repeats = own[owners]
            earlier = torch.repeat_interleave(repeats)
            members = torch.arange(len(earlier), device=earlier.device) - (repeats.cumsum(0) - repeats)[earlier]
            owners = owners[earlier]
            codes = self.codes[ids[name].expand(count, -1)[owners, members].long()]
            rows = rows[earlier] * codes[:, None] % self.num_embeddings
        sums = self.block_rows(rows, is_list=False).double().sum(dim=(1, 2))
        return sums.new_zeros(count).index_add(0, owners, sums).to(self.weight.dtype)
