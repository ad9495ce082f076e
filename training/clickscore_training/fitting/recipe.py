"""The settings of one fit, with those that follow the size of the data worked out."""

import math
from dataclasses import dataclass

from clickscore_training.config import Training


@dataclass(frozen=True)
class Recipe:
    training: Training
    batch_size: int
    embedding_l2: float
    first_order_l2: float
    upstream_shift: float  # the logged rows' log odds minus the true ones

    @property
    def logit_shift(self) -> float:
        """The same for the rows that training keeps."""
        return self.upstream_shift - math.log(self.training.negative_rate)

    @classmethod
    def of(cls, training: Training, rows: int, upstream_negative_rate: float) -> "Recipe":
        """A fixed prior on the weights is, beside a mean loss, a penalty that falls as 1 / rows."""
        return cls(
            training,
            batch_size=training.batch_size or min(4096, max(64, 2 ** round(math.log2(max(rows, 1) / 200)))),
            embedding_l2=120 / rows if training.embedding_l2 is None else training.embedding_l2,
            first_order_l2=10 / rows if training.embedding_l2 is None else training.embedding_l2,
            upstream_shift=-math.log(upstream_negative_rate),
        )
