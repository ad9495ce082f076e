"""Every model, by the `model.type` that an experiment file gives it.

A model is a config class that builds its PyTorch modules from `layers`, whose docstring has the legend of shapes and
symbols. `ClickModel`, in base.py, wraps what it builds. The equations here leave out that wrapper's intercept.

To add a model, write an `InteractionNetwork`, return it from the `build_network` of a `NetworkConfig`, and list that
config in `registry.NETWORKS`. A model that is not a network on one embedding table is listed in `MODELS` instead.
"""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from clickscore_training.models.base import ModelConfig
from clickscore_training.models.fgcnn import FGCNNConfig
from clickscore_training.models.fm import FFMConfig
from clickscore_training.models.gbdt import GBDTConfig
from clickscore_training.models.linear import LRConfig, Poly2Config
from clickscore_training.models.registry import NETWORKS, parse_config

MODELS: dict[str, type[ModelConfig]] = {
    "lr": LRConfig,
    "poly2": Poly2Config,
    "gbdt": GBDTConfig,
    "ffm": FFMConfig,
    **NETWORKS,
    "fgcnn": FGCNNConfig,
}


def parse_model_config(value: object) -> ModelConfig:
    """Return the config of any model, from its type's name, a dict with a `type`, or the config itself."""
    return value if isinstance(value, ModelConfig) else parse_config(value, MODELS)


# The type of a pydantic field that holds any model's config, and dumps all the keys of its subclass.
AnyModel = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(parse_model_config)]
