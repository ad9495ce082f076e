"""A value that one worker builds, and that its siblings and successors then share."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile
from typing import Any, TypeVar

from msgspec import DecodeError, msgpack

T = TypeVar("T")


class SharedTable:
    """A file with no name, which the parent process makes and each worker inherits. On Linux it is in memory."""

    def __init__(self, inherited: Any = None) -> None:
        if inherited:
            self._descriptor: int = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("clickscore-snapshot")
        else:
            with TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())

    def __reduce__(self) -> tuple[type["SharedTable"], tuple[object]]:
        return SharedTable, (DupFd(self._descriptor),)

    def get(self, kind: type[T], build: Callable[[], T]) -> T:
        """The stored value, or else what `build` gives. Call it from one thread of a process at a time."""
        with os.fdopen(os.dup(self._descriptor), "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # held until the file is closed, or the process dies
            file.seek(0)
            with suppress(DecodeError):  # it is empty, or its writer was killed
                return msgpack.decode(file.read(), type=kind)
            value = build()
            file.seek(0)
            file.truncate()
            file.write(msgpack.encode(value))
            return value
