"""Control when glibc returns freed memory to the kernel. With another C library, these functions do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_DEFAULT_MAX_MMAPS = 65_536  # glibc's default
_TRIM_THRESHOLD_BYTES = 2**26  # the most that glibc's own adaptive threshold reaches; setting any ends the adapting
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory() -> None:
    """Give free pages back to the kernel. Left alone, glibc keeps those in the middle of its heaps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Have glibc keep freed memory for reuse, in the whole process, until the block ends.

    Left alone, it returns each large tensor at once, so every training step faults its pages in again.
    """
    _set_malloc_options(max_mmaps=0, trim_threshold_bytes=2**31 - 1)
    try:
        yield
    finally:
        _set_malloc_options(max_mmaps=_DEFAULT_MAX_MMAPS, trim_threshold_bytes=_TRIM_THRESHOLD_BYTES)
        return_freed_memory()


def _set_malloc_options(max_mmaps: int, trim_threshold_bytes: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, max_mmaps)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold_bytes)
