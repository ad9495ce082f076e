"""The L2 penalty on a table, added to its gradient so that it passes through Adam."""

import numpy as np
import torch

from clickscore_training.data.train_set import TrainSet
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import EmbeddingBase, FirstOrder
from clickscore_training.models.base import ModelConfig
from clickscore_training.trainer.hyperparameters import Hyperparameters

_HALVING_COUNT = 100
_CROSSES_PER_FIRST_ORDER = 5


class TablePenalty:
    """Covers the whole table at each step. With sparse updates it covers a batch's rows, as much on average.

    An embedding's penalty falls with its value's count. One strength for all would have to choose between
    memorising rare ids and shrinking every vector to zero, from where no interaction is ever learned.
    After a warm start it pulls toward the starting weights, so values that today's log lacks are not forgotten.
    """

    def __init__(self, table: EmbeddingBase, settings: ModelConfig, recipe: Hyperparameters, stage: TrainSet) -> None:
        self._settings, first_order_l2 = settings, recipe.first_order_l2(settings)
        self._weight, self._adds_to_logit = table.weight, isinstance(table, FirstOrder | Crosses)
        if isinstance(table, Crosses):
            counts = np.full(len(table.weight), max(1, stage.rows * table.count / len(table.weight)))
            strengths = np.full(len(counts), first_order_l2 * max(1, table.count / _CROSSES_PER_FIRST_ORDER))
        else:
            counts = stage.counts
            of_embeddings = recipe.embedding_l2 / (1 + counts / _HALVING_COUNT)
            strengths = np.full(len(counts), first_order_l2) if self._adds_to_logit else of_embeddings
        if recipe.training.sparse:
            strengths = strengths / -np.expm1(-np.maximum(counts, 1) * recipe.batch_size / len(stage))
        self._strengths = torch.from_numpy(strengths).to(table.weight)[:, None]
        self._anchor = table.weight.detach().clone() if stage.inherited.any() else None

    def add(self) -> None:
        assert self._weight.grad is not None
        gradient, rows = self._weight.grad, slice(None)
        if gradient.is_sparse:
            self._weight.grad = gradient.coalesce()
            gradient, rows = self._weight.grad.values(), self._weight.grad.indices()[0]  # type: ignore[assignment]
        weight, settings = self._weight[rows], self._settings
        gradient.addcmul_(weight if self._anchor is None else weight - self._anchor[rows], self._strengths[rows])
        if self._adds_to_logit and (settings.l1 or settings.l2):
            gradient += settings.l1 * weight.sign() + settings.l2 * weight
