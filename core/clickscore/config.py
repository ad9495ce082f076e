"""The base class of all typed settings, one-line validation errors, and durations."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from clickscore.errors import InputError, did_you_mean, quote

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class BaseConfig(BaseModel):
    """Settings that are immutable and reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, value: Any) -> Any:
        if isinstance(value, dict):
            cls.refuse_unknown_keys(value, [field.alias or name for name, field in cls.model_fields.items()])
        return value

    @staticmethod
    def refuse_unknown_keys(keys: Iterable[object], known: Collection[str]) -> None:
        """Raise ValueError for the first key that is not `known`, and suggest the nearest that is."""
        for key in keys:
            if key not in known:
                raise ValueError(f"unknown key {quote(key)}{did_you_mean(str(key), known, cutoff=0)}")

    @classmethod
    def parse(cls, value: object, where: str) -> Self:
        """Validate `value`, or raise an InputError whose message starts with `where`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InputError(f"{where}: {first_problem(error)}") from None


def first_problem(error: ValidationError) -> str:
    """Format the first of pydantic's errors as one line, after the dotted path of its key."""
    problem = error.errors()[0]
    location = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def seconds(duration: str) -> float:
    """Convert a duration such as 500ms or 2h to seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w)", duration)
    if not match:
        raise ValueError(f"{quote(duration)} is not a duration; write it as 500ms, 5s, 10m, 2h or 30d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _validate_duration(value: object) -> object:
    seconds(str(value))
    return value


Duration = Annotated[str, BeforeValidator(_validate_duration)]  # kept as written; `seconds` converts it
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, StringConstraints(min_length=1), Field(coerce_numbers_to_str=True)]
# One name may be given without a list around it.
Names = Annotated[
    tuple[Name, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(min_length=1),
]
