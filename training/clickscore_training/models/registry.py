"""The interaction networks, by the name that an experiment file gives them."""

from collections.abc import Mapping
from typing import TypeVar

from clickscore.errors import did_you_mean, quoted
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


def settings_of(given: object, kinds: Mapping[str, type[T]]) -> T:
    given = {"type": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or "type" not in given:
        raise ValueError(f"needs a 'type', one of: {', '.join(kinds)}")
    kind = str(given["type"])
    if kind not in kinds:
        raise ValueError(f"unknown type {quoted(kind)}{did_you_mean(kind, kinds)}; one of: {', '.join(kinds)}")
    return kinds[kind].model_validate(given)
