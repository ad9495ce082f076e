"""Which rule gives a raw value its meaning, for each type of feature."""

from collections.abc import Callable
from functools import partial
from typing import Any

from clickscore.data.times import time_of
from clickscore.data.values import canonical_text, members, number
from clickscore.schema import Feature


def reader_of(feature: Feature) -> Callable[[Any], Any]:
    if feature.type == "list":
        return partial(members, separator=feature.separator, max_length=feature.max_length)
    rules: dict[str, Callable[[Any], Any]] = {"category": canonical_text, "number": number, "timestamp": time_of}
    return rules[feature.type]
