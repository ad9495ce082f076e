"""Every model, by the name that an experiment file gives it."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from clickscore_training.models.base import ModelConfig
from clickscore_training.models.fgcnn import FGCNNConfig
from clickscore_training.models.fm import FFMConfig
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.models.linear import LRConfig, Poly2Config
from clickscore_training.models.registry import NETWORKS, settings_of

MODELS: dict[str, type[ModelConfig]] = {
    "lr": LRConfig,
    "poly2": Poly2Config,
    "gbdt": GBDTConfig,
    "ffm": FFMConfig,
    **NETWORKS,
    "fgcnn": FGCNNConfig,
}


def model_settings(given: object) -> ModelConfig:
    return given if isinstance(given, ModelConfig) else settings_of(given, MODELS)


AnyModel = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(model_settings)]
