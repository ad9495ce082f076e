"""Large arrays in ordinary pages.

NumPy asks for huge pages, and on a virtual machine the first use of each can stall every request for milliseconds.
"""

import mmap
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_FREED_BYTES_PER_STEP = 1 << 20


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """It takes memory only as it is written."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE))


def freeing(array: NDArray[Any], rows: int) -> Iterator[None]:
    """Each step gives back a little of the first rows of an array from `zeros`."""
    memory: Any = array.base
    for start in range(0, array[:rows].nbytes, _FREED_BYTES_PER_STEP):
        memory.madvise(mmap.MADV_DONTNEED, start, _FREED_BYTES_PER_STEP)
        yield
