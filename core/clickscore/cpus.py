"""How many cores this process may use, and small helpers for threads."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_MAP_THREADS = 8  # more use more cores; fewer hold less work in memory at once, and contend less for the GIL


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        if (cgroups / files[0]).is_file():
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, int(quota) // int(period)))
    return cores


def lower_thread_priority(niceness: int) -> None:
    """Raise the calling thread's niceness, which threads that it starts inherit.

    It does nothing outside Linux, where threads have no niceness of their own.
    """
    if sys.platform == "linux":
        os.nice(niceness)


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on a thread pool, in order. It suits work in NumPy, Polars or ONNX Runtime, which release the GIL."""
    with ThreadPoolExecutor(min(usable_cpus(), _MAX_MAP_THREADS)) as threads:
        return list(threads.map(work, items))


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yield the same items, while another thread produces each one a step ahead of the caller."""
    remaining = ([item] for item in items)  # each in a list, so that an empty list can mean the end
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(next, remaining, list[T]())
        while boxed := future.result():
            future = thread.submit(next, remaining, list[T]())
            yield boxed.pop()
