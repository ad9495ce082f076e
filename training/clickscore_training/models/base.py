"""What every model is: settings that build a body, inside one wrapper that gives the true logit."""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from clickscore.config import BaseConfig, Share
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, total
from clickscore_training.layers.embedding import EmbeddingBase, FieldEmbedding, FirstOrder, IdTensors
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import MLP
from clickscore_training.models.memory import MAX_MEMORY_GB, check_memory

Widths = Annotated[tuple[PositiveInt, ...], Field(max_length=32)]
SomeWidths = Annotated[Widths, Field(min_length=1)]
Dim = Annotated[int, Field(ge=1, le=1024)]


class ModelConfig(BaseConfig):
    least_fields: ClassVar[int] = 1
    # Whether embeddings can carry a value's own effect. If not, the first-order weights need more freedom.
    embeds_effects: ClassVar[bool] = False
    may_have_towers: ClassVar[bool] = True
    # The settings that most reduce its memory.
    size_settings: ClassVar[str] = "dim"

    type: str
    l1: NonNegativeFloat = 0.0  # on all but the embeddings
    l2: NonNegativeFloat = 0.0

    def body(self, encoder: Encoder) -> nn.Module:
        """A module from encoded ids to (B,) logits."""
        raise NotImplementedError

    def footprint(self, schema: Schema) -> Footprint:
        """Of the body, but for its tables, which grow with the vocabulary."""
        return Footprint(activations=4 * len(schema.features))

    def check_size(self, schema: Schema, max_memory_gb: float = MAX_MEMORY_GB) -> None:
        """Raises TooLarge if training on these features would take more memory. Builds nothing, so it is quick."""
        check_memory(self.footprint, schema, max_memory_gb, self.type, self.size_settings)

    def pretraining(self) -> "ModelConfig | None":
        """A model to train first, and to hand to `start_from`."""
        return None

    def start_from(self, body: nn.Module, pretrained: nn.Module) -> None:
        raise NotImplementedError


class NetworkConfig(ModelConfig):
    """A model that is an interaction network on one embedding table. Any can be FGCNN's classifier."""

    dim: Dim = 10

    def network(self, shape: FieldShape) -> nn.Module:
        """A Network, or any module with its `forward`."""
        raise NotImplementedError

    def network_footprint(self, shape: FieldShape) -> Footprint:
        """The default suits a network with few weights that holds a few copies of its input."""
        return Footprint(activations=4 * shape.width)

    def wide_footprint(self, schema: Schema) -> Footprint:
        return super().footprint(schema)

    def footprint(self, schema: Schema) -> Footprint:
        shape = FieldShape.of_schema(schema, self.dim)
        return FieldEmbedding.footprint(shape) + self.network_footprint(shape) + self.wide_footprint(schema)

    def wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        """Modules on the ids themselves, whose logits are added."""
        return {}

    def body(self, encoder: Encoder) -> nn.Module:
        deep = Embedded(FieldEmbedding(encoder, self.dim), self.network(FieldShape.of(encoder, self.dim)))
        return Sum(deep=deep, **self.wide_parts(encoder))


class FirstOrderConfig(NetworkConfig):
    def wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        return {"first_order": FirstOrder(encoder)}


class DeepConfig(NetworkConfig):
    embeds_effects = True
    size_settings = "dim or mlp"

    mlp: SomeWidths = (256, 128)
    dropout: Share = 0.0
    batch_norm: bool = False

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.width)

    def mlp_footprint(self, inputs: int) -> Footprint:
        return Footprint.of_dense(inputs, *self.mlp)

    def build_mlp(
        self,
        widths: tuple[int, int],
        head: bool = True,
        activation: Callable[[], nn.Module] = nn.ReLU,
        hidden: Sequence[int] | None = None,
    ) -> MLP:
        return MLP(widths, hidden or self.mlp, self.batch_norm, self.dropout, activation, head)


class Embedded(nn.Module):
    def __init__(self, fields: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.fields, self.network = fields, network

    def forward(self, ids: IdTensors) -> Tensor:
        logits: Tensor = self.network(*self.fields(ids))
        return logits


class Sum(nn.ModuleDict):
    """Modules on the same inputs, whose logits add up."""

    def __init__(self, **parts: nn.Module) -> None:
        super().__init__(parts)

    def forward(self, *inputs: object) -> Tensor:
        return total([part(*inputs) for part in self.values()])


class ClickModel(nn.Module):
    """Gives the logit of a click among all impressions, however the log was sampled."""

    def __init__(self, settings: ModelConfig, encoder: Encoder) -> None:
        super().__init__()
        if FieldShape.of(encoder, 1).fields < settings.least_fields:
            raise InputError(f"{settings.type} crosses features, so it needs at least {settings.least_fields}")
        self.settings, self.body = settings, settings.body(encoder)
        self._row_bytes = settings.footprint(encoder.schema).row_bytes
        self.intercept = nn.Parameter(torch.zeros(1))
        self.bias = FirstOrder(encoder, ("bias",)).requires_grad_(False) if encoder.schema.bias else None
        self._bias_defaults = [encoder.fields[name].encode(own.default)[0] for name, own in encoder.schema.bias.items()]

    def forward(self, ids: IdTensors) -> Tensor:
        """(B,) logits, with the bias fields at their defaults."""
        logits: Tensor = self.body(ids) + self.served_intercept()
        return logits

    def batch_bytes(self, inputs: Inputs) -> float:
        """About how much memory a training step on these rows takes, beyond the weights'."""
        tables = [layer for layer in self.body.modules() if isinstance(layer, EmbeddingBase)]
        return len(next(iter(inputs.values()))) * self._row_bytes + sum(each.list_bytes(inputs) for each in tables)

    def served_intercept(self) -> Tensor:
        return self.intercept + self._default_bias()

    def logged_bias(self, ids: IdTensors) -> Tensor | int:
        """What to add to `forward` for the bias fields as they were logged."""
        return 0 if self.bias is None else self.bias(ids) - self._default_bias()

    def _default_bias(self) -> Tensor | int:
        return 0 if self.bias is None else self.bias.weight[self._bias_defaults].sum()
