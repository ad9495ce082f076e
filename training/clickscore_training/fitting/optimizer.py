"""One step of learning: Adam, the L2 penalty on whole tables, clipping, and the moving average."""

_MAX_GRADIENT_NORM = 10.0
_TABLE_PACE = 3
_HALVING_COUNT = 100


class Optimizer:
    def __init__(self, model: ClickModel, recipe: Recipe, stage: Stage) -> None:
        """After a warm start the penalty pulls toward the starting weights, so nothing is forgotten."""
        self.model, self.average = model, deepcopy(model).requires_grad_(False)
        self._averaged_steps = min(2000, max(1, stage.rows / recipe.batch_size * 0.5))
        self._rate, self._steps = recipe.training.learning_rate, 0
        rarity = torch.from_numpy(1 / (1 + stage.counts / _HALVING_COUNT)).to(model.intercept)[:, None]
        paces: dict[Tensor, float] = {}
        self._penalties = []
        for table in model.body.modules():
            if isinstance(table, Table):
                is_first_order = isinstance(table, FirstOrder)
                paces[table.weight] = _TABLE_PACE
                strength = (
                    torch.full_like(rarity, recipe.first_order_l2) if is_first_order else recipe.embedding_l2 * rarity
                )
                anchor = table.weight.detach().clone() if stage.inherited.any() else None
                self._penalties.append((table.weight, strength, anchor))
        self._weights, self._averages = list(model.parameters()), list(self.average.parameters())
        groups = [{"params": [weight], "pace": pace} for weight, pace in paces.items()]
        groups.append({"params": [weight for weight in self._weights if weight not in paces], "pace": 1})
        self._adam = torch.optim.Adam(groups, fused=True)

    def set_rate(self, share: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = self._rate * group["pace"] * share

    def step(self, loss: Tensor) -> None:
        self._adam.zero_grad()
        loss.backward()
        with torch.no_grad():
            nn.utils.clip_grad_norm_(self._weights, _MAX_GRADIENT_NORM, foreach=True)
            for weight, strength, anchor in self._penalties:
                weight.grad.addcmul_(weight if anchor is None else weight - anchor, strength)  # type: ignore[union-attr]
            self._adam.step()
            self._steps += 1
            newest_share = max(1 / self._averaged_steps, 4 / (3 + self._steps))
            torch._foreach_lerp_(self._averages, self._weights, newest_share)  # type: ignore[arg-type]

    def adjust(self, change: Callable[[ClickModel], None]) -> None:
        """Apply a change of the intercept and the bias terms to the average, and the same to the model."""
        before = self.average.intercept.clone()
        change(self.average)
        self.model.intercept.data += self.average.intercept - before
        if self.model.bias and self.average.bias:
            self.model.bias.load_state_dict(self.average.bias.state_dict())

    def state_dict(self) -> dict[str, Any]:
        parts = {"model": self.model, "average": self.average, "adam": self._adam}
        return {"steps": self._steps} | {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self.model.load_state_dict(state["model"])
        self.average.load_state_dict(state["average"])
        self._adam.load_state_dict(state["adam"])
