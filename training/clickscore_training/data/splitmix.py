"""Hashes of integers, by SplitMix64."""

import numpy as np
from numpy.typing import NDArray

from clickscore.values.hashing import Hashes


def mixed(values: NDArray[np.uint64]) -> Hashes:
    """SplitMix64's finaliser, without its last shift: each bit of a value moves the top bits of the result."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def row_hash_uniform(ordinals: NDArray[np.int64]) -> NDArray[np.float64]:
    """A fixed draw from [0, 1) for each row's position in the log (SplitMix64), whatever the file's format."""
    return (
        mixed((ordinals.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(11)
    ) / 2.0**53


def hash_pairs(first: NDArray[np.integer], second: Hashes) -> Hashes:
    return mixed(mixed(first.astype(np.uint64) + np.uint64(1)) + second)
