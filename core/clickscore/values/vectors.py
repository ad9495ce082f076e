"""Parse vectors: a fixed number of finite floats, as an array or as text in any form that a list may have."""

import re
from array import array
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import BadValue, quote
from clickscore.schema import Feature
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.lists import split_list
from clickscore.values.scalars import is_blank, number, parse_json

Floats32 = NDArray[np.float32]

_SEPARATORS = "|^;,"  # tried in this order, and then white space; a comma is last, since it may be a decimal mark
_PLAIN = re.compile(r"\[([-+0-9.eE\s|^;,]*+)\]|([^\[\](){}]*+)")  # needs none of the slow rules for printed lists


def vector(value: object, feature: Feature) -> Floats32 | None:
    """Parse one vector of the feature's size. Returns None if it is missing or empty.

    Bytes are a vector that `pack_vectors` has parsed already.
    """
    if type(value) is bytes:
        return np.frombuffer(value, np.float32)
    items = vector_items(value, feature.separator)
    if not items:
        return None
    if len(items) != feature.size:
        raise BadValue(f"expected a vector of {feature.size:,} numbers, got {len(items):,}")
    try:
        floats = np.frombuffer(array("f", items), np.float32)
    except (TypeError, OverflowError):  # some are text, null or nested
        amounts = [np.nan if amount is None else amount for amount in map(number, items)]
        floats = np.frombuffer(array("f", amounts), np.float32)
    if not (is_finite := np.isfinite(floats)).all():
        index = int(is_finite.argmin())
        raise BadValue(
            f"a vector's numbers must be finite as float32, and the one at index {index} is {quote(items[index])}; "
            "if the vector is unknown, write it as missing"
        )
    return floats


def vector_items(value: object, separator: str = ",") -> list[Any]:
    """Split a raw vector into its raw numbers. A missing vector has none."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [] if number(value) is None else [value]
    text = value.strip()
    if is_blank(text):
        return []
    if text[0] == "[" and isinstance(parsed := parse_json(text), list):
        return parsed
    if separator == "," or separator not in text:
        separator = next((mark for mark in _SEPARATORS if mark in text), " ")
    if plain := _PLAIN.fullmatch(text):
        return (plain[1] or plain[2] or "").split(separator if separator.strip() else None)
    try:
        return split_list(text, separator)
    except BadValue:
        raise BadValue(f"{quote(text)} is not one whole, flat vector; write it as a JSON array of numbers") from None


def read_vectors(chunk: Chunk, name: str, feature: Feature) -> tuple[Floats32, Indices]:
    """Parse a column as `vector` would. Returns its distinct vectors as a matrix, and each row's index into that.

    A missing vector is a row of NaN.
    """
    distinct, codes = chunk.distinct(name)
    column, size = distinct.columns[name], feature.size or 0
    matrix = np.full((len(column), size), np.nan, np.float32)
    is_parsed = column.is_null().to_numpy()
    if isinstance(column.dtype, pl.List) and column.dtype.inner.is_numeric():
        fits = (column.list.len() == size).fill_null(False)
        if fits.any():
            floats = column.filter(fits).explode().cast(pl.Float32).to_numpy().reshape(-1, size)
            matrix[fits.to_numpy()] = floats
        is_parsed = is_parsed | np.isfinite(matrix).all(axis=1)
    parsed = distinct.where(~is_parsed).apply(name, partial(vector, feature=feature))
    for index, row in zip(np.flatnonzero(~is_parsed), parsed, strict=True):
        if row is not None:
            matrix[index] = row
    return matrix, codes


def is_given(matrix: Floats32) -> NDArray[np.bool_]:
    """Whether each row of `read_vectors`' matrix is a vector, and not missing."""
    return ~np.isnan(matrix[:, 0])


def pack_vectors(chunk: Chunk, name: str, feature: Feature) -> pl.Series:
    """Parse a column into each vector's bytes. Rows that are gathered from it share those, and need no parsing."""
    matrix, codes = read_vectors(chunk, name, feature)
    packed = [row.tobytes() if given else None for row, given in zip(matrix, is_given(matrix), strict=True)]
    return pl.Series(packed, dtype=pl.Binary).gather(codes)
