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

_MAX_QUOTED_CHARS = 80  # more show more of a bad value; fewer keep a message short
_MAX_COMPARED_CHARS = 200  # of a name; more tell long names apart, at a cost that grows with the square


class ClickscoreError(Exception):
    """The base of every error that clickscore raises on purpose."""


class InputError(ClickscoreError):
    """A file, setting or request that the user must change."""


class BadValue(InputError):
    """One cell or JSON value that cannot be parsed. The caller adds where it came from."""


class BadColumn(InputError):
    """A bad value in a table, with its column and its location: the file, and the row if that is known."""

    def __init__(self, location: str, column: str, cause: object) -> None:
        super().__init__(location, column, cause)
        self.location, self.column, self.cause = location, column, str(cause)

    def __str__(self) -> str:
        return f"{self.location}, column '{self.column}': {self.cause}"


class TooLarge(InputError):
    """An input that is past a stated limit."""


class UnsupportedEncoding(InputError):
    """A request body in an encoding that the server does not read."""


class NotFound(ClickscoreError):
    """A repository, model or version that does not exist."""


class BundleError(ClickscoreError):
    """A stored version or rollout state that is corrupt, is of a newer format, or fails its checks."""


class Unavailable(ClickscoreError):
    """A failure that may pass, so the caller can try again."""


class StoreDown(Unavailable):
    """The feature store cannot be read."""


class Overloaded(Unavailable):
    """The server has no capacity for the request."""


class DeadlinePassed(ClickscoreError):
    """The request's deadline passed before it was answered."""


def quote(value: object) -> str:
    """Format a user's value for a message: in quotes if it is text, on one line, and short."""
    text = repr(value[:_MAX_QUOTED_CHARS] if isinstance(value, str) else value)
    return text if len(text) <= _MAX_QUOTED_CHARS else text[: _MAX_QUOTED_CHARS - 3] + "..."


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a clause that suggests the nearest known name, or "" if none is as similar as `cutoff`."""
    choices = [choice[:_MAX_COMPARED_CHARS] for choice in known]
    nearest = get_close_matches(name[:_MAX_COMPARED_CHARS], choices, n=1, cutoff=cutoff)
    return f" (did you mean {quote(nearest[0])}?)" if nearest else ""
