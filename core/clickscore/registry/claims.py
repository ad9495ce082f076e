"""Give out a model's version numbers, each only once, and record what became of them."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from typing import Literal

from clickscore.storage.base import Storage

Outcome = Literal["live", "held", "gone"]

_FLOOR_FILE = "floor"  # holds the highest deleted claim; no number up to that is given out again


def version_numbers(names: Iterable[str]) -> list[int]:
    """Return the names that are version numbers, in rising order."""
    return sorted(int(name) for name in names if re.fullmatch(r"[1-9][0-9]{0,14}", name))


class Claims:
    """One model's claims: a file in `.claims/` for each version number that was given out.

    A claim is empty until its publication ends, and then holds its `Outcome`. Format 1 left all of them empty.
    """

    def __init__(self, storage: Storage, model_folder: str) -> None:
        self._storage, self._model_folder = storage, model_folder
        self._folder = f"{model_folder}/.claims"

    def all(self) -> list[int]:
        """List the claimed numbers, in rising order."""
        return version_numbers(self._storage.children(self._folder))

    def take(self) -> int:
        """Claim the next number. Concurrent callers get different ones."""
        taken = max([*self.all(), *version_numbers(self._storage.children(self._model_folder))], default=0)
        for number in count(taken + 1):
            if self._storage.create(f"{self._folder}/{number}") and number > int(self._read(_FLOOR_FILE) or 0):
                return number
        raise AssertionError

    def record(self, number: int, outcome: Outcome) -> None:
        self._storage.write(f"{self._folder}/{number}", outcome.encode())

    def outcome(self, number: int) -> str:
        """Return a claim's `Outcome`, or "" if it has none."""
        return self._read(str(number))

    def keep_only(self, kept: Collection[int]) -> None:
        """Delete every claim but those in `kept` and the highest. Call it under the model's lock."""
        if to_delete := [number for number in self.all()[:-1] if number not in kept]:
            floor = max(to_delete[-1], int(self._read(_FLOOR_FILE) or 0))
            self._storage.write(f"{self._folder}/{_FLOOR_FILE}", str(floor).encode())
            for number in to_delete:
                self._storage.delete(f"{self._folder}/{number}")

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return self._storage.read(f"{self._folder}/{name}").decode(errors="replace")
        return ""
