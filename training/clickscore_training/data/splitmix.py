"""Vectorized hashes of integers, built on SplitMix64.

Bundles store row hashes that were made with `mix_bits`, and `row_hash_uniform` decides the random validation split.
So both must stay the same from one release to the next.
"""

import numpy as np
from numpy.typing import NDArray

from clickscore.values.hashing import Hashes

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # what SplitMix64 adds to its state at each step


def mix_bits(values: NDArray[np.uint64]) -> Hashes:
    """Scramble integers with SplitMix64's finalizer.

    Its last shift is left out. Each bit of a value still moves the top bits of the result, which decide its order.
    """
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def row_hash_uniform(indices: NDArray[np.int64]) -> NDArray[np.float64]:
    """A fixed uniform draw from [0, 1) for each row index. It depends on neither a file's format nor its chunks."""
    hashes = mix_bits((indices.astype(np.uint64) + np.uint64(1)) * np.uint64(_GOLDEN_GAMMA))
    return (hashes >> np.uint64(11)) / 2.0**53  # a float64 holds the top 53 bits exactly


def hash_pairs(first: NDArray[np.integer], second: Hashes) -> Hashes:
    """One hash for each ordered pair of elements."""
    return mix_bits(mix_bits(first.astype(np.uint64) + np.uint64(1)) + second)
