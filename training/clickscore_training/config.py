"""The experiment file."""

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
from clickscore.values.names import folded
from clickscore_training.models import AnyModel
from clickscore_training.models.memory import MAX_MEMORY_GB

Paths = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1),
]
Rate = Annotated[float, Field(gt=0, le=1)]


class DataConfig(BaseConfig):
    train: Paths
    valid: Paths | None = None
    test: Paths | None = None
    label: Name
    time: Name | None = None
    time_format: TimeFormat | None = None
    columns: tuple[Name, ...] | None = None
    negative_rate: Rate = 1.0
    weight: Name | None = None
    window: Duration | None = None
    label_delay: Duration | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.window or self.label_delay or self.time_format) and not self.time:
            raise ValueError("'window', 'label_delay' and 'time_format' need 'time'")
        return self


class EntitySource(Entity):
    table: Paths | None = None


class TrainingConfig(BaseConfig):
    """A setting left at None follows the size of the data."""

    epochs: PositiveInt = 20
    batch_size: Annotated[int, Field(ge=2)] | None = None
    seed: NonNegativeInt = 0
    learning_rate: PositiveFloat = 1e-3
    patience: PositiveInt = 2
    embedding_l2: NonNegativeFloat | None = None
    min_count: PositiveInt = 2
    max_values: PositiveInt | None = None
    buckets: Annotated[int, Field(ge=2, le=10_000)] = 16
    hide: Annotated[Share, Field(le=0.25)] = 0.02
    negative_rate: Rate = 1.0
    recalibrate: bool = False
    refit: bool = True
    warm_start: bool = False
    teacher: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME}(@[1-9][0-9]*)?$")] | None = None
    teacher_share: Rate = 0.7
    sparse: bool = False
    precision: Literal["float32", "bfloat16"] = "float32"
    max_memory_gb: PositiveFloat = MAX_MEMORY_GB


class ServingConfig(BaseConfig):
    precision: Literal["float32", "int8", "float16"] = "float32"


class Experiment(BaseConfig):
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
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            columns = self.features.column_sides
        except ValidationError as error:
            raise ValueError(first_problem(error)) from None
        if folded(self.data.label) in map(folded, columns):
            raise ValueError(f"the label '{self.data.label}' cannot also be a feature")
        return self

    @cached_property
    def features(self) -> Schema:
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
        """Not part of validation: a published version's settings must always open."""
        self.model.check_size(self.features, self.training.max_memory_gb)

    def tables(self, folder: Path) -> dict[str, list[str]]:
        return {name: located(entity.table, folder) for name, entity in self.entities.items() if entity.table}


def located(patterns: Iterable[str], folder: Path) -> list[str]:
    """Patterns, which are relative to the experiment file's folder, as the reader takes them."""

    def one(pattern: str) -> str:
        path = Path(pattern).expanduser()
        return str(folder / path if (folder / path).exists() else glob.escape(str(folder)) / path)

    return [pattern if is_remote(pattern) else one(pattern) for pattern in patterns]


class _Loader(yaml.SafeLoader):
    """Keeps keys as written, so that a column may be called `no` or `2024`, and refuses a repeated key."""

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
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML text: {error}") from None


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an experiment file: it needs name, data, candidate and model")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as model.dim=16; got '{override}'")
        _set(content, key.strip(), parse_yaml(value, f"--set {key}"))
    return Experiment.parse(content, str(path))


def _set(section: dict[str, Any], key: str, value: object, holds_features: bool = False) -> None:
    """A feature's name may itself hold dots."""
    existing = [name for name in section if key == name or key.startswith(f"{name}.")]
    head = max(existing, key=len, default=key if holds_features else key.partition(".")[0])
    if head == key:
        section[key] = value
        return
    inner = section.get(head)
    section[head] = {"type": inner} if isinstance(inner, str) else dict(inner) if isinstance(inner, dict) else {}
    _set(section[head], key[len(head) + 1 :], value, head in ("context", "candidate", "bias"))
