"""A free weight for each combination of some fields' values, hashed into one table."""

from collections.abc import Sequence
from itertools import count
from math import isqrt

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import PADDING, CategoryField
from clickscore_training.layers.fields import total
from clickscore_training.layers.tables import Ids, Weights


def _prime_from(least: int) -> int:
    return next(number for number in count(least) if all(number % each for each in range(2, isqrt(number) + 1)))


def _codes(encoder: Encoder, prime: int) -> Tensor:
    """For each table row, a number from 1 to prime - 1 that stays the same when the vocabulary grows."""
    codes = np.zeros(encoder.table_rows, np.uint64)
    for name, field in encoder.fields.items():
        known = field.hashes if isinstance(field, CategoryField) else np.arange(field.end - field.first_known)
        salt = np.uint64(xxh3_64_intdigest(name.encode()))
        mixed = (np.array([-1, -2]).astype(np.uint64), known.astype(np.uint64))
        own = (np.concatenate(mixed) ^ salt) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(20)
        codes[field.table_rows] = 1 + own % np.uint64(prime - 1)
    codes[PADDING] = 0
    return torch.from_numpy(codes.astype(np.int64))


class Crosses(Weights):
    """A combination's row is the product of its values' codes modulo a prime, so padding gives row 0."""

    codes: Tensor

    def __init__(self, encoder: Encoder, crosses: Sequence[Sequence[str]], buckets: int) -> None:
        prime = _prime_from(buckets)
        super().__init__(prime, dim=1, spread=0)
        self.register_buffer("codes", _codes(encoder, prime), persistent=False)
        self.count = len(crosses)
        places = {field.name: (block, at) for block in encoder.blocks() for at, field in enumerate(block.fields)}
        # Crosses of the same blocks are worked out together, and those within the context once for a slate.
        self._groups: dict[tuple[tuple[str, bool], ...], list[list[int]]] = {}
        for cross in crosses:
            blocks = tuple((places[name][0].name, places[name][0].is_list) for name in cross)
            self._groups.setdefault(blocks, []).append([places[name][1] for name in cross])

    def forward(self, ids: Ids) -> Tensor:  # type: ignore[override]
        """-> (1 or B,)."""
        logits = []
        for blocks, columns in self._groups.items():
            rows = None  # (1 or B, crosses, combinations of list members)
            for at, (name, is_list) in enumerate(blocks):
                codes = self.codes[ids[name].long()]
                own = codes[:, None] if is_list else codes[:, [cross[at] for cross in columns], None]
                rows = own if rows is None else (rows[..., None] * own[:, :, None]).flatten(2) % self.num_embeddings
            assert rows is not None
            logits.append(self.rows(rows).sum(dim=(1, 2, 3)))
        return total(logits)
