"""Models with no embeddings: logistic regression and Poly-2."""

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
from clickscore_training.models.base import LogitSum, ModelConfig

# The size of a table of hashed crosses. More gives fewer collisions, for more memory. The bound keeps the product of
# two codes within an int64.
Buckets = Annotated[int, Field(ge=3, le=2**31 - 2)]


class LRConfig(ModelConfig):
    """Logistic regression: logit = first_order.

    With `optimizer: ftrl` (McMahan et al., KDD 2013), `l1` makes weights exactly zero.
    """

    optimizer: Literal["adam", "ftrl"] = "adam"

    def build_body(self, encoder: Encoder) -> nn.Module:
        return LogitSum(first_order=FirstOrder(encoder))


class Poly2Config(ModelConfig):
    """Poly-2 (Chang et al., JMLR 2010): logit = first_order + a hashed weight for every two fields' values."""

    min_fields = 2
    size_keys = ""

    hash_buckets: Buckets = 1 << 19

    def build_body(self, encoder: Encoder) -> nn.Module:
        pairs = list(combinations([*encoder.schema.context, *encoder.schema.candidate], 2))
        return LogitSum(first_order=FirstOrder(encoder), crosses=Crosses(encoder, pairs, self.hash_buckets))

    def footprint(self, schema: Schema) -> Footprint:
        num_lists = sum(not feature.is_single for feature in (schema.context | schema.candidate).values())
        # A list makes one group with each other list, and up to three with the inputs of single values.
        num_groups = num_lists * (num_lists + 5) // 2
        return Crosses.footprint(FieldShape.of_schema(schema, 1).num_pairs, num_groups)
