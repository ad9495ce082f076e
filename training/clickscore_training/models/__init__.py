"""Every model, by the name that an experiment file gives it."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from clickscore_training.models.base import ModelSettings
from clickscore_training.models.fgcnn import FGCNN
from clickscore_training.models.fm import FFM
from clickscore_training.models.gbdt import GBDT
from clickscore_training.models.linear import LR, Poly2
from clickscore_training.models.registry import NETWORKS, settings_of

MODELS: dict[str, type[ModelSettings]] = {
    "lr": LR,
    "poly2": Poly2,
    "gbdt": GBDT,
    "ffm": FFM,
    **NETWORKS,
    "fgcnn": FGCNN,
}


def model_settings(given: object) -> ModelSettings:
    return given if isinstance(given, ModelSettings) else settings_of(given, MODELS)


AnyModel = Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)]
