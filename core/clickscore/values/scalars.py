"""Parse single values: categories, keys, numbers and maps, from a file, from Redis or from a request.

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

from clickscore.errors import BadColumn, BadValue, quote
from clickscore.values.chunks import Chunk

TextRule = Callable[[object], str | None]

MAX_TEXT_LENGTH = 4096  # characters in one value; more allows longer URLs, and less bounds the work on a value
# What databases, data frames and spreadsheets write for null. Missing in every type.
NULL_WORDS = frozenset(["\\N", "NULL", "null", "None", "NaN", "nan", "NaT", "<NA>", "#N/A", "N/A", "n/a"])
PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+(?:\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")

# Missing only where text cannot be a value: as a category, NA is Namibia.
_BLANKS = frozenset([*map(str.lower, NULL_WORDS), "", "na", "nil", "-", "?"])
_BOOLEANS = {"true": 1.0, "false": 0.0}
_WHOLE_WITH_FRACTION = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
# It has a point or a signed exponent, which a hexadecimal id such as 78e20390 never has.
_EXPONENT_FORM = re.compile(r"-?([0-9](?:\.[0-9]+|(?=[eE][+-])))[eE]([+-]?)[0-9]{1,3}")
_FLOAT64_EXACT_LIMIT = 2**53  # from here up, a float64 cannot hold every integer
_DIGITS_WHEN_ROUNDED = 6  # Excel and C's %g print this many; R drops trailing zeros only
_AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_GROUPED_WITH_POINT = re.compile(r"[+-]?[1-9][0-9]{0,2}([,' \xa0\u202f][0-9]{3})+(\.[0-9]+)?")
_GROUPED_WITH_COMMA = re.compile(r"[+-]?[1-9][0-9]{0,2}([.' \xa0\u202f][0-9]{3})+(,[0-9]+)?")
_AMBIGUOUS_POINT = r"^\s*[+-]?[1-9][0-9]{0,2}\.[0-9]{3}\s*$"
# Cells that show a column to have a decimal comma, or points between thousands.
_DECIMAL_COMMA = r"^\s*[+-]?([0-9]+,([0-9]{1,2}|[0-9]{4,})|0,[0-9]+|[0-9]{1,3}(\.[0-9]{3})+(,[0-9]+|\.[0-9]{3}))\s*$"
_ROUNDED_BY_EXCEL = re.compile(r"-?[0-9](\.[0-9]{1,5})?E\+(09|1[0-9])")


def plain_text(value: object) -> str | None:
    """Return a single value as trimmed text, in which 17.0 is 17 and TRUE is true. None if it is null or empty."""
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
    raise BadValue(f"expected one value, got {_describe_type(value)}")


def key_text(value: object) -> str | None:
    """Return a key's normalized text: `plain_text` in Unicode's composed form, with a number's exponent written out.

    Raises BadValue for an id that has been through a float, and may have lost digits there.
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
        if str(value).strip() == repr(float(text)) and abs(int(text)) >= _FLOAT64_EXACT_LIMIT:
            raise lost_digits_error(value)
    elif not text.isalnum() and (match := _EXPONENT_FORM.fullmatch(text)):
        return _expand_exponent(text, digits=len(match[1].replace(".", "")), may_be_rounded=bool(match[2]))
    return text


def canonical_text(value: object) -> str | None:
    """Return the normalized text of a category or a list's member: `key_text`, or None for a word that means null."""
    text = key_text(value)
    return None if text in NULL_WORDS else text


def unicode_forms(text: str) -> list[str]:
    """Return a text, and then its composed and its decomposed form where they differ."""
    if text.isascii():
        return [text]
    return list(dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]))


def _expand_exponent(text: str, digits: int, may_be_rounded: bool) -> str | None:
    """Write out a number such as 1.5E7, or raise BadValue if it may have been rounded.

    Java writes no sign in the exponent and never rounds, so only a signed exponent `may_be_rounded`.
    """
    amount = Decimal(text)
    is_rounded = may_be_rounded and _DIGITS_WHEN_ROUNDED <= digits <= amount.adjusted()
    if abs(amount) >= _FLOAT64_EXACT_LIMIT or is_rounded or is_rounded_by_excel(text):
        raise lost_digits_error(text)
    return plain_text(float(text))


def is_rounded_by_excel(text: str) -> bool:
    """Whether text looks like 1.23457E+11, which is how Excel writes a long number."""
    return bool(_ROUNDED_BY_EXCEL.fullmatch(text))


