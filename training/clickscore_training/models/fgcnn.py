"""FGCNN (Liu et al., WWW 2019, arXiv 1904.04447): generated fields in front of any classifier."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, SerializeAsAny, model_validator
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, concat_sides
from clickscore_training.layers.embedding import FieldEmbedding, IdTensors
from clickscore_training.layers.fgcnn import DenseGeneration, FeatureGeneration, RoundSpec, new_field_counts
from clickscore_training.layers.footprint import Footprint
from clickscore_training.models.base import Dim, EmbeddedNetwork, LogitSum, ModelConfig, NetworkConfig, NonEmptyWidths
from clickscore_training.models.registry import NETWORKS, parse_config

# One number for all rounds, or one for each.
PerRound = PositiveInt | NonEmptyWidths

# These replace a classifier's own defaults, where it has such keys.
_CLASSIFIER_DEFAULTS = {"mlp": [128, 128], "batch_norm": True, "dropout": 0.3}


class AugmentedFields(nn.Module):
    """Embeds the raw fields and appends the generated ones, in place of a plain `FieldEmbedding`.

    One table feeds generation and another the classifier, so that their gradients do not pull against each other.
    """

    order: Tensor | None  # (F,): the order in which generation reads the fields, if they are shuffled

    def __init__(self, encoder: Encoder, config: "FGCNNConfig") -> None:
        super().__init__()
        raw = FieldShape.of(encoder, config.dim)
        # Shuffling mixes the sides, so generation then takes every field as the candidate's.
        generation_shape = raw if config.field_order is None else FieldShape(0, raw.num_fields, raw.dim)
        self.generation = (
            FeatureGeneration(generation_shape, config.rounds(), config.recombination)
            if config.generator == "cnn"
            else DenseGeneration(generation_shape, config.rounds())
        )
        self.for_generation = FieldEmbedding(encoder, config.dim)
        self._keeps_raw = config.raw_fields
        self.raw = FieldEmbedding(encoder, config.dim) if config.raw_fields and not config.shared_table else None
        rng = None if config.field_order is None else torch.Generator().manual_seed(config.field_order)
        self.register_buffer("order", torch.randperm(raw.num_fields, generator=rng) if rng else None)
        self.shape = config.augmented_shape(raw)

    def forward(self, ids: IdTensors) -> tuple[Tensor, Tensor]:
        """Encoded ids -> the two sides, sized as `shape`. New fields depend on the candidate, so they join its side."""
        sides = self.for_generation(ids)
        if self.order is None:
            generated = self.generation(*sides)
        else:
            no_context = sides[0][:1, :0]
            generated = self.generation(no_context, concat_sides(*sides).index_select(1, self.order))
        if not self._keeps_raw:
            return generated.new_zeros(1, 0, self.shape.dim), generated
        context, candidate = sides if self.raw is None else self.raw(ids)
        return context, torch.cat([candidate, generated], dim=1)


class FGCNNConfig(ModelConfig):
    """FGCNN: logit = classifier([raw fields | new fields]), plus the classifier's wide parts.

    There is one round of generation for each of `channels`. `layers.fgcnn` has its equations.
    """

    embeds_main_effects = True
    may_have_towers = False  # every new field depends on the context
    size_keys = "dim, channels or mlp"

    dim: Dim = 10
    channels: NonEmptyWidths = (6, 8, 10, 12)
    kernel: PerRound = 7
    pool: PerRound = 2
    new_maps: PerRound = 1
    classifier: SerializeAsAny[NetworkConfig]
    # The paper's ablations and studies.
    raw_fields: bool = True
    new_fields: bool = True
    generator: Literal["cnn", "mlp"] = "cnn"
    recombination: bool = True
    shared_table: bool = False
    field_order: NonNegativeInt | None = None  # a seed that shuffles the fields

    @model_validator(mode="wrap")
    @classmethod
    def _collect_classifier_keys(cls, data: Any, handler: Any) -> Any:
        """Move the classifier's keys into its config: `mlp`, `cin` and the like may stand beside `classifier: NAME`."""
        if not isinstance(data, dict):
            return handler(data)
        choice = data.get("classifier", "ipnn")
        nested = dict(choice) if isinstance(choice, dict) else {"type": choice}
        config_class = NETWORKS.get(str(nested.get("type")))
        classifier_keys: set[str] = set()
        if config_class:  # otherwise `parse_config` reports the unknown type
            classifier_keys = config_class.model_fields.keys() - {"type", "dim", "l1", "l2", *cls.model_fields}
            cls.refuse_unknown_keys(data, [*cls.model_fields, *classifier_keys])
        defaults = {key: value for key, value in _CLASSIFIER_DEFAULTS.items() if key in classifier_keys}
        beside = {key: value for key, value in data.items() if key in classifier_keys}
        dim = {"dim": data["dim"]} if "dim" in data else {}
        fgcnn_data = {key: value for key, value in data.items() if key not in classifier_keys}
        return handler(fgcnn_data | {"classifier": parse_config(defaults | beside | nested | dim, NETWORKS)})

    @model_validator(mode="after")
    def _check_generation(self) -> Self:
        if not (self.raw_fields or self.new_fields):
            raise ValueError("fgcnn needs raw_fields or new_fields")
        for name in ("kernel", "pool", "new_maps"):
            if len(self._per_round(getattr(self, name))) != len(self.channels):
                raise ValueError(f"'{name}' takes one number, or one for each of the {len(self.channels)} channels")
        return self

    def _per_round(self, setting: int | tuple[int, ...]) -> tuple[int, ...]:
        return (setting,) * len(self.channels) if isinstance(setting, int) else setting

    def rounds(self) -> list[RoundSpec]:
        return list(map(RoundSpec, self.channels, *map(self._per_round, (self.kernel, self.pool, self.new_maps))))

    def augmented_shape(self, raw: FieldShape) -> FieldShape:
        """The shape of the fields that the classifier reads."""
        kept = raw if self.raw_fields else FieldShape(0, 0, raw.dim)
        return FieldShape(
            kept.num_context, kept.num_candidate + sum(new_field_counts(raw.num_fields, self.rounds())), raw.dim
        )

    def footprint(self, schema: Schema) -> Footprint:
        if not self.new_fields:
            return self.classifier.footprint(schema)
        raw = FieldShape.of_schema(schema, self.dim)
        generation = (
            FeatureGeneration.footprint(raw, self.rounds(), self.recombination)
            if self.generator == "cnn"
            else DenseGeneration.footprint(raw, self.rounds())
        )
        fields = self.augmented_shape(raw)
        classifier = self.classifier.network_footprint(fields) + self.classifier.wide_footprint(schema)
        return FieldEmbedding.footprint(raw) + generation + FieldEmbedding.footprint(fields) + classifier

    def build_body(self, encoder: Encoder) -> nn.Module:
        if not self.new_fields:
            return self.classifier.build_body(encoder)
        fields = AugmentedFields(encoder, self)
        return LogitSum(
            deep=EmbeddedNetwork(fields, self.classifier.build_network(fields.shape)),
            **self.classifier.build_wide_parts(encoder),
        )
