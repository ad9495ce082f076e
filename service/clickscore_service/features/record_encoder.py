"""A stored JSON record, encoded for one model."""

from collections.abc import Callable
from operator import call
from struct import Struct
from typing import Any, Literal, NamedTuple

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.values.names import NameIndex
from clickscore_service.features.value_encoders import ValueEncoders
from clickscore_service.stores.record_format import cells_of

# (a Problem or None, the single-valued features as packed int32, each list feature, each key or map)
Record = tuple[Any, ...]


class RecordProblem(NamedTuple):
    kind: Literal["missing", "invalid", "incomplete"]
    columns: tuple[str, ...] = ()


_MISSING, _INVALID = RecordProblem("missing"), RecordProblem("invalid")


class RecordEncoder:
    def __init__(self, schema: Schema, entity: str, coders: ValueEncoders) -> None:
        columns = schema.columns_of(entity)
        self.singles = [name for name in columns if name in schema.features and schema.features[name].is_single]
        self.lists = [name for name in columns if name in schema.features and not schema.features[name].is_single]
        self.raws = [name for name in columns if name in coders.raw]
        self._rules: list[Callable[[Any], Any]] = [coders.features[name] for name in self.singles + self.lists]
        self._rules += [coders.raw[name] for name in self.raws]
        ordered = self.singles + self.lists + self.raws
        self._names = [schema.stored_name(name) for name in ordered]
        self._optional = {schema.stored_name(name) for name in ordered if schema.is_optional(name)}
        self._blanks = [rule(None) for rule in self._rules]
        self._count = len(self.singles)
        # A key that is a feature is encoded with its record, so that a cached ad needs no further look-up.
        key = schema.entities[entity].key
        is_feature = key in schema.features and schema.features[key].type == "category" and not schema.entity_of(key)
        self.key = key if is_feature else None
        self._key_rule = coders.features[key] if is_feature else None
        self.singles = [key, *self.singles] if is_feature else self.singles
        self._pack = Struct(f"{len(self.singles)}i").pack

    def _record(self, problem: RecordProblem | None, key: str | None, coded: list[Any]) -> Record:
        singles = coded[: self._count]
        packed = self._pack(self._key_rule(key), *singles) if self._key_rule else self._pack(*singles)
        return (problem, packed, *coded[self._count :])

    def blank(self, key: str | None) -> Record:
        return self._record(None, key, self._blanks)

    def encode(self, key: str, stored: bytes | None) -> Record:
        cells = None if stored is None else cells_of(stored)
        if cells is None:
            return self._record(_MISSING if stored is None else _INVALID, key, self._blanks)
        try:
            return self._record(None, key, list(map(call, self._rules, map(cells.__getitem__, self._names))))
        except (KeyError, TypeError, InputError):
            return self._with_problem(key, cells)

    def _with_problem(self, key: str, cells: dict[str, Any]) -> Record:
        """A column that is absent or bad counts as missing, and the others are used."""
        names, coded, absent, bad = NameIndex(cells), [], [], []
        for name, rule in zip(self._names, self._rules, strict=True):
            try:
                spelled = names.find(name)
                coded.append(rule(None if spelled is None else cells[spelled]))
                if spelled is None and name not in self._optional:
                    absent.append(name)
            except (TypeError, InputError):
                coded.append(rule(None))
                bad.append(name)
        problem = (
            RecordProblem("invalid", tuple(absent))
            if bad
            else RecordProblem("incomplete", tuple(absent))
            if absent
            else None
        )
        return self._record(problem, key, coded)
