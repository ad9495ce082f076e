"""Share a loaded table between workers, so that all of them, and any that replace them, serve the same records."""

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
    """A table that the first worker to need it builds, and of which the others decode their own copies.

    It is kept in a file with no name, which is in memory on Linux. The parent process makes it with no argument, and a
    worker inherits the descriptor when the object is pickled for it.
    """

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
        """Return the stored value, or else build, store and return it. Other workers block meanwhile.

        The lock belongs to the process, so call this from one of its threads at a time.
        """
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
