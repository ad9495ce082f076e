"""A request's keys in a history table, which must equal those that `clickscore.history.events` gives a log's rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from clickscore.errors import TooLarge
from clickscore.history.layout import Keys, bucket_keys, combine_keys
from clickscore.history_schema import KeyColumn
from clickscore.schema import Schema
from clickscore.values.chunks import Indices
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import NO_HASH, Hashes, hash_members, value_hash
from clickscore.values.scalars import NULL_WORDS

ValuesOf = Callable[[str], Sequence[Any]]

MAX_KEYS = 200_000  # of a request; more allows longer lists in `by`, and lets one caller take more time and memory

_MISSING_KEYS = frozenset([None, *NULL_WORDS])
_HASH_BYTES = 8


def key_parsers(schema: Schema) -> dict[str, Callable[[Any], Any]]:
    """The parsers of the numbers and lists that history is counted by. A category's is that of any key.

    A number becomes a float, and a list the packed hashes of its distinct members.
    """
    parsers = {}
    for name in {column for source in schema.history_features.values() for column in source.by} - schema.keys:
        rule = CURRENT.rule(schema.features[name])
        parsers[name] = partial(_pack_members, rule) if schema.features[name].type == "list" else rule
    return parsers


def _pack_members(rule: Callable[[object], list[str]], value: object) -> bytes:
    return np.fromiter(dict.fromkeys(hash_members(value, rule)), np.uint64).tobytes()


def _hashes(key: KeyColumn, values: Sequence[Any]) -> Hashes:
    """Hash a column's parsed values. A list's members come end to end."""
    if key.is_list:
        return np.frombuffer(b"".join(values), np.uint64)
    if key.edges is not None:
        return bucket_keys(np.array(values, np.float64), key.edges)
    if _MISSING_KEYS.isdisjoint(values):
        return np.fromiter(map(xxh3_64_intdigest, map(str.encode, values)), np.uint64, len(values))
    return np.fromiter(map(value_hash, values), np.uint64, len(values))


def row_keys(keys: Sequence[KeyColumn], values_of: ValuesOf, num_rows: int) -> tuple[Keys, Indices | None]:
    """Return the rows' keys, and each key's row. That is None if each row has exactly one."""
    hashes = {key: _hashes(key, values_of(key.name)) for key in keys}
    rows = None
    if listed := next((key for key in keys if key.is_list), None):
        lengths = np.fromiter(map(len, values_of(listed.name)), np.intp) // _HASH_BYTES
        num_repeats = num_rows // len(lengths)  # of a context's list, once for each candidate
        if len(hashes[listed]) * num_repeats > MAX_KEYS:
            raise too_many_keys()
        rows = np.arange(num_rows).repeat(np.tile(lengths, num_repeats))
        members = np.tile(hashes[listed], num_repeats)
        hashes = {key: members if key is listed else column.take(rows, mode="clip") for key, column in hashes.items()}
    combined = combine_keys(list(hashes.values()))
    if combined.all():
        return combined, rows
    present = np.flatnonzero(combined != NO_HASH)
    return combined[present], present if rows is None else rows[present]


def too_many_keys() -> TooLarge:
    return TooLarge(f"the request's lists need over {MAX_KEYS:,} history keys; send fewer candidates, or shorter lists")
