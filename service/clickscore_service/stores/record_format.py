"""What a stored record is: one JSON object, of limited size."""

import re
from typing import Any

import msgspec

# More allows larger maps, and holds the event loop for longer, since a record is encoded without yielding.
MAX_RECORD_BYTES = 256 * 2**10

_decode = msgspec.json.Decoder(dict).decode
_decode_any_float = msgspec.json.Decoder(dict, float_hook=float).decode  # slower; reads 1e999 as infinite
_JSON_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"?'
# Everything up to the next NaN or Infinity outside a string, and then that constant, or nothing at the end.
_UP_TO_CONSTANT = re.compile(rb'((?:%b|[^"NI-]+|(?!NaN|-?Infinity)[NI-])*)(NaN|-?Infinity|)' % _JSON_STRING)
_CONSTANT_AS_JSON = {b"NaN": b"null", b"Infinity": b"1e999", b"-Infinity": b"-1e999", b"": b""}
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


def parse_record(stored: bytes) -> dict[str, Any] | None:
    """Return a stored record's values by column, or None unless it is a JSON object within the size limit.

    It may hold NaN and Infinity, as Python's `json` writes them; NaN is read as null. Only a record that the strict
    decoder refuses pays for that.
    """
    if len(stored) > MAX_RECORD_BYTES:
        return None
    try:
        return _decode(stored)
    except _DECODE_ERRORS:
        if b"NaN" in stored or b"Infinity" in stored:
            stored = _UP_TO_CONSTANT.sub(lambda match: match[1] + _CONSTANT_AS_JSON[match[2]], stored)
    try:
        return _decode_any_float(stored)
    except _DECODE_ERRORS:
        return None
