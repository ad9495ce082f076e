"""An experiment file's sections on the log and the features. docs/configuration.md explains each key."""

import glob
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    SerializeAsAny,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from clickscore.config import BaseConfig, Duration, Name, first_problem
from clickscore.errors import did_you_mean, quote
from clickscore.history_schema import HISTORY_TYPES, HistoryFeature, HistorySettings
from clickscore.registry.repository import MODEL_NAME
from clickscore.schema import SIDES, Attention, Buckets, Entity, EntityName, Feature, ListLength, Schema, TimeFormat
from clickscore.storage import is_remote
from clickscore.values.names import fold_name

_CLICKED_LENGTH = 50  # by default; more remembers older clicks, and less makes records and batches smaller

# Files, folders, globs or remote addresses. The file may give one without a list around it.
Paths = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1),
]
Rate = Annotated[float, Field(gt=0, le=1)]


class DataConfig(BaseConfig):
    """The `data` section: where the click log is, and how its rows are labelled and split."""

    train: Paths
    valid: Paths | None = None  # by default, cut from `train`
    test: Paths | None = None
    label: Name
    time: Name | None = None
    time_format: TimeFormat | None = None
    columns: tuple[Name, ...] | None = None  # for files with no header
    negative_rate: Rate = 1.0  # the share of non-clicks that the log kept
    weight: Name | None = None
    window: Duration | None = None  # train on only this much of the log's end
    label_delay: Duration | None = None  # leave out this much of the end, whose clicks may not have arrived
    conversion: Name | None = None  # a second label, which is 1 only where the click is
    conversion_delay: Duration | None = None  # this much of the end teaches clicks alone

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.window or self.label_delay or self.time_format) and not self.time:
            raise ValueError("'window', 'label_delay' and 'time_format' need 'time'")
        if self.conversion_delay and not (self.conversion and self.time):
            raise ValueError("'conversion_delay' needs 'conversion' and 'time'")
        others = filter(None, [self.label, self.time, self.weight])
        if self.conversion and fold_name(self.conversion) in map(fold_name, others):
            raise ValueError("'conversion' must be a column of its own, not the label, the time or the weight")
        return self


class EntitySource(Entity):
    """An entry of `entities`: the schema's entity, and the table that training joins for it."""

    table: Paths | None = None  # not needed if the log has all of the entity's columns


class HistoryConfig(HistoryFeature):
    """A history feature as the file gives it: what it counts, and how its value is encoded."""

    buckets: Buckets | None = None
    max_length: ListLength | None = None

    @model_validator(mode="after")
    def _check_encoding(self) -> Self:
        if self.buckets if self.of else self.max_length:
            raise ValueError("'buckets' is for impressions and click_rate, and 'max_length' for clicked")
        return self

    def as_feature(self) -> Feature:
        """The number or the list that a model sees."""
        if self.of:
            return Feature(type="list", shares=self.of, max_length=self.max_length or _CLICKED_LENGTH, keep_nulls=True)
        return Feature(type="number", buckets=self.buckets)


class AttentionConfig(Attention):
    """An attention field as the file gives it."""

    type: Literal["attention"]


_CONFIG_BY_TYPE: dict[str, type[BaseConfig]] = {
    **dict.fromkeys(get_args(Feature.model_fields["type"].annotation), Feature),
    **dict.fromkeys(HISTORY_TYPES, HistoryConfig),
    "attention": AttentionConfig,
}


class _FeatureType(BaseModel):
    """A feature's `type`, which says what its other keys may be."""

    type: str = "category"

    @field_validator("type")
    @classmethod
    def _check(cls, kind: str) -> str:
        if kind not in _CONFIG_BY_TYPE:
            hint = did_you_mean(kind, _CONFIG_BY_TYPE)
            raise ValueError(f"{quote(kind)} is not one of {', '.join(_CONFIG_BY_TYPE)}{hint}")
        return kind


