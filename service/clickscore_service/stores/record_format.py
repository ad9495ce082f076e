"""What a stored record is: one JSON object, of limited size."""

import re
from typing import Any

import msgspec

MAX_RECORD_BYTES = 256 * 2**10  # more allows larger maps; a record is encoded in one turn of the event loop

_decode = msgspec.json.Decoder(dict).decode
_decode_any_float = msgspec.json.Decoder(dict, float_hook=float).decode  # slower; reads 1e999 as infinite
_TEXT = rb'"[^"\\]*(?:\\.[^"\\]*)*"?'
_UP_TO_CONSTANT = re.compile(rb'((?:%b|[^"NI-]+|(?!NaN|-?Infinity)[NI-])*)(NaN|-?Infinity|)' % _TEXT)
_AS_JSON = {b"NaN": b"null", b"Infinity": b"1e999", b"-Infinity": b"-1e999", b"": b""}
_NOT_AN_OBJECT = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


def cells_of(stored: bytes) -> dict[str, Any] | None:
    """None unless the stored value is a record. It may hold NaN and Infinity, as Python's `json` writes them."""
    if len(stored) > MAX_RECORD_BYTES:
        return None
    try:
        return _decode(stored)
    except _NOT_AN_OBJECT:
        if b"NaN" in stored or b"Infinity" in stored:
            stored = _UP_TO_CONSTANT.sub(lambda part: part[1] + _AS_JSON[part[2]], stored)
    try:
        return _decode_any_float(stored)
    except _NOT_AN_OBJECT:
        return None
