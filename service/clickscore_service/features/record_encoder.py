"""Encode raw values as one version's embedding ids: a value at a time, or a whole stored JSON record."""

import weakref
from array import array
from collections.abc import Callable
from functools import lru_cache
from operator import call
from struct import Struct
from typing import Any, Literal, NamedTuple, TypeVar

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField, VectorField
from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.values.names import NameIndex
from clickscore_service.features.history_keys import key_parsers
from clickscore_service.stores.base import parse_record

T = TypeVar("T")

# Each feature has its own memo. Higher limits encode fewer values again, and hold more memory.
_MAX_MEMOIZED_VALUES = 8192
_MAX_SHORT_TEXT_LENGTH = 64  # a longer text counts toward the next limit
_MAX_LONG_TEXT_CHARACTERS = 1 << 18  # once it has taken in this many, a memo is emptied

# (a RecordProblem or None, the single-valued features' packed ids, *each packed list or vector, *each key or map).
# It is a flat tuple so that one `zip` turns many records into columns.
EncodedRecord = tuple[Any, ...]


class ValueEncoders:
    """One version's functions for single raw values, by column.

    Those in `features` return an id, the packed ids of a list or a timestamp, or a vector's packed floats. Those in
    `parsers` return a key's canonical text, or a map. A bad value raises BadValue, or TypeError if it is a list or an
    object that meets a memo.
    """

    def __init__(self, encoder: Encoder) -> None:
        schema = encoder.schema
        self.features = {
            name: _value_encoder(field, name in schema.map_features) for name, field in encoder.fields.items()
        }
        self.parsers: dict[str, Callable[[Any], Any]] = dict.fromkeys(schema.keys, encoder.grammar.key)
        self.parsers |= dict.fromkeys(schema.maps, encoder.grammar.map) | key_parsers(schema)


def _value_encoder(field: Field, is_from_map: bool) -> Callable[[Any], Any]:
    """The function that encodes one field's values, memoized only where they are likely to repeat.

    For other fields, a memo would only push useful things out of the CPU's cache.
    """
    if isinstance(field, NumberField):
        return _memoize(field.encode_one) if is_from_map else field.encode_one
    if isinstance(field, VectorField):
        return field.packed_floats
    if isinstance(field, CategoryField) and field.feature.is_single:
        return _memoize(field.encode_one) if len(field.hashes) <= _MAX_MEMOIZED_VALUES else field.encode_one
    return _list_encoder(field)


def _list_encoder(field: Field) -> Callable[[Any], bytes]:
    """The function that encodes a list or a timestamp as packed ids. Only texts are memoized: a list has no hash."""

    def encode_packed(value: object) -> bytes:
        return array("i", field.encode(value)).tobytes()

    memoized = _memoize(encode_packed)
    return lambda value: memoized(value) if type(value) is str else encode_packed(value)


def _memoize(encode: Callable[[Any], T]) -> Callable[[Any], T]:
    """Wrap `encode` in an LRU cache that also bounds the long texts it holds. A hit runs no Python code.

    The result raises TypeError for a list or an object, which cannot be hashed.
    """
    long_text_characters = 0

    @lru_cache(_MAX_MEMOIZED_VALUES, typed=True)  # typed: true and 1 are equal in Python, and different values here
    def memoized(value: Any) -> T:
        nonlocal long_text_characters
        if type(value) is str and len(value) > _MAX_SHORT_TEXT_LENGTH:
            long_text_characters += len(value)
            if long_text_characters > _MAX_LONG_TEXT_CHARACTERS:
                long_text_characters = 0
                weak_memoized.cache_clear()
        return encode(value)

    weak_memoized = weakref.proxy(memoized)  # a cycle would keep a retired version's values until a full collection
    return memoized


class RecordProblem(NamedTuple):
    """What is wrong with a record: the store lacks it, it or one of its values is bad, or it lacks required columns."""

    kind: Literal["missing", "invalid", "incomplete"]
    absent_columns: tuple[str, ...] = ()


_MISSING = RecordProblem("missing")
_INVALID = RecordProblem("invalid")


class RecordEncoder:
    """Encodes one entity's records. A bad record raises nothing: its problem is part of the result.

    `single_features`, `list_features` and `parsed_columns` name the parts of an `EncodedRecord`, in order. Vectors
    are packed as lists are, so they count among those.
    """

    def __init__(self, schema: Schema, entity: str, encoders: ValueEncoders) -> None:
        columns = schema.columns_of(entity)
        features = {name: schema.features[name] for name in columns if name in schema.features}
        self.single_features = [name for name in features if features[name].is_single and name not in schema.vectors]
        self.list_features = [name for name in features if name not in self.single_features]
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
