"""Factorisation machines, which score the products of pairs of fields: FM, DeepFM, FFM, FwFM, AFM and NFM."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, InteractionNetwork, concat_sides, sum_tensors
from clickscore_training.layers.embedding import FieldEmbedding, FirstOrder
from clickscore_training.layers.footprint import Footprint
from clickscore_training.layers.mlp import SplitLinear
from clickscore_training.layers.pairwise import InnerProducts, Pairs, pair_sum
from clickscore_training.models.base import DeepConfig, Dim, EmbeddedNetwork, FirstOrderConfig, LogitSum, ModelConfig

_MIN_IDS_PER_FIELD = 4  # missing, unseen and two values
# FwFM's initial weight of a pair that includes a candidate field. At 1 it would start as a plain FM; at 0 no gradient
# would reach the embeddings.
_INIT_PAIR_WEIGHT = 0.5


class FMInteraction(InteractionNetwork):
    """sum_{i<j} <e_i, e_j>."""

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        return pair_sum(context, candidate).sum(dim=1)


class FMConfig(FirstOrderConfig):
    """FM (Rendle, ICDM 2010): logit = first_order + sum_{i<j} <e_i, e_j>."""

    def build_network(self, shape: FieldShape) -> nn.Module:
        return FMInteraction()


class DeepFMConfig(DeepConfig, FirstOrderConfig):
    """DeepFM (Guo et al., IJCAI 2017): logit = first_order + sum_{i<j} <e_i, e_j> + MLP(x_0)."""

    def build_network(self, shape: FieldShape) -> nn.Module:
        return LogitSum(pairs=FMInteraction(), mlp=self.build_mlp(shape.side_widths))


class FFMInteraction(InteractionNetwork):
    """sum_{i<j} <e_i[j], e_j[i]>.

    A field's embedding is F vectors of width D, end to end. e_i[j] is the one for its product with field j.
    """

    pair_mask: Tensor  # (F, F, 1): 1 where i < j

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self._shape = shape
        pair_mask = torch.ones(shape.num_fields, shape.num_fields).triu(1)[..., None]
        self.register_buffer("pair_mask", pair_mask, persistent=False)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        """(1 or B, Fc, F * D) and (B, Fa, F * D) -> (B,) logits."""
        split = self._shape.num_context
        sizes = self._shape.num_fields, self._shape.dim
        candidate = candidate.unflatten(2, sizes)  # (B, Fa, F, D)
        terms = [candidate[:, :, split:] * candidate[:, :, split:].transpose(1, 2) * self.pair_mask[split:, split:]]
        if split:
            context = context.unflatten(2, sizes)  # (1 or B, Fc, F, D)
            terms.append(context[:, :, :split] * context[:, :, :split].transpose(1, 2) * self.pair_mask[:split, :split])
            terms.append(candidate[:, :, :split] * context[:, :, split:].transpose(1, 2))
        return sum_tensors([term.flatten(1).sum(dim=1) for term in terms])


class FFMConfig(ModelConfig):
    """Field-aware FM (Juan et al., RecSys 2016): logit = first_order + `FFMInteraction`.

    Its table is F * D wide, so it is not a `NetworkConfig`, and cannot be FGCNN's classifier.
    """

    min_fields = 2

    dim: Dim = 4

    def build_body(self, encoder: Encoder) -> nn.Module:
        shape = FieldShape.of(encoder, self.dim)
        deep = EmbeddedNetwork(FieldEmbedding(encoder, shape.num_fields * self.dim), FFMInteraction(shape))
        return LogitSum(deep=deep, first_order=FirstOrder(encoder))

    def footprint(self, schema: Schema) -> Footprint:
        """Estimate the memory with the smallest possible table, since each id's vector grows with the fields."""
        shape = FieldShape.of_schema(schema, self.dim)
        values_per_row = shape.num_fields * shape.width
        return Footprint(_MIN_IDS_PER_FIELD * values_per_row, shape.num_fields**2, activations=5 * values_per_row)


class FwFMInteraction(InteractionNetwork):
    """sum_{i<j} weights[i, j] * <e_i, e_j>, with a learned weight for each pair of fields."""

    def __init__(self, shape: FieldShape) -> None:
        super().__init__()
        self.products = InnerProducts(shape)
        self.weights = SplitLinear(self.products.widths, 1, bias=False)
        nn.init.constant_(self.weights.candidate, _INIT_PAIR_WEIGHT)

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        logits: Tensor = self.weights(*self.products(context, candidate))[:, 0]
        return logits


class FwFMConfig(FirstOrderConfig):
    """Field-weighted FM (Pan et al., WWW 2018): logit = first_order + `FwFMInteraction`."""

    min_fields = 2
    embeds_main_effects = True

    def build_network(self, shape: FieldShape) -> nn.Module:
        return FwFMInteraction(shape)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return InnerProducts.footprint(shape) + Footprint.of_dense(shape.num_pairs, 1)


class AFMInteraction(InteractionNetwork):
    """sum_{i<j} share[i, j] * <output, e_i * e_j>.

    The shares are the softmax, over all pairs, of attention(e_i * e_j). `attention` has one hidden layer.
    """

    def __init__(self, shape: FieldShape, attention_width: int) -> None:
        super().__init__()
        self.pairs = Pairs(shape)
        self.attention = nn.Sequential(
            nn.Linear(shape.dim, attention_width), nn.ReLU(), nn.Linear(attention_width, 1, bias=False)
        )
        # Attention starts as a mean over the pairs, so this scale makes the whole start like an FM's sum.
        self.output = nn.Parameter(torch.full((shape.dim, 1), self.pairs.count**0.5))

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        products = [first * second for first, second in self.pairs(context, candidate)]
        parts = [torch.cat([self.attention(product), product @ self.output], dim=2) for product in products]
        scores, values = (concat_sides(*parts) if len(parts) > 1 else parts[0]).unbind(dim=2)
        return (scores.softmax(dim=1) * values).sum(dim=1)


class AFMConfig(FirstOrderConfig):
    """Attentional FM (Xiao et al., IJCAI 2017): logit = first_order + `AFMInteraction`."""

    min_fields = 2
    size_keys = "dim or attention"

    attention: PositiveInt = 8  # the attention network's hidden width

    def build_network(self, shape: FieldShape) -> nn.Module:
        return AFMInteraction(shape, self.attention)

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return Pairs.footprint(shape) + Footprint(activations=shape.num_pairs * (shape.dim + 3 * self.attention))


class NFMInteraction(InteractionNetwork):
    """MLP(sum_{i<j} e_i * e_j). The sum, (B, D), is the paper's bi-interaction pooling."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, context: Tensor, candidate: Tensor) -> Tensor:
        logits: Tensor = self.mlp(None, pair_sum(context, candidate))
        return logits


class NFMConfig(DeepConfig, FirstOrderConfig):
    """Neural FM (He and Chua, SIGIR 2017): logit = first_order + `NFMInteraction`."""

    min_fields = 2
    embeds_main_effects = False

    def build_network(self, shape: FieldShape) -> nn.Module:
        return NFMInteraction(self.build_mlp((0, shape.dim)))

    def network_footprint(self, shape: FieldShape) -> Footprint:
        return self.mlp_footprint(shape.dim) + Footprint(activations=2 * shape.width)
