"""When glibc returns freed memory to the kernel. With another C library, these do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory() -> None:
    """On its own, glibc keeps what was freed in the middle of its heaps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """On its own, glibc returns each large tensor at once, so every training step faults its pages in again."""
    _set(mapped_blocks=0, kept_bytes=2**31 - 1)
    try:
        yield
    finally:
        _set(mapped_blocks=65_536, kept_bytes=2**26)
        return_freed_memory()


def _set(mapped_blocks: int, kept_bytes: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, mapped_blocks)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, kept_bytes)
