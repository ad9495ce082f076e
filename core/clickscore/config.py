"""The base of all typed settings, and their errors as one line."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from clickscore.errors import InputError, did_you_mean, quoted

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class BaseConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            cls.refuse_unknown_keys(given, [field.alias or name for name, field in cls.model_fields.items()])
        return given

    @staticmethod
    def refuse_unknown_keys(given: Iterable[object], known: Collection[str]) -> None:
        for key in given:
            if key not in known:
                raise ValueError(f"unknown key {quoted(key)}{did_you_mean(str(key), known, cutoff=0)}")

    @classmethod
    def parse(cls, given: object, where: str) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(f"{where}: {first_problem(error)}") from None


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


def seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w)", duration)
    if not match:
        raise ValueError(f"{quoted(duration)} is not a duration; write it as 500ms, 5s, 10m, 2h or 30d")
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _checked_duration(given: object) -> object:
    seconds(str(given))
    return given


Duration = Annotated[str, BeforeValidator(_checked_duration)]
Share = Annotated[float, Field(ge=0, lt=1)]
