"""The grammar of single values: categories, keys, numbers and maps, from a file, from Redis or from a request.

Vocabularies hold hashes of `canonical_text`, and Redis keys hold `key_text`, so both are part of the stored formats.
"""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadColumn, BadValue, quoted
from clickscore.values.chunks import Chunk

TextRule = Callable[[object], str | None]

MAX_TEXT_LENGTH = 4096
# What databases, data frames and spreadsheets write for null. Missing in every type.
NULL_WORDS = frozenset(["\\N", "NULL", "null", "None", "NaN", "nan", "NaT", "<NA>", "#N/A", "N/A", "n/a"])
PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")

# Missing only where text cannot be a value: as a category, NA is Namibia.
_BLANKS = frozenset([*map(str.lower, NULL_WORDS), "", "na", "nil", "-", "?"])
_BOOLEANS = {"true": 1.0, "false": 0.0}
_WHOLE_WITH_FRACTION = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
# It has a point or a signed exponent, which a hexadecimal id such as 78e20390 never has.
_EXPONENT_FORM = re.compile(r"-?([0-9](?:\.[0-9]+|(?=[eE][+-])))[eE]([+-]?)[0-9]{1,3}")
_EXACT_IN_FLOAT64 = 2**53
_DIGITS_WHEN_ROUNDED = 6  # Excel and C's %g print this many; R drops trailing zeros only
_COMMA_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_GROUPED_WITH_POINT = re.compile(r"[+-]?[1-9][0-9]{0,2}([,' \xa0\u202f][0-9]{3})+(\.[0-9]+)?")
_GROUPED_WITH_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2}([.' \xa0\u202f][0-9]{3})+(,[0-9]+)?")
_POINT_EITHER_WAY = r"^\s*[+-]?[1-9][0-9]{0,2}\.[0-9]{3}\s*$"
# Cells that show a column to have a decimal comma, or points between thousands.
_DECIMAL_COMMA = r"^\s*[+-]?([0-9]+,([0-9]{1,2}|[0-9]{4,})|0,[0-9]+|[0-9]{1,3}(\.[0-9]{3})+(,[0-9]+|\.[0-9]{3}))\s*$"
_ROUNDED_BY_EXCEL = re.compile(r"-?[0-9](\.[0-9]{1,5})?E\+(09|1[0-9])")


def plain_text(value: object) -> str | None:
    """A single value as trimmed text, in which 17.0 is 17 and TRUE is true; None if it is null or empty."""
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


def key_text(value: object) -> str | None:
    """The one text of a key: `plain_text` in Unicode's composed form, with a number's exponent written out.

    An id that has been through a float, and may have lost digits there, is refused.
    """
    if type(value) is int:
        return str(value)
    if type(value) is str and value.isalnum() and value.isascii() and len(value) <= MAX_TEXT_LENGTH:
        return plain_text(value) if value[-1] in "eE" else value  # most ids; only true and false may change
    text = plain_text(value)
    if text is None or text == "\\N":
        return None
    if not text.isascii():
        return unicodedata.normalize("NFC", text)
    if len(text) > 15 and text.lstrip("-").isdigit():
        if str(value).strip() == repr(float(text)) and abs(int(text)) >= _EXACT_IN_FLOAT64:
            raise lost_digits(value)
    elif not text.isalnum() and (form := _EXPONENT_FORM.fullmatch(text)):
        return _without_exponent(text, digits=len(form[1].replace(".", "")), may_be_rounded=bool(form[2]))
    return text


def canonical_text(value: object) -> str | None:
    """The one text of a category or a list's member: `key_text`, or None for a word that means null."""
    text = key_text(value)
    return None if text in NULL_WORDS else text


def unicode_forms(text: str) -> list[str]:
    """A text, and then its composed and its decomposed form where they differ."""
    if text.isascii():
        return [text]
    return list(dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]))


def _without_exponent(text: str, digits: int, may_be_rounded: bool) -> str | None:
    """Java writes no sign in the exponent, and never rounds."""
    amount = Decimal(text)
    is_rounded = may_be_rounded and _DIGITS_WHEN_ROUNDED <= digits <= amount.adjusted()
    if abs(amount) >= _EXACT_IN_FLOAT64 or is_rounded or is_rounded_by_excel(text):
        raise lost_digits(text)
    return plain_text(float(text))


