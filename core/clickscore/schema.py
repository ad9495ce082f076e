"""What a model reads: its features, which side of a request each is on, and where each comes from.

A feature is on one of three *sides*. The context has one value for a whole request, and a candidate has one for each
ad. A bias, such as an ad's position, is learned from the log and served at its default.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, PositiveInt, StringConstraints, field_validator, model_validator

from clickscore.config import BaseConfig, Name, Names, seconds
from clickscore.errors import InputError, did_you_mean, quote
from clickscore.history_schema import History
from clickscore.sources import FromHistory, FromMap, FromRecord, FromRequest, Source

Side = Literal["context", "candidate", "bias"]
SIDES: tuple[Side, ...] = ("context", "candidate", "bias")
ENTITY_NAME = r"[a-z][a-z0-9_]*"
MAX_LIST_LENGTH = 1000  # members; more allows longer histories, and less bounds the cost of one row
MAX_VECTOR_SIZE = 8192  # floats; more allows wider embeddings, and less bounds the cost of one row
FORMAT_VERSION = 2  # of the bundles that this release writes

# The names of time formats; any other is a pattern for `strptime`.
EPOCH_UNITS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3}  # in microseconds
ANY_EPOCH, EXCEL_DAYS = "epoch", "excel"

# The feature types that may have each setting.
_TYPES_BY_SETTING = {
    "buckets": ["number"],
    "zone": ["timestamp"],
    "format": ["timestamp"],
    "max_length": ["list"],
    "shares": ["list"],
    "keep_nulls": ["list"],
    "size": ["vector"],
    **{setting: ["category", "list"] for setting in ("min_count", "max_values", "hash_buckets")},
}


def _validate_time_format(value: str) -> str:
    names = [*EPOCH_UNITS, ANY_EPOCH, EXCEL_DAYS]
    moment = datetime(2024, 3, 17, tzinfo=UTC)  # a pattern must write this date and read it back
    with suppress(ValueError, re.error):
        if value in names or datetime.strptime(moment.strftime(value), value).date() == moment.date():
            return value
    raise ValueError(
        f"{quote(value)} is not a time format; give a pattern with year, month and day, such as '%y%m%d%H', "
        f"or one of {', '.join(names)}"
    )


def check_time_options(time: str | None, time_format: str | None) -> None:
    """Validate a command's --time and --time-format."""
    if time_format and not time:
        raise InputError("--time-format needs --time, to name the column")
    try:
        _validate_time_format(time_format or ANY_EPOCH)
    except ValueError as error:
        raise InputError(f"--time-format: {error}") from None


TimeFormat = Annotated[str, AfterValidator(_validate_time_format)]
EntityName = Annotated[str, StringConstraints(pattern=f"^{ENTITY_NAME}$")]
Buckets = Annotated[int, Field(ge=2, le=10_000)] | tuple[float, ...]  # a count, or the edges
ListLength = Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]


class Feature(BaseConfig):
    """One feature's type and settings, as docs/configuration.md describes them.

    A new feature type starts at `type`. The docstring of `clickscore.encoding` lists the other steps.
    """

    type: Literal["category", "number", "list", "timestamp", "vector"] = "category"
    optional: bool = False
    min_count: PositiveInt | None = None  # a rarer value is encoded as unseen
    max_values: PositiveInt | None = None  # the vocabulary keeps this many of the commonest
    hash_buckets: Annotated[int, Field(ge=2, le=2**30)] | None = None
    shares: str | None = None  # the feature whose vocabulary and embeddings this list uses
    zone: str | None = None
    format: TimeFormat | None = None
    buckets: Buckets | None = None
    separator: Annotated[str, StringConstraints(min_length=1)] = ","
    max_length: ListLength | None = None
    keep_nulls: bool | None = None  # a missing member keeps its place, so that parallel lists stay aligned
    size: Annotated[int, Field(ge=1, le=MAX_VECTOR_SIZE)] | None = None  # a vector's number of floats
    from_: str | None = Field(default=None, alias="from")  # for a user x ad feature: the column of maps
    at: str | None = None  # the column whose value is looked up in that map
    default: bool | int | float | str | None = None  # for a key that the map lacks, or a bias's value in serving

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.from_ is None) != (self.at is None):
            raise ValueError("'from' and 'at' go together: the map, and the column to look up in it")
        for setting, types in _TYPES_BY_SETTING.items():
            if getattr(self, setting) is not None and self.type not in types:
                raise ValueError(f"'{setting}' needs type: {' or '.join(types)}")
        if self.type == "vector" and not self.size:
            raise ValueError("a vector needs its number of floats, as in {type: vector, size: 384}")
        if self.shares and (self.min_count or self.max_values or self.hash_buckets):
            raise ValueError("a list that shares a vocabulary takes its limits from the field that owns it")
        if self.zone:
            try:
                ZoneInfo(self.zone)
            except (KeyError, ValueError, OSError):
                raise ValueError(f"'{self.zone}' is not a time zone such as UTC or Europe/Berlin") from None
        if isinstance(self.buckets, tuple) and any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError("bucket edges must rise")
        return self

    @property
    def is_single(self) -> bool:
        """Whether a value encodes to exactly one embedding id. Otherwise its ids' embeddings are summed."""
        return self.type in ("category", "number", "vector")


