"""The base classes of model configs, and `ClickModel`, which wraps the modules that a config builds.

Most models have this tree of modules, whose names begin their parameters' keys:

    ClickModel              adds the intercept and the bias fields' terms
      body: LogitSum
        deep: EmbeddedNetwork
          fields            encoded ids -> embedded fields
          network           embedded fields -> logits
        first_order, ...    the wide parts: encoded ids -> logits
      conversion: ConversionNetwork, with `data.conversion`
        body                a second one, whose `fields` only scale those of the first
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from clickscore.config import BaseConfig, Share
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.errors import InputError
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, sum_tensors
from clickscore_training.layers.embedding import EmbeddingBase, FieldEmbedding, FirstOrder, IdTensors
from clickscore_training.layers.field_scales import FieldScales
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import MLP
from clickscore_training.models.memory import MAX_MEMORY_GB, check_memory

# The upper bounds here only catch mistakes. `check_size` is what limits a model's memory.
Widths = Annotated[tuple[PositiveInt, ...], Field(max_length=32)]
NonEmptyWidths = Annotated[Widths, Field(min_length=1)]
Dim = Annotated[int, Field(ge=1, le=1024)]


class ModelConfig(BaseConfig):
    """The `model` section of an experiment file. Each model type is a subclass, which builds that model's modules."""

    # The fewest features that the model works with.
    min_fields: ClassVar[int] = 1
    # Whether embeddings can carry a value's main effect. If not, the first-order weights get a weaker penalty.
    embeds_main_effects: ClassVar[bool] = False
    # Whether export should look for towers.
    may_have_towers: ClassVar[bool] = True
    # The keys that most reduce its memory, as the message of a refusal names them.
    size_keys: ClassVar[str] = "dim"

    type: str
    # Penalties on all weights but the embeddings.
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0

    def build_body(self, encoder: Encoder) -> nn.Module:
        """Build the module from encoded ids to (B,) logits."""
        raise NotImplementedError

    def footprint(self, schema: Schema) -> Footprint:
        """Estimate the body's training memory, less its tables, which grow with the vocabulary."""
        return Footprint(activations=4 * len(schema.features))

    def check_size(self, schema: Schema, max_memory_gb: float = MAX_MEMORY_GB, num_outputs: int = 1) -> None:
        """Raise TooLarge if training on these features would take more memory. Builds nothing, so it is quick."""
        check_memory(lambda some: self.footprint(some) * num_outputs, schema, max_memory_gb, self.type, self.size_keys)

    def pretraining_config(self) -> "ModelConfig | None":
        """The config of a model to train first and pass to `init_from_pretrained`, if there is one."""
        return None

    def init_from_pretrained(self, body: nn.Module, pretrained: nn.Module) -> None:
        """Initialise `body` in place from the pretrained model's body."""
        raise NotImplementedError


class NetworkConfig(ModelConfig):
    """A model that is an interaction network on one embedding table, plus any wide parts. FGCNN can use any of them."""

    dim: Dim = 10

    def build_network(self, shape: FieldShape) -> nn.Module:
        """Build an `InteractionNetwork`, or any module with the same `forward`."""
        raise NotImplementedError

    def network_footprint(self, shape: FieldShape) -> Footprint:
        """Estimate the network's memory. The default suits one with few weights and a few copies of its input."""
        return Footprint(activations=4 * shape.width)

    def wide_footprint(self, schema: Schema) -> Footprint:
        """Estimate the wide parts' memory."""
        return super().footprint(schema)

    def footprint(self, schema: Schema) -> Footprint:
        shape = FieldShape.of_schema(schema, self.dim)
        return FieldEmbedding.footprint(shape) + self.network_footprint(shape) + self.wide_footprint(schema)

    def build_wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        """Build the modules that read the ids themselves, by name. Their logits are added to the network's."""
        return {}

    def build_body(self, encoder: Encoder) -> nn.Module:
        deep = EmbeddedNetwork(FieldEmbedding(encoder, self.dim), self.build_network(FieldShape.of(encoder, self.dim)))
        return LogitSum(deep=deep, **self.build_wide_parts(encoder))


class FirstOrderConfig(NetworkConfig):
    """A network with a linear term beside it, which equations call `first_order`."""

    def build_wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        return {"first_order": FirstOrder(encoder)}


class DeepConfig(NetworkConfig):
    """A network that includes an MLP, whose hidden widths are `mlp`."""

    embeds_main_effects = True
    size_keys = "dim or mlp"

    mlp: NonEmptyWidths = (256, 128)
    dropout: Share = 0.0
    batch_norm: bool = False

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.width)

    def mlp_footprint(self, in_features: int) -> Footprint:
        return Footprint.of_dense(in_features, *self.mlp)

    def build_mlp(
        self,
        widths: tuple[int, int],
        head: bool = True,
        activation: Callable[[], nn.Module] = nn.ReLU,
        hidden: Sequence[int] | None = None,
    ) -> MLP:
        """Build an MLP on sides of these widths. `hidden` replaces the sizes in `mlp`."""
        return MLP(widths, hidden or self.mlp, self.batch_norm, self.dropout, activation, head)


