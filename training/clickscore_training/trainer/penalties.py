"""The L2 penalty on an embedding table, added to its gradient so that it passes through Adam."""

import numpy as np
import torch

from clickscore_training.data.train_set import TrainSet
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import EmbeddingBase, FirstOrder
from clickscore_training.models.base import ModelConfig
from clickscore_training.trainer.hyperparameters import Hyperparameters

# The count at which a value's embedding gets half the penalty. More holds commoner values back; less frees rarer ones.
_HALVING_COUNT = 100
# Up to this many crosses get the first-order penalty, and more get it in proportion. A higher number lets a model
# with many crosses fit more, and overfit more.
_CROSSES_PER_FIRST_ORDER = 5


class EmbeddingPenalty:
    """One table's L2 penalty, with a strength for each id.

    It covers the whole table at each step. With sparse updates it covers only a batch's ids, more strongly, so that it
    is the same on average.

    An embedding's penalty falls with its value's count. One strength for all would have to choose between memorising
    rare ids and shrinking every vector to zero, from where no interaction is ever learned. After a warm start it pulls
    toward the starting weights, so values that today's log lacks are not forgotten.
    """

    def __init__(
        self, table: EmbeddingBase, config: ModelConfig, hparams: Hyperparameters, train_set: TrainSet
    ) -> None:
        self._config = config
        first_order_l2 = hparams.first_order_l2(config)
        self._weight = table.weight
        self._adds_to_logit = isinstance(table, FirstOrder | Crosses)
        if isinstance(table, Crosses):
            counts = np.full(len(table.weight), max(1, train_set.rows_per_epoch * table.count / len(table.weight)))
            strengths = np.full(len(counts), first_order_l2 * max(1, table.count / _CROSSES_PER_FIRST_ORDER))
        else:
            counts = train_set.id_counts
            embedding_strengths = hparams.embedding_l2 / (1 + counts / _HALVING_COUNT)
            strengths = np.full(len(counts), first_order_l2) if self._adds_to_logit else embedding_strengths
        if hparams.training.sparse:  # divide by the chance that an id is in a batch
            strengths = strengths / -np.expm1(-np.maximum(counts, 1) * hparams.batch_size / len(train_set))
        self._strengths = torch.from_numpy(strengths).to(table.weight)[:, None]
        self._anchor = table.weight.detach().clone() if train_set.is_inherited.any() else None

    def add_to_gradient(self) -> None:
        """Adds the penalty's gradient in place. Weights that add straight to the logit get `l1` and `l2` too."""
        assert self._weight.grad is not None
        gradient, ids = self._weight.grad, slice(None)
        if gradient.is_sparse:
            self._weight.grad = gradient.coalesce()
            gradient, ids = self._weight.grad.values(), self._weight.grad.indices()[0]  # type: ignore[assignment]
        weight, config = self._weight[ids], self._config
        gradient.addcmul_(weight if self._anchor is None else weight - self._anchor[ids], self._strengths[ids])
        if self._adds_to_logit and (config.l1 or config.l2):
            gradient += config.l1 * weight.sign() + config.l2 * weight
