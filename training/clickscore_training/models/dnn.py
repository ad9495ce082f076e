"""Networks on the flattened embeddings: a plain MLP, FNN, Deep Crossing and Wide & Deep."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.errors import InputError, did_you_mean
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, InteractionNetwork, concat_sides
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import FieldEmbedding
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense, SplitLinear
from clickscore_training.models.base import (
    DeepConfig,
    EmbeddedNetwork,
    FirstOrderConfig,
    LogitSum,
    ModelConfig,
    NetworkConfig,
    NonEmptyWidths,
)
from clickscore_training.models.fm import FMConfig
from clickscore_training.models.linear import Buckets


class DNNConfig(DeepConfig):
    """A plain MLP: logit = MLP(x_0)."""

    def build_network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.side_widths)


class FNNConfig(DeepConfig):
    """FNN (Zhang et al., ECIR 2016): logit = MLP(x_0), with tanh.

    An FM is trained first. An id's embedding starts as its weight and its vector there, so it is 1 + `dim` wide.
    """

    def build_network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.side_widths, activation=nn.Tanh)

    def build_body(self, encoder: Encoder) -> nn.Module:
        dim = 1 + self.dim
        network_shape = FieldShape.of(encoder, dim)
        return LogitSum(deep=EmbeddedNetwork(FieldEmbedding(encoder, dim), self.build_network(network_shape)))

    def footprint(self, schema: Schema) -> Footprint:
        return super().footprint(schema) + self.mlp_footprint(FieldShape.of_schema(schema, 1).width)

    def pretraining_config(self) -> ModelConfig:
        return FMConfig(type="fm", dim=self.dim)

    def init_from_pretrained(self, body: Any, pretrained: Any) -> None:
        vectors = torch.cat([pretrained["first_order"].weight, pretrained["deep"].fields.weight], dim=1)
        body["deep"].fields.weight.data.copy_(vectors)
        sources = pretrained["first_order"].projections, pretrained["deep"].fields.projections
        for projection, *parts in zip(body["deep"].fields.projections, *sources, strict=True):
            projection.weight.data.copy_(torch.cat([part.weight for part in parts], dim=1))


class ResidualBlocks(InteractionNetwork):
    """Blocks of x = relu(x + outer(relu(inner(x)))) from x = x_0, then a linear output.

    `first` is the first block's `inner`, which can take a slate's context once.
    """

    def __init__(self, shape: FieldShape, hidden: Sequence[int]) -> None:
        super().__init__()
        width = shape.width
        self.first = SplitLinear(shape.side_widths, hidden[0])
        self.inner = nn.ModuleList(Dense(width, size) for size in hidden[1:])
        self.outer = nn.ModuleList(Dense(size, width) for size in hidden)
        self.head = Dense(width, 1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        x = concat_sides(context, candidate).flatten(1)
        for index, outer in enumerate(self.outer):
            inner = self.inner[index - 1](x) if index else self.first(context, candidate)
            x = (x + outer(inner.relu())).relu()
        logits: Tensor = self.head(x)[:, 0]
        return logits


class DeepCrossingConfig(NetworkConfig):
    """Deep Crossing (Shan et al., KDD 2016): `ResidualBlocks`, whose inner widths are `blocks`."""

    size_keys = "dim or blocks"

    blocks: NonEmptyWidths = (128, 64)

    def build_network(self, shape: FieldShape) -> nn.Module:
        return ResidualBlocks(shape, self.blocks)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Footprint.of_dense(shape.width, *(width for size in self.blocks for width in (size, shape.width)))


class WideDeepConfig(DeepConfig, FirstOrderConfig):
    """Wide & Deep (Cheng et al., DLRS 2016): logit = first_order + hashed crosses + MLP(x_0).

    Each of `crosses` names the features to cross. All of them share one table of about `hash_buckets` weights.
    """

    crosses: tuple[Annotated[tuple[str, ...], Field(min_length=2, max_length=4)], ...] = ()
    hash_buckets: Buckets = 1 << 18

    def build_network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.side_widths)

    def wide_footprint(self, schema: Schema) -> Footprint:
        return super().wide_footprint(schema) + Crosses.footprint(len(self.crosses), num_groups=0)

    def build_wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        known = [*encoder.schema.context, *encoder.schema.candidate]
        unknown = [name for cross in self.crosses for name in cross if name not in known]
        if unknown:
            raise InputError(f"model.crosses: '{unknown[0]}' is not a feature{did_you_mean(unknown[0], known)}")
        crossed = {"crosses": Crosses(encoder, self.crosses, self.hash_buckets)} if self.crosses else {}
        return super().build_wide_parts(encoder) | crossed
