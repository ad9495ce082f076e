"""The encoder's rules for one value, with recent answers remembered."""

import weakref
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import CategoryField, Field, NumberField

T = TypeVar("T")

_REMEMBERED_VALUES = 8192
_SHORT_TEXT, _MOST_LONG_TEXT = 64, 1 << 18


def _remembered(rule: Callable[[Any], T]) -> Callable[[Any], T]:
    """The result raises TypeError for a list or an object, which cannot be hashed."""
    long_text = 0

    @lru_cache(_REMEMBERED_VALUES, typed=True)  # typed: true and 1 are equal in Python, and different values here
    def remembered(value: Any) -> T:
        nonlocal long_text
        if type(value) is str and len(value) > _SHORT_TEXT:
            long_text += len(value)
            if long_text > _MOST_LONG_TEXT:
                long_text = 0
                itself.cache_clear()
        return rule(value)

    itself = weakref.proxy(remembered)  # a cycle would keep a retired version's values until a full collection
    return remembered


class ValueEncoders:
    """`features` give a table row, or for a list its rows as packed int32. `raw` give a key's text or a map."""

    def __init__(self, encoder: Encoder) -> None:
        schema = encoder.schema
        self.features = {name: _coder(field, name in schema.map_features) for name, field in encoder.fields.items()}
        self.raw: dict[str, Callable[[Any], Any]] = dict.fromkeys(schema.keys, encoder.grammar.key)
        self.raw |= dict.fromkeys(schema.maps, encoder.grammar.map)

    def forgetting(self) -> Iterator[None]:
        """Each step frees one feature's remembered values."""
        for coder in self.features.values():
            if clear := getattr(coder, "cache_clear", None):
                yield clear()


def _coder(field: Field, is_from_map: bool) -> Callable[[Any], Any]:
    """Remembering pays where values repeat; for others it only pushes useful things out of the CPU's cache."""
    if isinstance(field, NumberField):
        return _remembered(field.encode_one) if is_from_map else field.encode_one
    if isinstance(field, CategoryField) and field.feature.is_single:
        return _remembered(field.encode_one) if len(field.hashes) <= _REMEMBERED_VALUES else field.encode_one
    return _list_coder(field)


def _list_coder(field: Field) -> Callable[[Any], bytes]:
    def packed(value: object) -> bytes:
        return array("i", field.encode(value)).tobytes()

    remembered = _remembered(packed)
    return lambda value: remembered(value) if type(value) is str else packed(value)
