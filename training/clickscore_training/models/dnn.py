"""Networks on the flattened embeddings: a plain MLP, FNN (Zhang et al., ECIR 2016),
Deep Crossing (Shan et al., KDD 2016) and Wide & Deep (Cheng et al., DLRS 2016).
"""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.errors import InputError, did_you_mean
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, InteractionNetwork, joined
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import FieldEmbedding
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import Dense, SplitLinear
from clickscore_training.models.base import (
    DeepConfig,
    Embedded,
    FirstOrderConfig,
    ModelConfig,
    NetworkConfig,
    SomeWidths,
    Sum,
)
from clickscore_training.models.fm import FMConfig
from clickscore_training.models.linear import Buckets


class DNNConfig(DeepConfig):
    def network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.flat)


class FNNConfig(DeepConfig):
    """A value's vector starts as its weight and its vector in a trained FM."""

    def network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.flat, activation=nn.Tanh)

    def body(self, encoder: Encoder) -> nn.Module:
        return Sum(
            deep=Embedded(FieldEmbedding(encoder, 1 + self.dim), self.network(FieldShape.of(encoder, 1 + self.dim)))
        )

    def footprint(self, schema: Schema) -> Footprint:
        return super().footprint(schema) + self.mlp_footprint(FieldShape.of_schema(schema, 1).width)

    def pretraining(self) -> ModelConfig:
        return FMConfig(type="fm", dim=self.dim)

    def start_from(self, body: Any, pretrained: Any) -> None:
        start = torch.cat([pretrained["first_order"].weight, pretrained["deep"].fields.weight], dim=1)
        body["deep"].fields.weight.data.copy_(start)


class ResidualBlocks(InteractionNetwork):
    def __init__(self, shape: FieldShape, hidden: Sequence[int]) -> None:
        super().__init__()
        width = sum(shape.flat)
        self.first = SplitLinear(shape.flat, hidden[0])
        self.inner = nn.ModuleList(Dense(width, size) for size in hidden[1:])
        self.outer = nn.ModuleList(Dense(size, width) for size in hidden)
        self.head = Dense(width, 1)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        x = joined(context, candidate).flatten(1)
        for block, outer in enumerate(self.outer):
            inner = self.inner[block - 1](x) if block else self.first(context, candidate)
            x = (x + outer(inner.relu())).relu()
        logits: Tensor = self.head(x)[:, 0]
        return logits


class DeepCrossingConfig(NetworkConfig):
    size_settings = "dim or blocks"

    blocks: SomeWidths = (128, 64)

    def network(self, shape: FieldShape) -> nn.Module:
        return ResidualBlocks(shape, self.blocks)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Footprint.of_dense(shape.width, *(width for size in self.blocks for width in (size, shape.width)))


class WideDeepConfig(DeepConfig, FirstOrderConfig):
    crosses: tuple[Annotated[tuple[str, ...], Field(min_length=2, max_length=4)], ...] = ()
    hash_buckets: Buckets = 1 << 18

    def network(self, shape: FieldShape) -> nn.Module:
        return self.build_mlp(shape.flat)

    def wide_footprint(self, schema: Schema) -> Footprint:
        return super().wide_footprint(schema) + Crosses.footprint(len(self.crosses), groups=0)

    def wide_parts(self, encoder: Encoder) -> dict[str, nn.Module]:
        known = [*encoder.schema.context, *encoder.schema.candidate]
        for name in {name for cross in self.crosses for name in cross}.difference(known):
            raise InputError(f"model.crosses: '{name}' is not a feature{did_you_mean(name, known)}")
        crossed = {"crosses": Crosses(encoder, self.crosses, self.hash_buckets)} if self.crosses else {}
        return super().wide_parts(encoder) | crossed