class EmbeddedNetwork(nn.Module):
    """An interaction network behind the module that embeds its fields: encoded ids -> (B,) logits."""

    def __init__(self, fields: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.fields = fields
        self.network = network

    def forward(self, ids: IdTensors) -> Tensor:
        logits: Tensor = self.network(*self.fields(ids))
        return logits


class LogitSum(nn.ModuleDict):
    """Named modules that take the same inputs, and whose logits are added."""

    def __init__(self, **parts: nn.Module) -> None:
        super().__init__(parts)

    def forward(self, *inputs: object) -> Tensor:
        return sum_tensors([part(*inputs) for part in self.values()])


class ConversionNetwork(nn.Module):
    """ESMM's second network (Ma et al., SIGIR 2018, arXiv 1804.07931): the logit of a conversion given a click.

    It is a second body of the same type. It has its own interaction network and wide parts, and reads the fields that
    the click's body has embedded.
    """

    def __init__(self, config: ModelConfig, encoder: Encoder) -> None:
        super().__init__()
        self.body = config.build_body(encoder)
        for part in self.body.children():
            if isinstance(part, EmbeddedNetwork):
                fields: Any = part.fields
                is_table = isinstance(fields, FieldEmbedding)
                part.fields = FieldScales(FieldShape.of(encoder, fields.embedding_dim) if is_table else fields.shape)
        self.intercept = nn.Parameter(torch.zeros(1))

    def forward(self, click_body: nn.Module, ids: IdTensors) -> tuple[Tensor, Tensor]:
        """Run both bodies on one embedding of the ids. Returns the click body's (B,) logits, and the conversion's."""
        clicks, conversions = [], list[Tensor]([self.intercept])
        for click_part, own_part in zip(click_body.children(), self.body.children(), strict=True):
            if isinstance(click_part, EmbeddedNetwork) and isinstance(own_part, EmbeddedNetwork):
                sides = click_part.fields(ids)
                clicks.append(click_part.network(*sides))
                conversions.append(own_part.network(*own_part.fields(*sides)))
            else:
                clicks.append(click_part(ids))
                conversions.append(own_part(ids))
        return sum_tensors(clicks), sum_tensors(conversions)


class ClickModel(nn.Module):
    """Any model, as it is trained and exported: logit = body(ids) + intercept + the bias fields' terms.

    That is the logit of a click among all impressions, however the log was sampled. Bias fields, such as an ad's
    position, are known in the log but not when serving. Their terms take no gradient: the trainer fits them apart.
    """

    def __init__(self, config: ModelConfig, encoder: Encoder, has_conversions: bool = False) -> None:
        super().__init__()
        if FieldShape.of(encoder, 1).num_fields < config.min_fields:
            raise InputError(f"{config.type} crosses features, so it needs at least {config.min_fields}")
        self.config = config
        self.body = config.build_body(encoder)
        self.intercept = nn.Parameter(torch.zeros(1))
        self.bias = FirstOrder(encoder, ("bias",)).requires_grad_(False) if encoder.schema.bias else None
        self._default_bias_ids = [
            encoder.fields[name].encode(feature.default)[0] for name, feature in encoder.schema.bias.items()
        ]
        self.conversion = ConversionNetwork(config, encoder) if has_conversions else None
        self._row_bytes = config.footprint(encoder.schema).row_bytes * len(self.bodies)

    @property
    def bodies(self) -> list[nn.Module]:
        """The body of each output."""
        return [self.body, self.conversion.body] if self.conversion else [self.body]

    @property
    def tables(self) -> list[EmbeddingBase]:
        """The bodies' embedding tables."""
        return [layer for body in self.bodies for layer in body.modules() if isinstance(layer, EmbeddingBase)]

    def forward(self, ids: IdTensors) -> Tensor:
        """Encoded ids -> (B,) logits, with the bias fields at their defaults."""
        logits: Tensor = self.body(ids) + self.served_intercept()
        return logits

    def outputs(self, ids: IdTensors) -> dict[str, Tensor]:
        """Encoded ids -> `forward`'s logits and any conversion's, by the name of the graph's output."""
        if self.conversion is None:
            return {LOGIT: self(ids)}
        clicks, conversions = self.conversion(self.body, ids)
        return {LOGIT: clicks + self.served_intercept(), CONVERSION_LOGIT: conversions}

    def batch_bytes(self, inputs: Inputs) -> float:
        """Estimate the memory of a training step on this batch, beyond the weights'."""
        num_rows = len(next(iter(inputs.values())))
        return num_rows * self._row_bytes + sum(table.list_bytes(inputs) for table in self.tables)

    def served_intercept(self) -> Tensor:
        """The constant that serving adds to the body: the intercept, plus the bias fields' terms at their defaults."""
        return self.intercept + self._default_bias()

    def logged_bias(self, ids: IdTensors) -> Tensor | int:
        """What to add to `forward` for the bias fields as they were logged."""
        return 0 if self.bias is None else self.bias(ids) - self._default_bias()

    def _default_bias(self) -> Tensor | int:
        return 0 if self.bias is None else self.bias.weight[self._default_bias_ids].sum()