def lost_digits_error(value: object) -> BadValue:
    return BadValue(
        f"{quote(value)} has been through a floating-point number, so as an id it may have lost digits; "
        "write ids as integers or text, or make the feature a number"
    )


def is_blank(text: str | None) -> bool:
    """Whether trimmed text means missing, as a number, a time or a map."""
    return text is None or text.lower() in _BLANKS


def number(value: object) -> float | None:
    """Parse one finite number. Returns None if it is missing. Accepts unambiguous decimal commas and digit groups."""
    if type(value) is float:
        result = value
    elif value is None:
        return None
    elif isinstance(value, str):
        result = float(value) if len(value) < 30 and PLAIN_NUMBER.fullmatch(value) else _number_from_text(value)
    elif isinstance(value, int):
        result = float(value if -(2**63) < value < 2**63 else str(value))
    else:
        raise BadValue(f"expected a number, got {_describe_type(value)}")
    if math.isfinite(result):
        return result
    if math.isinf(result):
        raise BadValue(f"{quote(value)} is not a finite number; write it as missing, or as a large number")
    return None


def read_numbers(chunk: Chunk, name: str) -> NDArray[np.float64]:
    """Parse a column as `number` would, with NaN for missing. Only cells that Polars cannot parse go through Python."""
    column = chunk.columns[name]
    if column.dtype != pl.String and not column.dtype.is_numeric():
        return chunk.floats(name, number)
    numbers = column.cast(pl.Float64, strict=False).to_numpy(writable=True)
    needs_slow_path = ~np.isfinite(numbers) & column.is_not_null().to_numpy()
    if needs_slow_path.any():
        slow_rows = chunk.select([name]).where(needs_slow_path)
        numbers[needs_slow_path] = slow_rows.floats(name, number)
        if has_decimal_commas(slow_rows.columns[name]):
            refuse_thousands_points(chunk, name)
    return numbers


def has_decimal_commas(column: pl.Series) -> bool:
    """Whether any cell shows that the column has decimal commas, or points between thousands."""
    return column.dtype == pl.String and bool(column.str.contains(_DECIMAL_COMMA).any())


def refuse_thousands_points(chunk: Chunk, name: str) -> None:
    """Raise BadColumn for a cell such as 1.234, in a column that is known to have decimal commas.

    Beside 2,5 it may mean 1234. A request or a record has no other cells to show that, and would be read as 1.234.
    """
    ambiguous = chunk.columns[name].str.contains(_AMBIGUOUS_POINT).arg_true()
    if len(ambiguous):
        row = ambiguous[0]
        raise BadColumn(chunk.location(row), name, _ambiguous_number_error(chunk.columns[name][row], "."))


def _ambiguous_number_error(text: str, mark: str) -> BadValue:
    return BadValue(
        f"{quote(text)} could be {text.replace(mark, '')} or {text.replace(mark, '.')}; "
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
    if _AMBIGUOUS_COMMA.fullmatch(text):
        raise _ambiguous_number_error(text, ",")
    if _GROUPED_WITH_POINT.fullmatch(text):
        return float(re.sub(r"[^0-9.-]", "", text))
    if _GROUPED_WITH_COMMA.fullmatch(text):
        text = re.sub(r"[^0-9,-]", "", text)
    if PLAIN_NUMBER.fullmatch(text := text.replace(",", ".")):
        return float(text)
    raise BadValue(f"{quote(value)} is not a number")


def mapping(value: object, key: TextRule = key_text) -> dict[str | None, Any]:
    """Parse a user x ad map, given as an object or as JSON text. Keys are normalized by `key`; nulls are dropped."""
    if isinstance(value, str):
        if is_blank(value.strip()):
            return {}
        value = parse_json(value)
        if not isinstance(value, dict):
            raise BadValue('expected a JSON object such as {"17": 3}')
    if isinstance(value, dict):
        return {key(name): item for name, item in value.items() if item is not None}
    if isinstance(value, list) or plain_text(value) is not None:
        raise BadValue(f'expected a JSON object such as {{"17": 3}}, got {_describe_type(value)}')
    return {}


def cell_text(value: object) -> str | None:
    """Return any value as text that means the same, for a column whose values differ in type."""
    if isinstance(value, list | dict):
        return msgspec.json.encode(value).decode()
    if isinstance(value, str) or (isinstance(value, float) and abs(value) >= _FLOAT64_EXACT_LIMIT):
        return str(value)
    return plain_text(value)


def parse_json(text: str) -> object:
    """Decode JSON, or return None if the text is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _describe_type(value: object) -> str:
    return "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else "a single value"
