"""Values as the 64-bit hashes of their canonical text, one at a time or a column at a time."""

import re
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from clickscore.values.chunks import Chunk, Indices
from clickscore.values.scalars import MAX_TEXT_LENGTH, NULL_WORDS, TextRule, canonical_text

Hashes = NDArray[np.uint64]
NO_HASH = 0  # stands for a missing value
NOT_FOUND = -1  # the index of something that was not found

# Matches all text that a rule may change, so any other can be hashed as it is. What is trimmed or composed is not
# printable ASCII, and a fraction has a point. The other cases are exponents, booleans, empty text and null words.
_MAY_CHANGE = r"[^!-~]|\.|^-?[0-9][eE][+-]|^(?i:true|false)?$|^(" + "|".join(map(re.escape, sorted(NULL_WORDS))) + ")$"


def text_hash(text: str) -> int:
    """Hash canonical text. Stored vocabularies hold these hashes, so the function can never change."""
    return xxh3_64_intdigest(text.encode())


def value_hash(value: object, rule: TextRule = canonical_text) -> int:
    """Hash the text that `rule` gives for a raw value. A missing value gives NO_HASH."""
    text = rule(value)
    return NO_HASH if text is None else xxh3_64_intdigest(text.encode())


def hash_members(value: object, rule: Callable[[object], list[str]]) -> list[int]:
    """Hash each member of a raw list. A null that was kept is NO_HASH, and so is an empty list's one member."""
    return [xxh3_64_intdigest(text.encode()) if text else NO_HASH for text in rule(value)] or [NO_HASH]


def hash_column(chunk: Chunk, name: str, rule: TextRule) -> tuple[Hashes, Indices]:
    """Return the hashes of a column's distinct values, and each row's index into them."""
    distinct, codes = chunk.distinct(name)
    texts = distinct.columns[name]
    hashes, is_plain = np.empty(len(distinct), np.uint64), np.zeros(len(distinct), bool)
    if texts.dtype == pl.String or texts.dtype.is_integer():  # most text is canonical already
        texts = texts.cast(pl.String)
        plain = (~texts.str.contains(_MAY_CHANGE) & (texts.str.len_bytes() <= MAX_TEXT_LENGTH)).fill_null(False)
        is_plain = plain.to_numpy()
        hashes[is_plain] = np.fromiter(map(xxh3_64_intdigest, texts.filter(plain).cast(pl.Binary).to_list()), np.uint64)
    hashes[~is_plain] = np.array(distinct.where(~is_plain).apply(name, partial(value_hash, rule=rule)), np.uint64)
    return hashes, codes


def read_hashes(chunk: Chunk, name: str, rule: TextRule) -> Hashes:
    """Return the hash of each row's value, with NO_HASH for missing."""
    hashes, codes = hash_column(chunk, name, rule)
    return hashes[codes]


def hash_lists(
    chunk: Chunk, name: str, rule: Callable[[object], list[str]]
) -> tuple[Hashes, NDArray[np.int64], Indices]:
    """Hash a column of lists.

    Returns the distinct lists' members end to end, those lists' lengths, and each row's index into those lists.
    """
    if (column := chunk.columns[name]).dtype == pl.List(pl.Categorical):  # only history has these, already parsed
        return (
            _hash_categories(column.explode(empty_as_null=True)),
            column.list.len().clip(1).to_numpy().astype(np.int64),
            np.arange(len(chunk)),
        )
    hashes = array("Q")  # 8 bytes a member, where Python's integers would take 40

    def add(value: object) -> int:
        members = hash_members(value, rule)
        hashes.extend(members)
        return len(members)

    lengths, codes = chunk.apply_distinct(name, add)
    return np.array(hashes, np.uint64), np.array(lengths, np.int64), codes


def _hash_categories(column: pl.Series) -> Hashes:
    """Hash a categorical column of canonical text. Its codes are small numbers, so an array finds the distinct ones."""
    codes = (column.to_physical() + 1).fill_null(0).to_numpy()
    row_of_code = np.full(int(codes.max(initial=0)) + 1, NOT_FOUND)
    row_of_code[codes] = np.arange(len(codes))
    used = 1 + np.flatnonzero(row_of_code[1:] != NOT_FOUND)
    hashes = np.full(len(row_of_code), NO_HASH, np.uint64)
    hashes[used] = np.fromiter(map(text_hash, column.gather(row_of_code[used]).to_list()), np.uint64)
    return hashes.take(codes)


def find_sorted(sorted_hashes: Hashes, queries: Hashes) -> NDArray[np.int64]:
    """Find each query's index in `sorted_hashes`, or NOT_FOUND if it is absent."""
    if not len(sorted_hashes):
        return np.full(len(queries), NOT_FOUND)
    order = np.argsort(queries)
    found = np.empty(len(queries), np.int64)
    found[order] = np.searchsorted(sorted_hashes[:-1], queries[order])  # in order, each search starts in the cache
    return np.where(sorted_hashes[found] == queries, found, NOT_FOUND)
