"""Values as the hashes of their canonical text, one at a time or a column at a time."""

from itertools import chain

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from clickscore.data.chunks import Chunk, Indices
from clickscore.data.values import MAX_TEXT_LENGTH, canonical_text, members
from clickscore.schema import Feature

Hashes = NDArray[np.uint64]
NO_HASH = 0  # stands for a missing value
NO_ROW = -1

# `canonical_text` changes nothing else: what it trims is not printable ASCII, a fraction has a point.
_MAY_CHANGE = r"[^!-~]|\.|^(?i:true|false)?$"


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def value_hash(value: object) -> int:
    text = canonical_text(value)
    return NO_HASH if text is None else xxh3_64_intdigest(text.encode())


def hash_members(value: object, feature: Feature) -> list[int]:
    """An empty list has one member, which is missing."""
    return list(map(text_hash, members(value, feature.separator, feature.max_length))) or [NO_HASH]


def hash_column(chunk: Chunk, name: str) -> tuple[Hashes, Indices]:
    """The hashes of a column's distinct values, and each row's index into them."""
    distinct, codes = chunk.distinct(name)
    texts = distinct.columns[name]
    hashes, is_plain = np.empty(len(distinct), np.uint64), np.zeros(len(distinct), bool)
    if texts.dtype == pl.String or texts.dtype.is_integer():  # most text is canonical already
        texts = texts.cast(pl.String)
        plain = (~texts.str.contains(_MAY_CHANGE) & (texts.str.len_bytes() <= MAX_TEXT_LENGTH)).fill_null(False)
        is_plain = plain.to_numpy()
        hashes[is_plain] = np.fromiter(map(xxh3_64_intdigest, texts.filter(plain).cast(pl.Binary).to_list()), np.uint64)
    hashes[~is_plain] = np.array(distinct.where(~is_plain).each(name, value_hash), np.uint64)
    return hashes, codes


def read_hashes(chunk: Chunk, name: str) -> Hashes:
    hashes, codes = hash_column(chunk, name)
    return hashes[codes]


def hash_lists(chunk: Chunk, name: str, feature: Feature) -> tuple[Hashes, NDArray[np.int64], Indices]:
    """The distinct lists' members end to end, those lists' lengths, and each row's index into them."""
    lists, codes = chunk.convert(name, lambda value: hash_members(value, feature))
    return np.fromiter(chain.from_iterable(lists), np.uint64), np.fromiter(map(len, lists), np.int64), codes


def positions(ordered: Hashes, wanted: Hashes) -> NDArray[np.int64]:
    """Where each wanted hash stands in a sorted array, or NO_ROW."""
    if not len(ordered):
        return np.full(len(wanted), NO_ROW)
    order, found = np.argsort(wanted), np.empty(len(wanted), np.int64)
    found[order] = np.searchsorted(ordered[:-1], wanted[order])  # in order, each search starts in the cache
    return np.where(ordered[found] == wanted, found, NO_ROW)
