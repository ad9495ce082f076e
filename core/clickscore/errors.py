"""Every error that clickscore raises on purpose. A message names the cause and, if it can, the remedy.

ClickscoreError
├── InputError            a file, setting or request that the user must change
│   ├── BadValue          one cell or JSON value
│   ├── BadColumn         the same, with its place in a table
│   ├── TooLarge          past a stated limit
│   └── UnsupportedEncoding   of a request's body
├── NotFound              no such model or version
├── BundleError           a stored version that cannot be trusted
├── Unavailable           may succeed if tried again
│   ├── StoreDown
│   └── Overloaded
└── DeadlinePassed
"""

from collections.abc import Iterable
from difflib import get_close_matches


class ClickscoreError(Exception):
    pass


class InputError(ClickscoreError):
    pass


class BadValue(InputError):
    pass


class BadColumn(InputError):
    def __init__(self, place: str, column: str, cause: object) -> None:
        super().__init__(place, column, cause)
        self.place, self.column, self.cause = place, column, str(cause)

    def __str__(self) -> str:
        return f"{self.place}, column '{self.column}': {self.cause}"


class TooLarge(InputError):
    pass


class UnsupportedEncoding(InputError):
    pass


class NotFound(ClickscoreError):
    pass


class BundleError(ClickscoreError):
    pass


class Unavailable(ClickscoreError):
    pass


class StoreDown(Unavailable):
    pass


class Overloaded(Unavailable):
    pass


class DeadlinePassed(ClickscoreError):
    pass


def quoted(value: object) -> str:
    """A user's value as it appears in a message: on one line, and short."""
    text = repr(value[:80] if isinstance(value, str) else value)
    return text if len(text) <= 80 else text[:77] + "..."


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A clause naming the nearest known name, or nothing if none is near."""
    nearest = get_close_matches(name[:200], [each[:200] for each in known], n=1, cutoff=cutoff)
    return f" (did you mean {quoted(nearest[0])}?)" if nearest else ""
