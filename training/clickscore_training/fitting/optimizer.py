"""One step of learning: Adam, the L2 penalty on whole tables, clipping, and the moving average."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from clickscore_training.fitting.recipe import Recipe
from clickscore_training.layers.fields import FirstOrder, Table
from clickscore_training.models.base import ClickModel
import os
_MAX_GRADIENT_NORM = 10.0
_FIRST_ORDER_PACE = float(os.environ.get("FP", 10))  # a weight that adds straight to the logit has further to go than one among many
_BIAS_PACE = 30
_TP = float(os.environ.get("TP", 1))


class Optimizer:
    def __init__(self, model: ClickModel, recipe: Recipe, averaged_steps: float, warm: bool) -> None:
        """After a warm start the penalty pulls toward the starting weights, so absent values are not forgotten."""
        self.model, self.average = model, deepcopy(model).requires_grad_(False)
        self._averaged_steps, self._steps = averaged_steps, 0
        self._rate = recipe.training.learning_rate
        tables = [layer for layer in model.body.modules() if isinstance(layer, Table)]
        groups: list[dict[str, Any]] = [
            {"params": [table.weight], "weight_decay": recipe.first_order_l2, "pace": _FIRST_ORDER_PACE}
            if isinstance(table, FirstOrder)
            else {"params": [table.weight], "weight_decay": recipe.embedding_l2, "pace": _TP}
            for table in tables
        ]
        self._anchors = [(group, group["params"][0].detach().clone()) for group in groups] if warm else []
        if model.bias is not None:
            groups.append({"params": [model.bias.weight], "pace": _BIAS_PACE})
        grouped = {group["params"][0] for group in groups}
        groups.append({"params": [weight for weight in model.parameters() if weight not in grouped], "pace": 1})
        self._adam = torch.optim.Adam(groups, fused=True)
        self._weights, self._averages = list(model.parameters()), list(self.average.parameters())

    def set_rate(self, share: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = self._rate * group["pace"] * share

    def step(self, loss: Tensor) -> None:
        self._adam.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
        for group, anchor in self._anchors:
            group["params"][0].grad.sub_(anchor, alpha=group["weight_decay"])
        self._adam.step()
        self._steps += 1
        with torch.no_grad():
            newest_share = max(1 / self._averaged_steps, 4 / (3 + self._steps))
            torch._foreach_lerp_(self._averages, self._weights, newest_share)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        parts = {"model": self.model, "average": self.average, "adam": self._adam}
        return {"steps": self._steps} | {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self.model.load_state_dict(state["model"])
        self.average.load_state_dict(state["average"])
        self._adam.load_state_dict(state["adam"])