def _parse_feature(given: Any) -> BaseConfig:
    """Validate an entry of `context` or `candidate` by its type, which may be given alone."""
    if isinstance(given, BaseConfig):
        return given
    settings = {"type": given} if isinstance(given, str) else given
    kind = _FeatureType.model_validate(settings if isinstance(settings, dict) else {}).type
    return _CONFIG_BY_TYPE[kind].model_validate(settings)


FeatureConfig = SerializeAsAny[Annotated[Feature | HistoryConfig | AttentionConfig, PlainValidator(_parse_feature)]]


class ExperimentData(BaseConfig):
    """All of an experiment file but its model: enough to read the log, and to compute its history."""

    name: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME}$"), Field(coerce_numbers_to_str=True)]
    data: DataConfig
    entities: dict[EntityName, EntitySource] = Field(default_factory=dict)
    history: HistorySettings = HistorySettings()
    context: dict[Name, FeatureConfig] = Field(default_factory=dict)
    candidate: dict[Name, FeatureConfig]
    bias: dict[Name, Feature] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_sections(cls, given: Any) -> Any:
        """Treat a section with nothing under it, which YAML reads as null, as absent."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            columns = self.features.column_sides
        except ValidationError as error:
            raise ValueError(first_problem(error)) from None
        for role, name in (("label", self.data.label), ("conversion", self.data.conversion)):
            if name and fold_name(name) in map(fold_name, columns):
                raise ValueError(f"the {role} '{name}' cannot also be a feature")
        return self

    @cached_property
    def features(self) -> Schema:
        """The schema: the part of the experiment that serving needs too.

        There a history feature is a number or a list, whose source is the history. Attention is not a feature, since
        it has no value of its own.
        """
        declared = self.context | self.candidate
        attention = {name: config for name, config in declared.items() if isinstance(config, AttentionConfig)}
        history = {name: config for name, config in declared.items() if isinstance(config, HistoryConfig)}
        if misplaced := attention.keys() & self.context.keys():
            raise ValueError(f"'{min(misplaced)}' differs from ad to ad, as all attention does; put it under candidate")
        attended = {name for config in attention.values() for name in config.over}
        time, time_format = self.data.time, self.data.time_format
        sides: dict[str, dict[str, Feature]] = {side: {} for side in SIDES}
        for side, features in sides.items():
            for name, config in getattr(self, side).items():
                if isinstance(config, HistoryConfig):
                    features[name] = config.as_feature()
                elif name == time and config.type == "timestamp":  # as the log's time and as a feature, one format
                    time_format = time_format or config.format
                    features[name] = config.model_copy(update={"format": config.format or time_format})
                elif name in attended and config.type == "list":
                    features[name] = config.model_copy(update={"keep_nulls": True})
                elif isinstance(config, Feature):
                    features[name] = config
        content: dict[str, Any] = {
            "entities": {name: entity.model_dump(exclude={"table"}) for name, entity in self.entities.items()},
            "attention": {name: config.model_dump(exclude={"type"}) for name, config in attention.items()},
            "time": time,
            "time_format": time_format,
        }
        if history:
            counted = {name: config.model_dump(exclude={"buckets", "max_length"}) for name, config in history.items()}
            owner = {"experiment": self.name, "label": self.data.label}
            content["history"] = self.history.model_dump() | owner | {"features": counted}
        return Schema.model_validate(content | sides)

    def tables(self, folder: Path) -> dict[str, list[str]]:
        """The file patterns of each entity that has a table. `folder` is the experiment file's."""
        return {name: resolve_patterns(entity.table, folder) for name, entity in self.entities.items() if entity.table}


def resolve_patterns(patterns: Iterable[str], folder: Path) -> list[str]:
    """Make file patterns start from the experiment file's folder, unless they are absolute or remote.

    Where the result is not an existing path it is a glob, so any glob characters in the folder's name are escaped.
    """

    def resolve(pattern: str) -> str:
        path = Path(pattern).expanduser()
        return str(folder / path if (folder / path).exists() else glob.escape(str(folder)) / path)

    return [pattern if is_remote(pattern) else resolve(pattern) for pattern in patterns]
