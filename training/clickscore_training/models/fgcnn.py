"""FGCNN (Liu et al., WWW 2019, arXiv 1904.04447): generated fields in front of any classifier."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveInt, SerializeAsAny, model_validator
from torch import Tensor, nn

from clickscore.encoding.encoder import Encoder
from clickscore_training.layers.fields import FirstOrder, Ids, Shape, Table, joined
from clickscore_training.layers.generation import FeatureGeneration
from clickscore_training.models.base import Embedded, ModelSettings, NetworkSettings, SomeWidths
from clickscore_training.models.networks import NETWORKS, settings_of

PerRound = PositiveInt | SomeWidths


class AugmentedFields(nn.Module):
    """One table feeds generation and another the classifier, so that they do not pull against each other."""

    def __init__(self, encoder: Encoder, dim: int, generation: FeatureGeneration) -> None:
        super().__init__()
        self.raw, self.for_generation, self.generation = Table(encoder, dim), Table(encoder, dim), generation

    def forward(self, ids: Ids) -> tuple[Tensor, Tensor]:
        """New fields depend on the candidate, so they join its side."""
        context, candidate = self.raw(ids)
        return context, torch.cat([candidate, self.generation(joined(*self.for_generation(ids)))], dim=1)


class FGCNN(ModelSettings):
    dim: Annotated[int, Field(ge=1, le=1024)] = 10
    channels: SomeWidths = (6, 8, 10, 12)
    kernel: PerRound = 7
    pool: PerRound = 2
    new_maps: PerRound = 1
    classifier: SerializeAsAny[NetworkSettings]

    @model_validator(mode="wrap")
    @classmethod
    def _pass_on_classifier_settings(cls, given: Any, handler: Any) -> Any:
        """`mlp`, `cin` and the like may stand beside `classifier: NAME`."""
        if not isinstance(given, dict):
            return handler(given)
        chosen = given.get("classifier", "ipnn")
        classifier = dict(chosen) if isinstance(chosen, dict) else {"type": chosen}
        kind = NETWORKS.get(str(classifier.get("type")))
        its_keys = kind.model_fields.keys() - {"type", "dim"} if kind else set()
        cls.refuse_unknown_keys(given, [*cls.model_fields, *its_keys] if kind else given)
        paper = {"batch_norm": True} if "batch_norm" in its_keys else {}
        passed_on = {key: value for key, value in given.items() if key in its_keys}
        dim = {"dim": given["dim"]} if "dim" in given else {}
        own = {key: value for key, value in given.items() if key not in its_keys}
        return handler(own | {"classifier": settings_of(paper | passed_on | classifier | dim, NETWORKS)})

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("kernel", "pool", "new_maps"):
            if len(self._each_round(getattr(self, name))) != len(self.channels):
                raise ValueError(f"'{name}' takes one number, or one for each of the {len(self.channels)} channels")
        return self

    def _each_round(self, setting: int | tuple[int, ...]) -> tuple[int, ...]:
        return (setting,) * len(self.channels) if isinstance(setting, int) else setting

    def body(self, encoder: Encoder) -> nn.Module:
        raw = Shape.of(encoder, self.dim)
        rounds = map(self._each_round, (self.kernel, self.pool, self.new_maps))
        generation = FeatureGeneration(raw, self.channels, *rounds)
        network = self.classifier.network(Shape(raw.context, raw.candidate + generation.new_fields, self.dim))
        first_order = FirstOrder(encoder) if self.classifier.has_first_order else None
        return Embedded(AugmentedFields(encoder, self.dim, generation), network, first_order)
