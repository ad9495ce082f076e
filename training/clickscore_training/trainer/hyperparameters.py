"""The hyperparameters of one fit."""

import math
from dataclasses import dataclass

from clickscore_training.config import TrainingConfig
from clickscore_training.models.base import ModelConfig

# What the default batch size aims at. More steps learn more from an epoch; fewer, larger ones take less time.
_STEPS_PER_EPOCH = 200
_MIN_BATCH_SIZE = 64  # smaller gives a tiny log more steps, but noisier ones
_MAX_BATCH_SIZE = 4096  # larger trains more rows a second, but takes more memory and leaves fewer steps
# Precisions of Gaussian priors on the weights. Beside a mean loss, each is a penalty that falls as 1 / rows.
# More guards against memorising rare values; less lets a value's effect be learned from fewer rows.
_EMBEDDING_PRIOR = 120
_FIRST_ORDER_PRIOR = 10
_LONE_FIRST_ORDER_PRIOR = 3  # where no embedding can carry a value's own effect


@dataclass(frozen=True)
class Hyperparameters:
    """The `training` section, with the defaults that follow the size of the data worked out."""

    training: TrainingConfig
    rows_per_epoch: int
    upstream_negative_rate: float  # `data.negative_rate`: the share of non-clicks that reached the log

    @property
    def batch_size(self) -> int:
        """The configured size, or else the power of two that gives an epoch about `_STEPS_PER_EPOCH` steps."""
        nearest = 1 << round(math.log2(max(self.rows_per_epoch / _STEPS_PER_EPOCH, _MIN_BATCH_SIZE)))
        return self.training.batch_size or min(nearest, _MAX_BATCH_SIZE)

    @property
    def embedding_l2(self) -> float:
        return self._l2(_EMBEDDING_PRIOR)

    def first_order_l2(self, model: ModelConfig) -> float:
        """Returns the L2 strength of first-order weights. A configured `embedding_l2` applies to them too."""
        return self._l2(_FIRST_ORDER_PRIOR if model.embeds_main_effects else _LONE_FIRST_ORDER_PRIOR)

    def _l2(self, prior: float) -> float:
        return prior / self.rows_per_epoch if self.training.embedding_l2 is None else self.training.embedding_l2

    @property
    def upstream_shift(self) -> float:
        """The log odds of a click among the logged rows, minus the true log odds."""
        return -math.log(self.upstream_negative_rate)

    @property
    def logit_shift(self) -> float:
        """The log odds of a click among the rows that training keeps, minus the true log odds."""
        return self.upstream_shift - math.log(self.training.negative_rate)
