"""One value, one meaning, whether it came from a file, from Redis or from a request.

Vocabularies hold hashes of `canonical_text`, so its rule is part of the bundle format.
"""

import math
import re
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.errors import BadValue, quoted
from clickscore.schema import MAX_LIST_LENGTH

MAX_TEXT_LENGTH = 4096

_WHOLE_WITH_FRACTION = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_COMMA_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_GROUPED_WITH_POINT = re.compile(r"[+-]?[1-9][0-9]{0,2}([,' \xa0\u202f][0-9]{3})+(\.[0-9]+)?")
_GROUPED_WITH_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2}([.' \xa0\u202f][0-9]{3})+(,[0-9]+)?")
_QUOTED_MEMBER = re.compile(r"'([^']*)'|\"([^\"]*)\"|(-?[0-9][0-9.]*)")
_NUMBERS_ONLY = re.compile(r"\[[-0-9.\s]*\]")
_MISSING_NUMBERS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "\\n", "-", "?"])
_BOOLEANS = {"true": 1.0, "false": 0.0}


def canonical_text(value: object) -> str | None:
    """The one text of a category, list member or key; None if it is missing."""
    if type(value) is str:
        if len(value) > MAX_TEXT_LENGTH:
            raise BadValue(f"text of {len(value):,} characters is over the limit of {MAX_TEXT_LENGTH:,}")
        text = value.strip()
        if "." in text:
            whole = _WHOLE_WITH_FRACTION.fullmatch(text)
            return whole[1] if whole else text
        if 4 <= len(text) <= 5 and text.lower() in _BOOLEANS:
            return text.lower()
        return text or None
    if type(value) is int:
        return str(value)
    if type(value) is float:
        if math.isnan(value):
            return None
        return repr(value + 0.0).removesuffix(".0")  # adding zero drops the sign of -0.0
    if type(value) is bool:
        return "true" if value else "false"
    if value is None:
        return None
    raise BadValue(f"expected one value, got {_kind(value)}")


def number(value: object) -> float | None:
    """A finite number; None if it is missing."""
    if type(value) is float:
        result = value
    elif value is None:
        return None
    elif isinstance(value, str):
        result = float(value) if len(value) < 30 and _PLAIN_NUMBER.fullmatch(value) else _number_from_text(value)
    elif isinstance(value, int):
        result = float(value if -(2**63) < value < 2**63 else str(value))
    else:
        raise BadValue(f"expected a number, got {_kind(value)}")
    if math.isfinite(result):
        return result
    if math.isinf(result):
        raise BadValue(f"{quoted(value)} is not a finite number")
    return None


def read_numbers(chunk: Chunk, name: str) -> NDArray[np.float64]:
    """A column by the rule of `number`, with NaN for missing. Plainly written numbers need no Python."""
    column = chunk.columns[name]
    if column.dtype != pl.String and not column.dtype.is_numeric():
        return chunk.floats(name, number)
    numbers = column.cast(pl.Float64, strict=False).to_numpy(writable=True)
    is_odd = ~np.isfinite(numbers) & column.is_not_null().to_numpy()
    if is_odd.any():
        numbers[is_odd] = chunk.only([name]).where(is_odd).floats(name, number)
    return numbers


def _number_from_text(value: str) -> float:
    text = canonical_text(value) or ""
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if text.lower() in _MISSING_NUMBERS:
        return math.nan
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if _COMMA_EITHER_WAY.fullmatch(text):
        raise BadValue(
            f"{quoted(text)} could be {text.replace(',', '')} or {text.replace(',', '.')}; "
            "write numbers with a decimal point and no thousands separator"
        )
    if _GROUPED_WITH_POINT.fullmatch(text):
        return float(re.sub(r"[^0-9.-]", "", text))
    if _GROUPED_WITH_COMMA.fullmatch(text):
        text = re.sub(r"[^0-9,-]", "", text)
    if _PLAIN_NUMBER.fullmatch(text := text.replace(",", ".")):
        return float(text)
    raise BadValue(f"{quoted(value)} is not a number")


def members(value: object, separator: str, max_length: int | None) -> list[str]:
    """A list's members, from an array, from an array's text or from separated text."""
    if isinstance(value, str):
        text = value.strip()
        value = _array(text) if text.startswith("[") and text.endswith("]") else text.split(separator)
    items = value if isinstance(value, list) else [value]
    if max_length is None and len(items) > MAX_LIST_LENGTH:
        raise BadValue(
            f"a list of {len(items):,} members is over the limit of {MAX_LIST_LENGTH:,}; "
            "shorten it, or give the feature a max_length"
        )
    kept = items[-max_length:] if max_length else items
    return [text for text in map(canonical_text, kept) if text is not None]


def mapping(value: object) -> dict[str | None, Any]:
    """A user x ad map, by canonical key."""
    if isinstance(value, str) and value.strip():
        value = _json(value)
        if not isinstance(value, dict):
            raise BadValue('expected a JSON object such as {"17": 3}')
    if isinstance(value, dict):
        return {canonical_text(key): item for key, item in value.items() if item is not None}
    if isinstance(value, list) or canonical_text(value) is not None:
        raise BadValue(f'expected a JSON object such as {{"17": 3}}, got {_kind(value)}')
    return {}


def cell_text(value: object) -> str | None:
    """Any value as text that means the same, for a column whose values differ in type."""
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    return value if isinstance(value, str) else canonical_text(value)


def _array(text: str) -> object:
    """JSON, or a list as Python, NumPy or Spark prints one: ['a', 'b'], [1 2] or [a, b]."""
    parsed = _json(text)
    if parsed is not None:
        return parsed
    if "'" in text:
        return ["".join(groups) for groups in _QUOTED_MEMBER.findall(text)]
    return text[1:-1].split("," if "," in text or not _NUMBERS_ONLY.fullmatch(text) else None)


def _json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _kind(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "a single value"
