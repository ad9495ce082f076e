"""One training step: gradient clipping, the penalties, Adam or FTRL, and a moving average of the weights."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from clickscore_training.data.train_set import TrainSet
from clickscore_training.models.base import ClickModel
from clickscore_training.models.linear import LRConfig
from clickscore_training.trainer.ftrl import FTRL
from clickscore_training.trainer.hyperparameters import Hyperparameters
from clickscore_training.trainer.penalties import EmbeddingPenalty

_MAX_GRADIENT_NORM = 10.0  # less guards better against a wild batch, but begins to clip ordinary ones
# Multiples of the learning rate. More learns in fewer steps, and less is steadier.
_TABLE_LR_MULTIPLIER = 3  # an id is in few batches, so it takes longer steps
_FTRL_LR_MULTIPLIER = 100  # FTRL's steps shrink as gradients add up, so it starts far above Adam
# The moving average's window, and a cap on it. Longer removes more noise; shorter follows the weights more closely.
_AVERAGED_EPOCHS = 0.5
_MAX_AVERAGED_STEPS = 2000
# Early on, the window is about the steps so far over this. More forgets the starting weights sooner; less is smoother.
_AVERAGE_WARMUP = 4

_LR_MULTIPLIER = "pace"  # its key in a parameter group, which checkpoints store


class Optimizer:
    """Updates `model`, and keeps `average`: the moving average of its weights that is validated and published.

    Dense weights use Adam. Embedding tables use Adam, SparseAdam or FTRL. With the last two they are not averaged, and
    both models share them.
    """

    def __init__(self, model: ClickModel, hparams: Hyperparameters, train_set: TrainSet) -> None:
        config, training = model.config, hparams.training
        tables = model.tables
        table_weights = [table.weight for table in tables]
        dense = [weight for weight in model.parameters() if weight.requires_grad and weight not in set(table_weights)]
        self._penalties = [EmbeddingPenalty(table, config, hparams, train_set) for table in tables]
        self._penalised_matrices = [
            weight
            for body in model.bodies
            for name, weight in body.named_parameters()
            if _is_matrix(name, weight, dense)
        ]
        adam = torch.optim.Adam([{"params": dense, _LR_MULTIPLIER: 1}], fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [adam]
        table_group = {"params": table_weights, _LR_MULTIPLIER: _TABLE_LR_MULTIPLIER}
        if isinstance(config, LRConfig) and config.optimizer == "ftrl":
            l1 = config.l1 * train_set.rows_per_epoch
            l2 = (config.l2 + hparams.first_order_l2(config)) * train_set.rows_per_epoch
            table_group[_LR_MULTIPLIER] = _FTRL_LR_MULTIPLIER
            self._optimizers.append(FTRL([table_group], l1, l2, hparams.batch_size))
            self._penalties = []  # FTRL applies its own
            averages_tables = False
        elif training.sparse:
            self._optimizers.append(torch.optim.SparseAdam([table_group]))
            averages_tables = False
        else:
            adam.add_param_group(table_group)
            averages_tables = True
        for table in tables:
            table.sparse = training.sparse and bool(self._penalties)  # FTRL needs dense gradients

        # An average of a table would cost a pass over all of it at each step, and blur FTRL's exact zeros.
        shared = [] if averages_tables else table_weights
        self.model = model
        self.average = deepcopy(model, memo={id(weight): weight for weight in shared})
        self._averages: list[Tensor] = []
        self._weights: list[Tensor] = []  # those that are averaged; only their gradients are clipped
        for average, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            if average is not weight:
                self._averages.append(average)
                self._weights.append(weight)
        self._averaged_steps = min(
            _MAX_AVERAGED_STEPS, max(1, _AVERAGED_EPOCHS * train_set.rows_per_epoch / hparams.batch_size)
        )
        self._learning_rate = training.learning_rate
        self._steps = 0

    def set_lr_scale(self, scale: float) -> None:
        """Sets the learning rate to this multiple of the configured one."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self._learning_rate * group[_LR_MULTIPLIER] * scale

    def step(self) -> None:
        """Takes one step along the model's gradients."""
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
            for penalty in self._penalties:
                penalty.add_to_gradient()
            config = self.model.config
            if config.l1 or config.l2:
                for weight in self._penalised_matrices:
                    if weight.grad is not None:
                        weight.grad += config.l1 * weight.sign() + config.l2 * weight
            for optimizer in self._optimizers:
                optimizer.step()
            self._steps += 1
            newest_share = max(1 / self._averaged_steps, _AVERAGE_WARMUP / (_AVERAGE_WARMUP - 1 + self._steps))
            torch._foreach_lerp_(self._averages, self._weights, newest_share)

    def adjust(self, change: Callable[[ClickModel], None]) -> None:
        """Applies a change of the intercept and the bias terms to the average, and the same change to the model."""
        before = self.average.intercept.detach().clone()
        change(self.average)
        self.model.intercept.data += self.average.intercept.data - before
        if self.model.bias and self.average.bias:
            self.model.bias.load_state_dict(self.average.bias.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs: both models' weights as well as the optimizers' state."""
        return {"steps": self._steps, "parts": [part.state_dict() for part in self._stateful_parts()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        for part, part_state in zip(self._stateful_parts(), state["parts"], strict=True):
            part.load_state_dict(part_state)

    def _stateful_parts(self) -> list[Any]:
        return [self.model, self.average, *self._optimizers]


def _is_matrix(name: str, weight: Tensor, dense: list[nn.Parameter]) -> bool:
    """Returns whether the model's `l1` and `l2` apply to a weight. Biases and batch norm's scales are exempt."""
    return weight in set(dense) and "bias" not in name and (weight.dim() > 1 or "outputs" in name)