def is_rounded_by_excel(text: str) -> bool:
    return bool(_ROUNDED_BY_EXCEL.fullmatch(text))


def lost_digits(value: object) -> BadValue:
    return BadValue(
        f"{quoted(value)} has been through a floating-point number, so as an id it may have lost digits; "
        "write ids as integers or text, or make the feature a number"
    )


def is_blank(text: str | None) -> bool:
    """Whether trimmed text means missing, as a number, a time or a map."""
    return text is None or text.lower() in _BLANKS


def number(value: object) -> float | None:
    """A finite number; None if it is missing."""
    if type(value) is float:
        result = value
    elif value is None:
        return None
    elif isinstance(value, str):
        result = float(value) if len(value) < 30 and PLAIN_NUMBER.fullmatch(value) else _number_from_text(value)
    elif isinstance(value, int):
        result = float(value if -(2**63) < value < 2**63 else str(value))
    else:
        raise BadValue(f"expected a number, got {_kind(value)}")
    if math.isfinite(result):
        return result
    if math.isinf(result):
        raise BadValue(f"{quoted(value)} is not a finite number; write it as missing, or as a large number")
    return None


def read_numbers(chunk: Chunk, name: str) -> NDArray[np.float64]:
    """A column by the rule of `number`, with NaN for missing. Plainly written numbers need no Python."""
    column = chunk.columns[name]
    if column.dtype != pl.String and not column.dtype.is_numeric():
        return chunk.floats(name, number)
    numbers = column.cast(pl.Float64, strict=False).to_numpy(writable=True)
    is_odd = ~np.isfinite(numbers) & column.is_not_null().to_numpy()
    if is_odd.any():
        odd = chunk.only([name]).where(is_odd)
        numbers[is_odd] = odd.floats(name, number)
        if has_decimal_commas(odd.columns[name]):
            refuse_thousands_points(chunk, name)
    return numbers


def has_decimal_commas(column: pl.Series) -> bool:
    return column.dtype == pl.String and bool(column.str.contains(_DECIMAL_COMMA).any())


def refuse_thousands_points(chunk: Chunk, name: str) -> None:
    """Beside 2,5 a cell such as 1.234 may mean a thousand, which a request or a record could never show."""
    for row in chunk.columns[name].str.contains(_POINT_EITHER_WAY).arg_true().head(1):
        raise BadColumn(chunk.place(row), name, _either_way(chunk.columns[name][row], "."))


def _either_way(text: str, mark: str) -> BadValue:
    return BadValue(
        f"{quoted(text)} could be {text.replace(mark, '')} or {text.replace(mark, '.')}; "
        "write numbers with a decimal point and no thousands separator"
    )


def _number_from_text(value: str) -> float:
    text = plain_text(value) or ""
    if PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if is_blank(text):
        return math.nan
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return math.inf
    if _COMMA_EITHER_WAY.fullmatch(text):
        raise _either_way(text, ",")
    if _GROUPED_WITH_POINT.fullmatch(text):
        return float(re.sub(r"[^0-9.-]", "", text))
    if _GROUPED_WITH_COMMA.fullmatch(text):
        text = re.sub(r"[^0-9,-]", "", text)
    if PLAIN_NUMBER.fullmatch(text := text.replace(",", ".")):
        return float(text)
    raise BadValue(f"{quoted(value)} is not a number")


def mapping(value: object, key: TextRule = key_text) -> dict[str | None, Any]:
    """A user x ad map, by each key's text."""
    if isinstance(value, str):
        if is_blank(value.strip()):
            return {}
        value = parsed_json(value)
        if not isinstance(value, dict):
            raise BadValue('expected a JSON object such as {"17": 3}')
    if isinstance(value, dict):
        return {key(name): item for name, item in value.items() if item is not None}
    if isinstance(value, list) or plain_text(value) is not None:
        raise BadValue(f'expected a JSON object such as {{"17": 3}}, got {_kind(value)}')
    return {}


def cell_text(value: object) -> str | None:
    """Any value as text that means the same, for a column whose values differ in type."""
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    if isinstance(value, str) or (isinstance(value, float) and abs(value) >= _EXACT_IN_FLOAT64):
        return str(value)
    return plain_text(value)


def parsed_json(text: str) -> object:
    """None unless the text is JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _kind(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "a single value"
