"""Finds the column of a log that is most likely its conversion."""

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.tables.labels import read_conversions
from clickscore.values.chunks import Chunk
from clickscore_training.init import hints

# For a column whose name says nothing. Fewer proposes more rare flags that fell on clicks by chance.
_MIN_CONVERSIONS = 20


def likely_conversion(sample: Chunk, clicks: NDArray[np.bool_]) -> str | None:
    """A label that is 1 on some clicks and on nothing else: one that is named as a conversion, or the commonest."""
    ranks = {}
    for name in sample.columns:
        try:
            count = int(read_conversions(sample, name, clicks, set()).sum())
        except InputError:
            continue
        is_named = hints.suggests(name, hints.CONVERSION)
        if (1 if is_named else _MIN_CONVERSIONS) <= count < clicks.sum():
            ranks[name.strip()] = is_named, count
    return max(ranks, key=ranks.__getitem__, default=None)
