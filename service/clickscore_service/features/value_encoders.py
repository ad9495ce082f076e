"""Encode one raw value as embedding ids, with recent results memoized."""

import weakref
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField

T = TypeVar("T")

# Each feature has its own memo. Higher limits encode fewer values again, and hold more memory.
_MAX_MEMOIZED_VALUES = 8192
_MAX_SHORT_TEXT_LENGTH = 64  # a longer text counts toward the next limit
_MAX_LONG_TEXT_CHARACTERS = 1 << 18  # once it has taken in this many, a memo is emptied


class ValueEncoders:
    """One version's functions for single raw values, by column.

    Those in `features` return an id, or the packed ids of a list or a timestamp. Those in `parsers` return a key's
    canonical text, or a map. A bad value raises BadValue, or TypeError if it is a list or an object that meets a memo.
    """

    def __init__(self, encoder: Encoder) -> None:
        schema = encoder.schema
        self.features = {
            name: _value_encoder(field, name in schema.map_features) for name, field in encoder.fields.items()
        }
        self.parsers: dict[str, Callable[[Any], Any]] = dict.fromkeys(schema.keys, encoder.grammar.key)
        self.parsers |= dict.fromkeys(schema.maps, encoder.grammar.map)

    def forgetting(self) -> Iterator[None]:
        """Each step frees one feature's remembered values."""
        for coder in self.features.values():
            if clear := getattr(coder, "cache_clear", None):
                yield clear()


def _value_encoder(field: Field, is_from_map: bool) -> Callable[[Any], Any]:
    """The function that encodes one field's values, memoized only where they are likely to repeat.

    For other fields, a memo would only push useful things out of the CPU's cache.
    """
    if isinstance(field, NumberField):
        return _memoize(field.encode_one) if is_from_map else field.encode_one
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
