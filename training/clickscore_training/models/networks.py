"""The interaction networks, by the name that an experiment file gives them."""

from collections.abc import Mapping
from typing import TypeVar

from clickscore.errors import did_you_mean, quoted
from clickscore_training.models.base import ModelSettings, NetworkSettings
from clickscore_training.models.dnn import DNN
from clickscore_training.models.pnn import IPNN
from clickscore_training.models.xdeepfm import XDeepFM

T = TypeVar("T", bound=ModelSettings)

NETWORKS: dict[str, type[NetworkSettings]] = {"dnn": DNN, "ipnn": IPNN, "xdeepfm": XDeepFM}


def settings_of(given: object, kinds: Mapping[str, type[T]]) -> T:
    given = {"type": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or "type" not in given:
        raise ValueError(f"needs a 'type', one of: {', '.join(kinds)}")
    kind = str(given["type"])
    if kind not in kinds:
        raise ValueError(f"unknown type {quoted(kind)}{did_you_mean(kind, kinds)}; one of: {', '.join(kinds)}")
    return kinds[kind].model_validate(given)
