"""Models with no embedding: logistic regression, and Poly-2 (Chang et al., JMLR 2010)."""

from itertools import combinations
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import FirstOrder
from clickscore_training.layers.footprint import Footprint
from clickscore_training.models.base import ModelConfig, Sum

Buckets = Annotated[int, Field(ge=3, le=2**31 - 2)]


class LRConfig(ModelConfig):
    """With `optimizer: ftrl` (McMahan et al., KDD 2013), `l1` makes weights exactly zero."""

    optimizer: Literal["adam", "ftrl"] = "adam"

    def body(self, encoder: Encoder) -> nn.Module:
        return Sum(first_order=FirstOrder(encoder))


class Poly2Config(ModelConfig):
    least_fields, size_settings = 2, ""

    hash_buckets: Buckets = 1 << 19

    def body(self, encoder: Encoder) -> nn.Module:
        pairs = list(combinations([*encoder.schema.context, *encoder.schema.candidate], 2))
        return Sum(first_order=FirstOrder(encoder), crosses=Crosses(encoder, pairs, self.hash_buckets))

    def footprint(self, schema: Schema) -> Footprint:
        lists = sum(not feature.is_single for feature in (schema.context | schema.candidate).values())
        # Each list is crossed with each other list, and with the single values of each side, apart.
        return Crosses.footprint(FieldShape.of_schema(schema, 1).pairs, groups=lists * (lists + 5) // 2)
