"""FGCNN (Liu et al., WWW 2019, arXiv 1904.04447): generated fields in front of any classifier."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, SerializeAsAny, model_validator
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore_training.layers.base import FieldShape, joined
from clickscore_training.layers.embedding import FieldEmbedding, IdTensors
from clickscore_training.layers.fgcnn import DenseGeneration, FeatureGeneration, Round, new_fields
from clickscore_training.layers.footprint import Footprint
from clickscore_training.models.base import Dim, Embedded, ModelConfig, NetworkConfig, SomeWidths, Sum
from clickscore_training.models.registry import NETWORKS, settings_of

PerRound = PositiveInt | SomeWidths

_CLASSIFIER_DEFAULTS = {"mlp": [128, 128], "batch_norm": True, "dropout": 0.3}


class AugmentedFields(nn.Module):
    """One table feeds generation and another the classifier, so that they do not pull against each other."""

    order: Tensor | None

    def __init__(self, encoder: Encoder, settings: "FGCNNConfig") -> None:
        super().__init__()
        raw = FieldShape.of(encoder, settings.dim)
        read = raw if settings.field_order is None else FieldShape(0, raw.fields, raw.dim)
        self.generation = (
            FeatureGeneration(read, settings.rounds(), settings.recombination)
            if settings.generator == "cnn"
            else DenseGeneration(read, settings.rounds())
        )
        self.for_generation, self._keeps_raw = FieldEmbedding(encoder, settings.dim), settings.raw_fields
        self.raw = FieldEmbedding(encoder, settings.dim) if settings.raw_fields and not settings.shared_table else None
        shuffler = None if settings.field_order is None else torch.Generator().manual_seed(settings.field_order)
        self.register_buffer("order", torch.randperm(raw.fields, generator=shuffler) if shuffler else None)
        self.shape = settings.augmented(raw)

    def forward(self, ids: IdTensors) -> tuple[Tensor, Tensor]:
        """New fields depend on the candidate, so they join its side."""
        sides = self.for_generation(ids)
        shuffled = sides if self.order is None else (sides[0][:1, :0], joined(*sides).index_select(1, self.order))
        generated = self.generation(*shuffled)
        if not self._keeps_raw:
            return generated.new_zeros(1, 0, self.shape.dim), generated
        context, candidate = sides if self.raw is None else self.raw(ids)
        return context, torch.cat([candidate, generated], dim=1)


class FGCNNConfig(ModelConfig):
    embeds_effects = True
    may_have_towers = False  # every new field depends on the context
    size_settings = "dim, channels or mlp"

    dim: Dim = 10
    channels: SomeWidths = (6, 8, 10, 12)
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
    def _pass_on_classifier_settings(cls, given: Any, handler: Any) -> Any:
        """`mlp`, `cin` and the like may stand beside `classifier: NAME`."""
        if not isinstance(given, dict):
            return handler(given)
        chosen = given.get("classifier", "ipnn")
        classifier = dict(chosen) if isinstance(chosen, dict) else {"type": chosen}
        kind = NETWORKS.get(str(classifier.get("type")))
        its_keys = kind.model_fields.keys() - {"type", "dim", "l1", "l2", *cls.model_fields} if kind else set()
        cls.refuse_unknown_keys(given, [*cls.model_fields, *its_keys] if kind else given)
        defaults = {key: value for key, value in _CLASSIFIER_DEFAULTS.items() if key in its_keys}
        passed_on = {key: value for key, value in given.items() if key in its_keys}
        dim = {"dim": given["dim"]} if "dim" in given else {}
        own = {key: value for key, value in given.items() if key not in its_keys}
        return handler(own | {"classifier": settings_of(defaults | passed_on | classifier | dim, NETWORKS)})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.raw_fields or self.new_fields):
            raise ValueError("fgcnn needs raw_fields or new_fields")
        for name in ("kernel", "pool", "new_maps"):
            if len(self._each_round(getattr(self, name))) != len(self.channels):
                raise ValueError(f"'{name}' takes one number, or one for each of the {len(self.channels)} channels")
        return self

    def _each_round(self, setting: int | tuple[int, ...]) -> tuple[int, ...]:
        return (setting,) * len(self.channels) if isinstance(setting, int) else setting

    def rounds(self) -> list[Round]:
        return list(map(Round, self.channels, *map(self._each_round, (self.kernel, self.pool, self.new_maps))))

    def augmented(self, raw: FieldShape) -> FieldShape:
        """The fields that the classifier reads."""
        kept = raw if self.raw_fields else FieldShape(0, 0, raw.dim)
        return FieldShape(kept.context, kept.candidate + sum(new_fields(raw.fields, self.rounds())), raw.dim)

    def footprint(self, schema: Schema) -> Footprint:
        if not self.new_fields:
            return self.classifier.footprint(schema)
        raw = FieldShape.of_schema(schema, self.dim)
        generation = (
            FeatureGeneration.footprint(raw, self.rounds(), self.recombination)
            if self.generator == "cnn"
            else DenseGeneration.footprint(raw, self.rounds())
        )
        fields = self.augmented(raw)
        classifier = self.classifier.network_footprint(fields) + self.classifier.wide_footprint(schema)
        return FieldEmbedding.footprint(raw) + generation + FieldEmbedding.footprint(fields) + classifier

    def body(self, encoder: Encoder) -> nn.Module:
        if not self.new_fields:
            return self.classifier.body(encoder)
        fields = AugmentedFields(encoder, self)
        return Sum(deep=Embedded(fields, self.classifier.network(fields.shape)), **self.classifier.wide_parts(encoder))
