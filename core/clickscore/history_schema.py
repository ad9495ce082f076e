"""The part of a schema that describes history features, and the tables in which their counts are kept."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from clickscore.config import BaseConfig, Duration, Name, Names, seconds

HISTORY_TYPES = ("impressions", "click_rate", "clicked")
TABLE_PREFIX = "history-"  # starts each table's name in the feature store; no entity's name has a hyphen
REFRESH_COMMAND = "clickscore features refresh CONFIG"

# Before `max_age` is set, history is stale after so many delays, and no sooner than so many seconds. More bears with
# slow or rare refreshes; less reports a stopped one sooner.
_STALE_AFTER_DELAYS, _MIN_STALE_SECONDS = 3, 300
_MAX_SPAN = "36500d"  # so that times in microseconds cannot overflow
# The names of a column, or of its entity, that say that it identifies a user.
_USER_NAME = re.compile(r"(user|visitor|customer|member|viewer|cookie)[ _]?(id|key)?|uid|device[ _]?id", re.IGNORECASE)


def _validate_span(duration: str) -> str:
    if seconds(duration) > seconds(_MAX_SPAN):
        raise ValueError(f"it may be at most {_MAX_SPAN}")
    return duration


Span = Annotated[Duration, AfterValidator(_validate_span)]


class HistoryFeature(BaseConfig):
    """What one history feature counts or lists."""

    type: Literal["impressions", "click_rate", "clicked"]
    by: Names
    window: Span | None = None  # by default, all earlier rows
    of: Name | None = None  # the feature whose values `clicked` lists

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "clicked") != (self.of is not None):
            raise ValueError("'of' goes with type: clicked, and names the feature whose clicked values are listed")
        if self.window and not seconds(self.window):
            raise ValueError("'window' must be longer than 0; leave it out to count all earlier rows")
        if len(set(self.by)) < len(self.by):
            raise ValueError("'by' names a column twice")
        return self

    @property
    def window_us(self) -> int:
        """The window in microseconds, or 0 for none."""
        return round(seconds(self.window or "0s") * 1e6)


class HistorySettings(BaseConfig):
    """The `history` section of an experiment file."""

    delay: Span = "10m"  # an impression counts only once it is older than this
    max_age: Duration | None = None  # of the last refresh, before replies call the history stale
    user: Name | None = None  # the column that identifies a user, if its name does not say so
    map_size: Annotated[int, Field(ge=1, le=2000)] = 500  # the most keys in one user's map
    prior: Annotated[float, Field(gt=0, lt=1)] | None = None  # the click rate of a key with no impressions

    @property
    def delay_us(self) -> int:
        return round(seconds(self.delay) * 1e6)

    @property
    def max_age_seconds(self) -> float:
        if self.max_age:
            return seconds(self.max_age)
        return max(_STALE_AFTER_DELAYS * seconds(self.delay), _MIN_STALE_SECONDS)


class History(HistorySettings):
    """A model's history features. Unless the experiment gave `prior`, training sets it to its rows' click rate."""

    experiment: str  # these two keep different experiments' tables apart in one store
    label: str
    features: dict[Name, HistoryFeature]

    def is_user(self, column: str, entities: Iterable[str]) -> bool:
        """Whether a column identifies a user. `entities` are those that it is the key of.

        A user's counts with an ad's columns are bounded, so in doubt a column does not.
        """
        return column == self.user if self.user else any(map(_USER_NAME.fullmatch, [column, *entities]))


class KeyColumn(NamedTuple):
    """A column of `by`, with the settings that turn its values into keys."""

    name: str
    edges: tuple[float, ...] | None = None  # for a number, whose key is its bucket
    separator: str | None = None  # for a list, whose members are each a key
    max_length: int | None = None

    @property
    def is_list(self) -> bool:
        return self.separator is not None


class ClickedList(NamedTuple):
    """What a `clicked` feature lists: the latest `max_length` values of the column `of`, within a window."""

    of: str
    window_us: int
    max_length: int


@dataclass(frozen=True)
class HistoryTable:
    """The counts and lists of all features with the same `by`. The feature store holds it as it holds an entity.

    There is a record for each value of `record_keys`. With `map_keys`, the former are the context's columns and these
    the candidate's, so a request reads one record. It has an entry for each value of `map_keys`. Once it has met
    over `map_size` values, it keeps only those of its latest `map_size` impressions.
    """

    namespace: tuple[str, str]
    record_keys: tuple[KeyColumn, ...]
    map_keys: tuple[KeyColumn, ...]
    map_size: int
    windows_us: tuple[int, ...]  # impressions and clicks are counted in each; 0 is no window
    lists: tuple[ClickedList, ...]

    @cached_property
    def name(self) -> str:
        """The table's name in the store. It is a digest of the definition, so a name never changes its meaning."""
        groups = (self.record_keys, self.map_keys, self.lists)
        definition = self.namespace, self.map_size, self.windows_us, [list(map(tuple, part)) for part in groups]
        return TABLE_PREFIX + hashlib.sha256(repr(definition).encode()).hexdigest()[:12]

    @property
    def all_windows_us(self) -> list[int]:
        """The windows of its counts and of its lists."""
        return sorted({*self.windows_us, *(listed.window_us for listed in self.lists)})

    @property
    def count_fields(self) -> list[str]:
        """The counts' names in a record: impressions and then clicks, for each window."""
        return [f"{kind}{index}" for index in range(len(self.windows_us)) for kind in "nc"]

    @property
    def list_fields(self) -> list[str]:
        return [f"l{index}" for index in range(len(self.lists))]


def is_history_table(name: str) -> bool:
    """Whether a name in the feature store is a history table's, and not an entity's."""
    return name.startswith(TABLE_PREFIX)
