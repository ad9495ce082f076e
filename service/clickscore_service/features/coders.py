"""The encoder's rules for one value, with recent answers remembered."""

from array import array
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from clickscore.data.values import canonical_text, mapping
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import Field

T = TypeVar("T")

_REMEMBERED_VALUES, _REMEMBERED_KEYS = 4096, 65_536
_SHORT_TEXT, _MOST_LONG_TEXT = 64, 1 << 18


def _remembered(rule: Callable[[Any], T], size: int) -> Callable[[Any], T]:
    """The result raises TypeError for a list or an object, which cannot be hashed."""
    long_text = 0

    @lru_cache(size, typed=True)  # typed: true and 1 are equal in Python, and different values here
    def remembered(value: Any) -> T:
        nonlocal long_text
        if type(value) is str and len(value) > _SHORT_TEXT:
            long_text += len(value)
            if long_text > _MOST_LONG_TEXT:
                long_text = 0
                remembered.cache_clear()
        return rule(value)

    return remembered


key_text = _remembered(canonical_text, _REMEMBERED_KEYS)


class Coders:
    """`features` give a table row, or for a list its rows as packed int32. `raw` give a key's text or a map."""

    def __init__(self, encoder: Encoder) -> None:
        schema = encoder.schema
        self.features: dict[str, Callable[[Any], Any]] = {
            name: _single_coder(field, name in schema.keys) if field.feature.is_single else _list_coder(field)
            for name, field in encoder.fields.items()
        }
        self.raw: dict[str, Callable[[Any], Any]] = dict.fromkeys(schema.keys, key_text)
        self.raw |= dict.fromkeys(schema.maps, mapping)


def _single_coder(field: Field, is_key: bool) -> Callable[[Any], int]:
    return _remembered(lambda value: field.rows(value)[0], _REMEMBERED_KEYS if is_key else _REMEMBERED_VALUES)


def _list_coder(field: Field) -> Callable[[Any], bytes]:
    def packed(value: object) -> bytes:
        return array("i", field.rows(value)).tobytes()

    remembered = _remembered(packed, _REMEMBERED_VALUES)
    return lambda value: remembered(value) if type(value) is str else packed(value)
