"""How many cores this process may really use, and using them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that it may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        if (cgroups / files[0]).is_file():
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, int(quota) // int(period)))
    return cores


def lower_thread_priority(niceness: int) -> None:
    """Only Linux gives each thread its own. Threads that this one starts inherit it."""
    if sys.platform == "linux":
        os.nice(niceness)


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For work that is mostly in NumPy, Polars or ONNX Runtime, which release the interpreter."""
    with ThreadPoolExecutor(min(usable_cpus(), 8)) as threads:
        return list(threads.map(work, items))


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """The same items. Another thread makes each while the caller works on the one before."""
    remaining = ([item] for item in items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, remaining, list[T]())
        while made := coming.result():
            coming = thread.submit(next, remaining, list[T]())
            yield made.pop()
