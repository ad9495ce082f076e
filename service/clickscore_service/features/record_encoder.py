"""Encode a stored JSON record as one version's embedding ids."""

from collections.abc import Callable
from operator import call
from struct import Struct
from typing import Any, Literal, NamedTuple

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.values.names import NameIndex
from clickscore_service.features.value_encoders import ValueEncoders
from clickscore_service.stores.base import parse_record

# (a RecordProblem or None, the single-valued features' packed ids, *each list's packed ids, *each parsed key or map).
# It is a flat tuple so that one `zip` turns many records into columns.
EncodedRecord = tuple[Any, ...]


class RecordProblem(NamedTuple):
    """What is wrong with a record: the store lacks it, it or one of its values is bad, or it lacks required columns."""

    kind: Literal["missing", "invalid", "incomplete"]
    absent_columns: tuple[str, ...] = ()


_MISSING = RecordProblem("missing")
_INVALID = RecordProblem("invalid")


class RecordEncoder:
    """Encodes one entity's records. A bad record raises nothing: its problem is part of the result.

    `single_features`, `list_features` and `parsed_columns` name the parts of an `EncodedRecord`, in order.
    """

    def __init__(self, schema: Schema, entity: str, encoders: ValueEncoders) -> None:
        columns = schema.columns_of(entity)
        self.single_features = [name for name in columns if name in schema.features and schema.features[name].is_single]
        self.list_features = [
            name for name in columns if name in schema.features and not schema.features[name].is_single
        ]
        self.parsed_columns = [name for name in columns if name in encoders.parsers]
        self._converters: list[Callable[[Any], Any]] = [
            encoders.features[name] for name in self.single_features + self.list_features
        ]
        self._converters += [encoders.parsers[name] for name in self.parsed_columns]
        ordered = self.single_features + self.list_features + self.parsed_columns
        self._stored_names = [schema.stored_name(name) for name in ordered]  # one for each converter
        self._optional_names = {schema.stored_name(name) for name in ordered if schema.is_optional(name)}
        self._blanks = [convert(None) for convert in self._converters]
        self._num_stored_singles = len(self.single_features)
        # A key that is a feature is encoded with its record, so that a cached ad needs no vocabulary lookup.
        key = schema.entities[entity].key
        is_feature = key in schema.features and schema.features[key].type == "category" and not schema.entity_of(key)
        self.key_feature = key if is_feature else None
        self._encode_key = encoders.features[key] if is_feature else None
        self.single_features = [key, *self.single_features] if is_feature else self.single_features
        self._pack = Struct(f"{len(self.single_features)}i").pack

    def _make_record(self, problem: RecordProblem | None, key: str | None, converted: list[Any]) -> EncodedRecord:
        ids = converted[: self._num_stored_singles]
        packed = self._pack(self._encode_key(key), *ids) if self._encode_key else self._pack(*ids)
        return (problem, packed, *converted[self._num_stored_singles :])

    def blank(self, key: str | None) -> EncodedRecord:
        """A record with every stored value missing and no problem, for a null key or a degraded request."""
        return self._make_record(None, key, self._blanks)

    def encode(self, key: str, stored: bytes | None) -> EncodedRecord:
        """Encode what the store holds under `key`, which is None if it holds nothing."""
        values = None if stored is None else parse_record(stored)
        if values is None:
            return self._make_record(_MISSING if stored is None else _INVALID, key, self._blanks)
        try:  # the usual record has every column, spelled exactly and valid, and needs no Python loop
            return self._make_record(
                None, key, list(map(call, self._converters, map(values.__getitem__, self._stored_names)))
            )
        except (KeyError, TypeError, InputError):
            return self._encode_leniently(key, values)

    def _encode_leniently(self, key: str, values: dict[str, Any]) -> EncodedRecord:
        """Encode a column at a time, accepting near spellings. One that is absent or bad counts as missing."""
        names = NameIndex(values)
        converted, absent, bad = [], [], []
        for name, convert in zip(self._stored_names, self._converters, strict=True):
            try:
                spelling = names.find(name)
                converted.append(convert(None if spelling is None else values[spelling]))
                if spelling is None and name not in self._optional_names:
                    absent.append(name)
            except (TypeError, InputError):
                converted.append(convert(None))
                bad.append(name)
        problem = RecordProblem("invalid" if bad else "incomplete", tuple(absent)) if bad or absent else None
        return self._make_record(problem, key, converted)
