"""The settings of one fit, with those that follow the size of the data worked out."""

import math
from dataclasses import dataclass

from clickscore_training.config import TrainingConfig
from clickscore_training.models.base import ModelConfig

_STEPS_PER_EPOCH, _SMALLEST_BATCH, _LARGEST_BATCH = 200, 64, 4096
# Precisions of Gaussian priors on the weights. Beside a mean loss, each is a penalty that falls as 1 / rows.
_EMBEDDING_PRIOR, _FIRST_ORDER_PRIOR, _LONE_FIRST_ORDER_PRIOR = 120, 10, 3


@dataclass(frozen=True)
class Hyperparameters:
    training: TrainingConfig
    rows: int
    upstream_negative_rate: float

    @property
    def batch_size(self) -> int:
        nearest = 1 << round(math.log2(max(self.rows / _STEPS_PER_EPOCH, _SMALLEST_BATCH)))
        return self.training.batch_size or min(nearest, _LARGEST_BATCH)

    @property
    def embedding_l2(self) -> float:
        return self._l2(_EMBEDDING_PRIOR)

    def first_order_l2(self, model: ModelConfig) -> float:
        return self._l2(_FIRST_ORDER_PRIOR if model.embeds_effects else _LONE_FIRST_ORDER_PRIOR)

    def _l2(self, prior: float) -> float:
        return prior / self.rows if self.training.embedding_l2 is None else self.training.embedding_l2

    @property
    def upstream_shift(self) -> float:
        """The logged rows' log odds minus the true ones."""
        return -math.log(self.upstream_negative_rate)

    @property
    def logit_shift(self) -> float:
        """The same for the rows that training keeps."""
        return self.upstream_shift - math.log(self.training.negative_rate)
