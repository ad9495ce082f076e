"""The experiment file: its sections as typed settings, and how it is read. docs/configuration.md explains each key."""

import glob
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from clickscore.config import BaseConfig, Duration, Share, first_problem
from clickscore.errors import InputError
from clickscore.registry.repository import MODEL_NAME
from clickscore.schema import Entity, EntityName, Feature, Name, Schema, TimeFormat
from clickscore.storage import is_remote
from clickscore.values.names import fold_name
from clickscore_training.models import AnyModel
from clickscore_training.models.memory import MAX_MEMORY_GB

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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.window or self.label_delay or self.time_format) and not self.time:
            raise ValueError("'window', 'label_delay' and 'time_format' need 'time'")
        return self


class EntitySource(Entity):
    """An entry of `entities`: the schema's entity, and the table that training joins for it."""

    table: Paths | None = None  # not needed if the log has all of the entity's columns


class TrainingConfig(BaseConfig):
    """The `training` section. If `batch_size` or `embedding_l2` is None, it follows the size of the data."""

    epochs: PositiveInt = 20
    batch_size: Annotated[int, Field(ge=2)] | None = None
    seed: NonNegativeInt = 0
    learning_rate: PositiveFloat = 1e-3
    patience: PositiveInt = 2  # epochs in a row with no gain, before training stops
    embedding_l2: NonNegativeFloat | None = None
    min_count: PositiveInt = 2  # this and the next two are defaults for the features' own keys
    max_values: PositiveInt | None = None
    buckets: Annotated[int, Field(ge=2, le=10_000)] = 16
    hide: Annotated[Share, Field(le=0.25)] = 0.02  # the rate of feature dropout
    negative_rate: Rate = 1.0  # the share of the logged non-clicks that each epoch keeps
    recalibrate: bool = False  # shift the logits to match the validation rows' click rate
    refit: bool = True  # train again with the validation rows, if they were cut from the log's end
    warm_start: bool = False  # start from the served version's weights
    teacher: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME}(@[1-9][0-9]*)?$")] | None = None
    teacher_share: Rate = 0.7  # the weight of the teacher's scores against the labels
    sparse: bool = False  # update only the embeddings that a batch uses
    precision: Literal["float32", "bfloat16"] = "float32"
    max_memory_gb: PositiveFloat = MAX_MEMORY_GB


class ServingConfig(BaseConfig):
    """The `serving` section: how the model is exported."""

    precision: Literal["float32", "int8", "float16"] = "float32"


class Experiment(BaseConfig):
    """A whole experiment file. Each bundle stores one, so old bundles must still pass its validation."""

    name: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME}$"), Field(coerce_numbers_to_str=True)]
    data: DataConfig
    entities: dict[EntityName, EntitySource] = Field(default_factory=dict)
    context: dict[Name, Feature] = Field(default_factory=dict)
    candidate: dict[Name, Feature]
    bias: dict[Name, Feature] = Field(default_factory=dict)
    model: AnyModel
    training: TrainingConfig = TrainingConfig()
    serving: ServingConfig = ServingConfig()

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
        if fold_name(self.data.label) in map(fold_name, columns):
            raise ValueError(f"the label '{self.data.label}' cannot also be a feature")
        return self

    @cached_property
    def features(self) -> Schema:
        """The schema: the part of the experiment that serving needs too."""
        entities = {name: Entity(**entity.model_dump(exclude={"table"})) for name, entity in self.entities.items()}
        sides = {"context": self.context, "candidate": self.candidate, "bias": self.bias}
        time, time_format = self.data.time, self.data.time_format
        for side, features in sides.items():  # a column that is both the log's time and a feature has one format
            if time in features and features[time].type == "timestamp":
                time_format = time_format or features[time].format
                stamp = features[time].model_copy(update={"format": features[time].format or time_format})
                sides[side] = features | {time: stamp}
        return Schema.model_validate({"entities": entities, "time": time, "time_format": time_format} | sides)

    def check_size(self) -> None:
        """Refuse a model that is estimated to need more than `training.max_memory_gb`.

        This is not part of validation, since a published version's settings must always open.
        """
        self.model.check_size(self.features, self.training.max_memory_gb)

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


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, and keeps keys as text so that a column may be `no` or `2024`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        written = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in written:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                written.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML, or raise an `InputError` of one line that starts with `where`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML text: {error}") from None


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    """Read and validate an experiment file. `overrides` are the KEY=VALUE texts of `--set`, with YAML values."""
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an experiment file: it needs name, data, candidate and model")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as model.dim=16; got '{override}'")
        _set_key(content, key.strip(), parse_yaml(value, f"--set {key}"))
    return Experiment.parse(content, str(path))


def _set_key(section: dict[str, Any], key: str, value: object, holds_features: bool = False) -> None:
    """Set a dotted key such as model.dim in a section, creating the sections on its way.

    A feature's name may itself hold dots. So the longest existing name that starts the key wins, and in a section that
    `holds_features`, a key that starts with none is a new feature's whole name.
    """
    existing = [name for name in section if key == name or key.startswith(f"{name}.")]
    head = max(existing, key=len, default=key if holds_features else key.partition(".")[0])
    if head == key:
        section[key] = value
        return
    inner = section.get(head)
    if isinstance(inner, str):  # the short way to write a type, as in `model: lr`
        section[head] = {"type": inner}
    else:  # a copy, since a YAML alias may share it with another section
        section[head] = dict(inner) if isinstance(inner, dict) else {}
    _set_key(section[head], key[len(head) + 1 :], value, head in ("context", "candidate", "bias"))