class Attention(BaseConfig):
    """A candidate's field that sums the members of the lists `over`, each weighted by its match with `query`."""

    over: Names
    query: Names  # one for each list

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.over) != len(self.query):
            raise ValueError(f"'over' has {len(self.over)} and 'query' {len(self.query)}; give a query for each list")
        return self


class Entity(BaseConfig):
    """A kind of record, such as a user or an ad, that is looked up by key in a table or in the feature store."""

    key: Name  # the column of the log or the request that picks the record
    table_key: Name | None = None  # the key's name in the entity's table, if that differs
    columns: tuple[Name, ...] | None = None  # the table's column names, if it has no header
    time: Name | None = None  # for a table of history: the column that says when each row was written
    time_format: TimeFormat | None = None
    cache: str | None = None  # how long a server keeps a record: "tracked" (until it changes), "off" or a duration

    @field_validator("cache", mode="before")
    @classmethod
    def _check_cache(cls, value: object) -> object:
        value = "off" if value is False else value  # YAML reads a bare `off` as false
        if value not in (None, "tracked", "off"):
            seconds(str(value))
        return value


class Schema(BaseConfig):
    """A model's entities and features, and what follows from them.

    A *column* is any name that a log or a request can supply: a feature, a key or a map. An entity's columns are named
    ENTITY.COLUMN.
    """

    entities: dict[EntityName, Entity] = Field(default_factory=dict)
    context: dict[Name, Feature] = Field(default_factory=dict)
    candidate: dict[Name, Feature] = Field(min_length=1)
    bias: dict[Name, Feature] = Field(default_factory=dict)
    attention: dict[Name, Attention] = Field(default_factory=dict)
    history: History | None = None
    time: Name | None = None  # the log's time column
    time_format: TimeFormat | None = None
    format_version: int = Field(default=FORMAT_VERSION, exclude=True)  # the bundle's, which says how values are read

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, entity in self.entities.items():
            parent = self.entity_of(entity.key)
            if parent and self.entity_of(self.entities[parent].key):
                raise ValueError(f"entity '{name}': a key may come from another entity only one level deep")
            if entity.time and not self.time:
                raise ValueError(f"entity '{name}' has a 'time', so the log needs one too: set data.time")
        self._check_history()
        for side in SIDES:
            for name, feature in self.on(side).items():
                self._check_feature(side, name, feature)
        for name, attention in self.attention.items():
            self._check_attention(name, attention)
        if unused := [name for name in self.entities if name not in self.entity_sides]:
            hint = did_you_mean(unused[0], [name.partition(".")[0] for name in self.features])
            raise ValueError(f"no feature uses entity '{unused[0]}'{hint}; name one as {unused[0]}.COLUMN")
        return self

    def _check_feature(self, side: Side, name: str, feature: Feature) -> None:
        owner = (self.context | self.candidate).get(feature.shares or "")
        if feature.shares and (owner is None or owner.type not in ("category", "list") or owner.shares):
            raise ValueError(f"'{name}' can share only with a category or list that has a vocabulary of its own")
        is_own_scalar = feature.type in ("category", "number") and not self.entity_of(name)
        if feature.type == "vector" and name in self.keys | self.maps:
            raise ValueError(f"'{name}' is a vector, so it cannot also be a key or a map")
        if feature.from_ and (side != "candidate" or not is_own_scalar):
            raise ValueError(f"'{name}': 'from' needs a candidate category or number with a name of its own")
        if side == "bias" and (feature.default is None or not is_own_scalar):
            raise ValueError(f"bias '{name}' must be a category or number in the log, with a 'default'")
        if feature.default is not None and side != "bias" and not feature.from_:
            raise ValueError(f"'{name}': 'default' is for a bias or a feature with 'from'")

    def _check_attention(self, name: str, attention: Attention) -> None:
        served = self.context | self.candidate
        if name in self.column_sides or self.entity_of(name):
            raise ValueError(f"'{name}' is attention, which reads no column, so it needs a name of its own")
        for setting, types in (("over", ["list"]), ("query", ["category", "number", "vector"])):
            allowed = [other for other, feature in served.items() if feature.type in types]
            for given in getattr(attention, setting):
                if given not in allowed:
                    found = f"a {served[given].type}" if given in served else "not a feature of context or candidate"
                    raise ValueError(
                        f"'{name}': '{setting}' takes a {' or '.join(types)}, "
                        f"and '{given}' is {found}{did_you_mean(given, allowed)}"
                    )
        if self.candidate.keys().isdisjoint([*attention.over, *attention.query]):
            raise ValueError(f"'{name}' would be the same for all ads; let 'query' name a feature of the candidate")

    def _check_history(self) -> None:
        if self.history and (user := self.history.user) and self.column_sides.get(user) != "context":
            raise ValueError(f"history.user: '{user}' is not a column of the context{did_you_mean(user, self.context)}")
        for name, counted in self.history.features.items() if self.history else ():
            if not self.time:
                raise ValueError(f"'{name}' counts earlier rows, so the log needs a time: set data.time")
            if self.entity_of(name) or name in (self.time, *(entity.key for entity in self.entities.values())):
                raise ValueError(f"'{name}' is computed from the log, so it needs a name of its own")
            listed = (self.context | self.candidate).get(counted.of or "")
            if counted.of and (listed is None or listed.type != "category" or listed.from_):
                hint = did_you_mean(counted.of, self.features.keys() - {counted.of})
                raise ValueError(
                    f"'{name}': 'of' must name a category feature, so add or choose one, as in ad_id: category{hint}"
                )
            kinds = [self._check_history_key(name, column) for column in counted.by]
            if kinds.count("list") > (0 if counted.of else 1):
                raise ValueError(f"'{name}': 'by' may have one list, and none for clicked")
            if name in self.candidate and all(self.column_sides[column] == "context" for column in counted.by):
                raise ValueError(f"'{name}' is the same for all ads, since all of its 'by' is; put it under context")

    def _check_history_key(self, name: str, column: str) -> str:
        """Refuse a column of a history feature's `by` that cannot be a key. Returns its type."""
        feature = self.features.get(column, Feature())
        if column in self.bias or feature.from_ or (self.history and column in self.history.features):
            raise ValueError(
                f"'{name}': 'by' takes columns of the log or of an entity, and '{column}' is not served so"
            )
        if feature.type not in ("category", "list") and not isinstance(feature.buckets, tuple):
            raise ValueError(
                f"'{name}': '{column}' is a {feature.type}, and 'by' takes categories, a list, "
                "and numbers whose 'buckets' is a list of edges"
            )
        return feature.type

    def on(self, side: Side) -> dict[str, Feature]:
        """Return one side's features, by name."""
        return {"context": self.context, "candidate": self.candidate, "bias": self.bias}[side]

    @cached_property
    def features(self) -> dict[str, Feature]:
        """All features by name: the context's, the candidate's, then the biases. Embedding ids follow this order."""
        return self.context | self.candidate | self.bias

    @cached_property
    def column_sides(self) -> dict[str, Side]:
        """Every column that the model depends on, with its side."""
        sides: dict[str, Side] = {}

        def assign(column: str, side: Side) -> None:
            if sides.get(column) == side:
                return
            if sides.setdefault(column, side) != side:
                raise ValueError(
                    f"'{column}' is needed by both {sides[column]} and {side}; "
                    "an entity, its key and its features belong on one side"
                )
            match self._resolve(column):
                case FromRecord(key=key):
                    assign(key, side)
                case FromMap(map=map_column, key=key):
                    assign(map_column, "context")
                    assign(key, "candidate")

        for side in SIDES:
            for name in self.on(side):
                assign(name, side)
        counted = self.history.features if self.history else {}
        for name in sorted(counted, key=self.candidate.__contains__):  # the context's first, which leave no choice
            for column in counted[name].by:
                entity = self.entity_of(column)
                known = sides.get(column) or (sides.get(self.entities[entity].key) if entity else None)
                if name in self.context and known == "candidate":
                    raise ValueError(f"'{name}' differs from ad to ad, as '{column}' does; put it under candidate")
                assign(column, known or ("context" if self.is_user(column) else sides[name]))
        return sides

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Every column that the model depends on, with where its value comes from."""
        return {column: self._resolve(column) for column in self.column_sides}

    def _resolve(self, column: str) -> Source:
        feature = self.features.get(column)
        if feature and feature.from_ and feature.at:
            return FromMap(feature.from_, feature.at, feature.default)
        if self.history and column in self.history.features:
            return FromHistory(self.history.features[column].by)
        if entity := self.entity_of(column):
            return FromRecord(entity, self.entities[entity].key, self.stored_name(column))
        return FromRequest()

    @cached_property
    def map_features(self) -> dict[str, FromMap]:
        """The user x ad features, with their sources."""
        return {name: source for name, source in self.sources.items() if isinstance(source, FromMap)}

    @cached_property
    def history_features(self) -> dict[str, FromHistory]:
        """The features that are computed from the log's earlier rows, with their sources."""
        return {name: source for name, source in self.sources.items() if isinstance(source, FromHistory)}

    def is_user(self, column: str) -> bool:
        """Whether history takes a column to identify a user."""
        entities = [name for name, entity in self.entities.items() if entity.key == column]
        return self.history is not None and self.history.is_user(column, entities)

    def entities_behind(self, column: str) -> set[str]:
        """The entities whose records a column's value depends on, directly or through its keys and maps."""
        source = self.sources[column]
        direct = {source.entity} if isinstance(source, FromRecord) else set()
        return direct.union(*map(self.entities_behind, source.needs))

    @cached_property
    def entity_sides(self) -> dict[str, Side]:
        """The side of each entity that the model uses."""
        return {entity: side for name, side in self.column_sides.items() if (entity := self.entity_of(name))}

    @cached_property
    def maps(self) -> frozenset[str]:
        """Columns that hold a JSON map, for user x ad features."""
        return frozenset(source.map for source in self.map_features.values())

    @cached_property
    def keys(self) -> frozenset[str]:
        """Columns whose value is looked up as text: in the store, in a map or in the history."""
        keys = {source.key for source in self.sources.values() if isinstance(source, FromRecord | FromMap)}
        counted_by = {column for source in self.history_features.values() for column in source.by}
        return frozenset(keys | {name for name in counted_by if self.features.get(name, Feature()).type == "category"})

    @cached_property
    def id_columns(self) -> frozenset[str]:
        """Columns that hold identifiers (keys, categories and lists), so that every digit counts."""
        return self.keys | {name for name, feature in self.features.items() if feature.type in ("category", "list")}

    @cached_property
    def vectors(self) -> dict[str, Feature]:
        """The features that are vectors, by name."""
        return {name: feature for name, feature in self.features.items() if feature.type == "vector"}

    def entity_of(self, column: str) -> str | None:
        """Return the entity that a column such as user.age belongs to, or None."""
        entity, dot, _ = column.partition(".")
        return entity if dot and entity in self.entities else None

    def stored_name(self, column: str) -> str:
        """A column's name in a table or a stored record: without its entity."""
        return column.partition(".")[2] if self.entity_of(column) else column

    def table_key(self, entity: str) -> str:
        """The column of an entity's table that holds its key."""
        return self.entities[entity].table_key or self.stored_name(self.entities[entity].key)

    def columns_of(self, entity: str) -> list[str]:
        """List the entity's columns that the model depends on."""
        return [column for column in self.column_sides if self.entity_of(column) == entity]

    def is_optional(self, column: str) -> bool:
        return column in self.features and self.features[column].optional

    def request_columns(self, sides: Iterable[Side] = ("context", "candidate")) -> list[str]:
        """List the columns that a caller must supply when the feature store has the rest."""
        return [
            column
            for column, side in self.column_sides.items()
            if side in sides and isinstance(self.sources[column], FromRequest)
        ]

    def describe(self) -> dict[str, Any]:
        """Return the schema as JSON data for display: every feature's type, and only the other settings that are set.

        `Manifest.checksum` hashes this, so a change here changes every version's checksum.
        """
        description = self.model_dump(mode="json", exclude_defaults=True)
        for side in SIDES:
            for name, feature in self.on(side).items():
                description[side][name]["type"] = feature.type
        return description
