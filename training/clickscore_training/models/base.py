"""What every model is: settings that build a network, inside one wrapper that gives the true logit."""

from collections.abc import Callable
from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.settings import Settings, Share
from clickscore_training.layers.fields import FirstOrder, Ids, Network, Shape, Table
from clickscore_training.layers.mlp import MLP

Widths = Annotated[tuple[PositiveInt, ...], Field(max_length=32)]
SomeWidths = Annotated[Widths, Field(min_length=1)]


class ModelSettings(Settings):
    type: str

    def body(self, encoder: Encoder) -> nn.Module:
        """A module from encoded ids to (B,) logits."""
        raise NotImplementedError


class NetworkSettings(ModelSettings):
    """A model that is an interaction network on one embedding table. Any can be FGCNN's classifier."""

    has_first_order: ClassVar[bool] = False

    dim: Annotated[int, Field(ge=1, le=1024)] = 10

    def network(self, shape: Shape) -> Network:
        raise NotImplementedError

    def body(self, encoder: Encoder) -> nn.Module:
        network = self.network(Shape.of(encoder, self.dim))
        return Embedded(Table(encoder, self.dim), network, FirstOrder(encoder) if self.has_first_order else None)


class DeepSettings(NetworkSettings):
    mlp: Widths = (256, 128)
    dropout: Share = 0.0
    batch_norm: bool = False

    def build_mlp(
        self, widths: tuple[int, int], head: bool = True, activation: Callable[[], nn.Module] = nn.ReLU
    ) -> MLP:
        return MLP(widths, self.mlp, self.batch_norm, self.dropout, activation, head)


class Embedded(nn.Module):
    def __init__(self, fields: nn.Module, network: Network, first_order: FirstOrder | None) -> None:
        super().__init__()
        self.fields, self.network, self.first_order = fields, network, first_order

    def forward(self, ids: Ids) -> Tensor:
        logits: Tensor = self.network(*self.fields(ids))
        return logits if self.first_order is None else logits + self.first_order.total(ids, "context", "candidate")


class Sum(Network):
    """Networks on the same fields, whose logits add up."""

    def __init__(self, **parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleDict(parts)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        logits: list[Tensor] = [part(context, candidate) for part in self.parts.values()]
        return sum(logits[1:], logits[0])


class ClickModel(nn.Module):
    """Gives the logit of a click among all impressions, however the log was sampled."""

    def __init__(self, settings: ModelSettings, encoder: Encoder) -> None:
        super().__init__()
        self.body = settings.body(encoder)
        self.intercept = nn.Parameter(torch.zeros(1))
        self.bias = FirstOrder(encoder).requires_grad_(False) if encoder.schema.bias else None
        defaults = {name: feature.default for name, feature in encoder.schema.bias.items()}
        self._bias_defaults = [
            field.rows(defaults[name])[0] for name, field in encoder.fields.items() if name in defaults
        ]

    def forward(self, ids: Ids) -> Tensor:
        """(B,) logits, with the bias fields as they were logged."""
        return self.as_served(ids) + self.logged_bias(ids)

    def as_served(self, ids: Ids) -> Tensor:
        """(B,) logits, with the bias fields at their defaults."""
        logits: Tensor = self.body(ids) + self.served_intercept()
        return logits

    def served_intercept(self) -> Tensor:
        return self.intercept + self._default_bias()

    def logged_bias(self, ids: Ids) -> Tensor | int:
        return 0 if self.bias is None else self.bias.total(ids, "bias") - self._default_bias()

    def _default_bias(self) -> Tensor | int:
        return 0 if self.bias is None else self.bias.weight[self._bias_defaults].sum()
