"""The models that are an interaction network, by their `model.type`.

They are apart from `MODELS` because FGCNN, itself a model, chooses its classifier among them.
"""

from collections.abc import Mapping
from typing import TypeVar

from clickscore.errors import did_you_mean, quote
from clickscore_training.models.base import ModelConfig, NetworkConfig
from clickscore_training.models.ccpm import CCPMConfig
from clickscore_training.models.dcn import DCNConfig, DCNv2Config
from clickscore_training.models.dnn import DeepCrossingConfig, DNNConfig, FNNConfig, WideDeepConfig
from clickscore_training.models.finalmlp import FinalMLPConfig
from clickscore_training.models.fm import AFMConfig, DeepFMConfig, FMConfig, FwFMConfig, NFMConfig
from clickscore_training.models.pnn import IPNNConfig, OPNNConfig, PINConfig
from clickscore_training.models.xdeepfm import XDeepFMConfig

T = TypeVar("T", bound=ModelConfig)

NETWORKS: dict[str, type[NetworkConfig]] = {
    "fm": FMConfig,
    "fwfm": FwFMConfig,
    "afm": AFMConfig,
    "nfm": NFMConfig,
    "ccpm": CCPMConfig,
    "dnn": DNNConfig,
    "deep_crossing": DeepCrossingConfig,
    "fnn": FNNConfig,
    "ipnn": IPNNConfig,
    "opnn": OPNNConfig,
    "pin": PINConfig,
    "wide_deep": WideDeepConfig,
    "deepfm": DeepFMConfig,
    "dcn": DCNConfig,
    "dcnv2": DCNv2Config,
    "finalmlp": FinalMLPConfig,
    "xdeepfm": XDeepFMConfig,
}


def parse_config(value: object, config_classes: Mapping[str, type[T]]) -> T:
    """Validate a type's name, or a dict with a `type`, as that type's config. Raises ValueError if it is not one."""
    value = {"type": value} if isinstance(value, str) else value
    choices = ", ".join(config_classes)
    if not isinstance(value, dict) or "type" not in value:
        raise ValueError(f"needs a 'type', one of: {choices}")
    name = str(value["type"])
    if name not in config_classes:
        raise ValueError(f"unknown type {quote(name)}{did_you_mean(name, config_classes)}; one of: {choices}")
    return config_classes[name].model_validate(value)
