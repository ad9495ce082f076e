"""Factorisation machines: FM (Rendle, ICDM 2010), FFM (Juan et al., RecSys 2016), FwFM (Pan et al., WWW 2018),
AFM (Xiao et al., IJCAI 2017), NFM (He and Chua, SIGIR 2017) and DeepFM (Guo et al., IJCAI 2017).
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, InteractionNetwork, joined, total
from clickscore_training.layers.embedding import FieldEmbedding, FirstOrder
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import SplitLinear
from clickscore_training.layers.pairwise import InnerProducts, Pairs, pair_sum
from clickscore_training.models.base import DeepConfig, Dim, Embedded, FirstOrderConfig, ModelConfig, Sum

_LEAST_ROWS_OF_A_FIELD = 4  # missing, unseen and two values


class PairTerm(InteractionNetwork):
    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        return pair_sum(context, candidate).sum(dim=1)


class FMConfig(FirstOrderConfig):
    def network(self, shape: FieldShape) -> nn.Module:
        return PairTerm()


class DeepFMConfig(DeepConfig, FirstOrderConfig):
    def network(self, shape: FieldShape) -> nn.Module:
        return Sum(pairs=PairTerm(), mlp=self.build_mlp(shape.flat))


class FieldAwarePairs(InteractionNetwork):
    """A field's vector is F vectors end to end, one for its products with each field."""

    chosen: Tensor

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self._shape = shape
        self.register_buffer("chosen", torch.ones(shape.fields, shape.fields).triu(1)[..., None], persistent=False)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        split, sizes = self._shape.context, (self._shape.fields, self._shape.dim)
        ours = candidate.unflatten(2, sizes)  # (B, Fa, F, D)
        terms = [ours[:, :, split:] * ours[:, :, split:].transpose(1, 2) * self.chosen[split:, split:]]
        if split:
            theirs = context.unflatten(2, sizes)
            terms.append(theirs[:, :, :split] * theirs[:, :, :split].transpose(1, 2) * self.chosen[:split, :split])
            terms.append(ours[:, :, :split] * theirs[:, :, split:].transpose(1, 2))
        return total([term.flatten(1).sum(dim=1) for term in terms])


class FFMConfig(ModelConfig):
    least_fields = 2

    dim: Dim = 4

    def body(self, encoder: Encoder) -> nn.Module:
        shape = FieldShape.of(encoder, self.dim)
        deep = Embedded(FieldEmbedding(encoder, shape.fields * self.dim), FieldAwarePairs(shape))
        return Sum(deep=deep, first_order=FirstOrder(encoder))

    def footprint(self, schema: Schema) -> Footprint:
        """A table row grows with the fields, so the least table counts too."""
        shape = FieldShape.of_schema(schema, self.dim)
        vectors = shape.fields * shape.width
        return Footprint(_LEAST_ROWS_OF_A_FIELD * vectors, shape.fields**2, activations=5 * vectors)


class WeightedPairs(InteractionNetwork):
    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.products = InnerProducts(shape)
        self.weights = SplitLinear(self.products.widths, 1, bias=False)
        nn.init.constant_(self.weights.candidate, 0.5)  # near a plain FM; at zero no gradient reaches the embeddings

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        logits: Tensor = self.weights(*self.products(context, candidate))[:, 0]
        return logits


class FwFMConfig(FirstOrderConfig):
    least_fields, embeds_effects = 2, True

    def network(self, shape: FieldShape) -> nn.Module:
        return WeightedPairs(shape)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return InnerProducts.footprint(shape) + Footprint.of_dense(shape.pairs, 1)


class AttendedPairs(InteractionNetwork):
    def __init__(self, shape: FieldShape, width: int) -> None:
        super().__init__()
        self.pairs = Pairs(shape)
        self.attention = nn.Sequential(nn.Linear(shape.dim, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
        # Attention starts as a mean over the pairs, so this scale makes the whole start like an FM's sum.
        self.output = nn.Parameter(torch.full((shape.dim, 1), self.pairs.count**0.5))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        products = [first * second for first, second in self.pairs(context, candidate)]
        parts = [torch.cat([self.attention(each), each @ self.output], dim=2) for each in products]
        scores, values = (joined(*parts) if parts[1:] else parts[0]).unbind(dim=2)
        return (scores.softmax(dim=1) * values).sum(dim=1)


class AFMConfig(FirstOrderConfig):
    least_fields, size_settings = 2, "dim or attention"

    attention: PositiveInt = 8

    def network(self, shape: FieldShape) -> nn.Module:
        return AttendedPairs(shape, self.attention)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Pairs.footprint(shape) + Footprint(activations=shape.pairs * (shape.dim + 3 * self.attention))


class PooledPairs(InteractionNetwork):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        logits: Tensor = self.mlp(None, pair_sum(context, candidate))
        return logits


class NFMConfig(DeepConfig, FirstOrderConfig):
    least_fields, embeds_effects = 2, False

    def network(self, shape: FieldShape) -> nn.Module:
        return PooledPairs(self.build_mlp((0, shape.dim)))

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.dim) + Footprint(activations=2 * shape.width)
