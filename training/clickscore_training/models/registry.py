"""The interaction networks, by the name that an experiment file gives them."""

from collections.abc import Mapping
from typing import TypeVar

from clickscore.errors import did_you_mean, quoted
from clickscore_training.models.base import ModelSettings, NetworkSettings
from clickscore_training.models.ccpm import CCPM
from clickscore_training.models.dcn import DCN, DCNv2
from clickscore_training.models.dnn import DNN, FNN, DeepCrossing, WideDeep
from clickscore_training.models.finalmlp import FinalMLP
from clickscore_training.models.fm import AFM, FM, NFM, DeepFM, FwFM
from clickscore_training.models.pnn import IPNN, OPNN, PIN
from clickscore_training.models.xdeepfm import XDeepFM

T = TypeVar("T", bound=ModelSettings)

NETWORKS: dict[str, type[NetworkSettings]] = {
    "fm": FM,
    "fwfm": FwFM,
    "afm": AFM,
    "nfm": NFM,
    "ccpm": CCPM,
    "dnn": DNN,
    "deep_crossing": DeepCrossing,
    "fnn": FNN,
    "ipnn": IPNN,
    "opnn": OPNN,
    "pin": PIN,
    "wide_deep": WideDeep,
    "deepfm": DeepFM,
    "dcn": DCN,
    "dcnv2": DCNv2,
    "finalmlp": FinalMLP,
    "xdeepfm": XDeepFM,
}


def settings_of(given: object, kinds: Mapping[str, type[T]]) -> T:
    given = {"type": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or "type" not in given:
        raise ValueError(f"needs a 'type', one of: {', '.join(kinds)}")
    kind = str(given["type"])
    if kind not in kinds:
        raise ValueError(f"unknown type {quoted(kind)}{did_you_mean(kind, kinds)}; one of: {', '.join(kinds)}")
    return kinds[kind].model_validate(given)
