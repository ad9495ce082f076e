"""One step of learning: clipping, the penalties, Adam or FTRL, and a moving average of the weights."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from clickscore_training.data.train_set import TrainSet
from clickscore_training.layers.embedding import EmbeddingBase
from clickscore_training.models.base import ClickModel
from clickscore_training.models.linear import LRConfig
from clickscore_training.trainer.ftrl import FTRL
from clickscore_training.trainer.hyperparameters import Hyperparameters
from clickscore_training.trainer.penalties import TablePenalty

_MAX_GRADIENT_NORM = 10.0
_TABLE_PACE = 3  # a table's row is in few batches, so it takes longer steps
_FTRL_PACE = 100
_AVERAGED_EPOCHS, _MOST_AVERAGED_STEPS = 0.5, 2000


class Optimizer:
    """Steps `model`; what is validated and published is `average`."""

    def __init__(self, model: ClickModel, recipe: Hyperparameters, stage: TrainSet) -> None:
        settings, training = model.settings, recipe.training
        tables = [layer for layer in model.body.modules() if isinstance(layer, EmbeddingBase)]
        looked_up = [table.weight for table in tables]
        dense = [weight for weight in model.parameters() if weight.requires_grad and weight not in set(looked_up)]
        self._penalties = [TablePenalty(table, settings, recipe, stage) for table in tables]
        self._plainly_penalised = [
            weight for name, weight in model.body.named_parameters() if _is_matrix(name, weight, dense)
        ]
        self._parts: list[torch.optim.Optimizer] = [torch.optim.Adam([{"params": dense, "pace": 1}], fused=True)]
        if isinstance(settings, LRConfig) and settings.optimizer == "ftrl":
            l1, l2 = settings.l1 * stage.rows, (settings.l2 + recipe.first_order_l2(settings)) * stage.rows
            self._parts.append(FTRL([{"params": looked_up, "pace": _FTRL_PACE}], l1, l2, recipe.batch_size))
            self._penalties, is_averaged = [], False
        elif training.sparse:
            self._parts.append(torch.optim.SparseAdam([{"params": looked_up, "pace": _TABLE_PACE}]))
            is_averaged = False
        else:
            self._parts[0].add_param_group({"params": looked_up, "pace": _TABLE_PACE})
            is_averaged = True
        for table in tables:
            table.sparse = training.sparse and bool(self._penalties)
        # An average of a table would cost a pass over all of it at each step, and blur FTRL's exact zeros.
        unaveraged = [] if is_averaged else looked_up
        self.model, self.average = model, deepcopy(model, {id(weight): weight for weight in unaveraged})
        pairs = [
            pair for pair in zip(self.average.parameters(), model.parameters(), strict=True) if pair[0] is not pair[1]
        ]
        self._averages, self._weights = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        self._averaged_steps = min(_MOST_AVERAGED_STEPS, max(1, _AVERAGED_EPOCHS * stage.rows / recipe.batch_size))
        self._rate, self._steps = training.learning_rate, 0

    def set_rate(self, share: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = self._rate * group["pace"] * share

    def step(self, losses: Iterable[Tensor]) -> None:
        """One step on the sum of the losses. Each is differentiated, and so freed, before the next is asked for."""
        for part in self._parts:
            part.zero_grad()
        for loss in losses:
            loss.backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
            for penalty in self._penalties:
                penalty.add()
            for weight in self._plainly_penalised if self.model.settings.l1 or self.model.settings.l2 else ():
                if weight.grad is not None:
                    weight.grad += self.model.settings.l1 * weight.sign() + self.model.settings.l2 * weight
            for part in self._parts:
                part.step()
            self._steps += 1
            torch._foreach_lerp_(self._averages, self._weights, max(1 / self._averaged_steps, 4 / (3 + self._steps)))  # type: ignore[arg-type]

    def adjust(self, change: Callable[[ClickModel], None]) -> None:
        """Apply a change of the intercept and the bias terms to the average, and the same to the model."""
        before = self.average.intercept.detach().clone()
        change(self.average)
        self.model.intercept.data += self.average.intercept.data - before
        if self.model.bias and self.average.bias:
            self.model.bias.load_state_dict(self.average.bias.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "parts": [part.state_dict() for part in self._stateful()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        for part, own in zip(self._stateful(), state["parts"], strict=True):
            part.load_state_dict(own)

    def _stateful(self) -> list[Any]:
        return [self.model, self.average, *self._parts]


def _is_matrix(name: str, weight: Tensor, dense: list[nn.Parameter]) -> bool:
    """Biases and batch norm's scales are not penalised."""
    return weight in set(dense) and "bias" not in name and (weight.dim() > 1 or "outputs" in name)
