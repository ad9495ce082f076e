"""Look a group of rows up in a history table: from their columns to keys, and from records to features."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from clickscore.errors import TooLarge
from clickscore.history.layout import Keys, bucket_keys, combine_keys
from clickscore.history_schema import KeyColumn
from clickscore.schema import Schema
from clickscore.values.chunks import Indices
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import NO_HASH, Hashes, hash_members, value_hash
from clickscore.values.scalars import NULL_WORDS
from clickscore_service.features.history_records import HistoryRecordEncoder
from clickscore_service.features.record_encoder import EncodedRecord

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


def _row_keys(keys: Sequence[KeyColumn], values_of: ValuesOf, num_rows: int) -> tuple[Keys, Indices | None]:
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


class HistoryLookup:
    """Some rows' look-up in one table. Fetch the records of `record_keys`, and pass them to `features`.

    `values_of` gives a column's parsed values: one for each row, or only one if the column is the context's.
    """

    def __init__(self, encoder: HistoryRecordEncoder, values_of: ValuesOf, num_rows: int) -> None:
        self._encoder, self._num_rows = encoder, num_rows
        table = encoder.table
        self._keys, self._rows = _row_keys(table.map_keys or table.record_keys, values_of, num_rows)
        record_keys = _row_keys(table.record_keys, values_of, 1)[0] if table.map_keys else self._keys
        self.record_keys: list[int] = record_keys.tolist()
        self.num_keys = len(self._keys)

    def features(self, records: Sequence[EncodedRecord]) -> dict[str, Any]:
        """Return the table's features for the rows: an array for a number, with NaN for missing, and packed lists."""
        encoder, rows = self._encoder, self._rows
        counts = self._counts(records).astype(np.float64)
        if rows is not None:  # sum over each row's keys
            by_key, counts = counts, np.full((len(counts), self._num_rows), np.nan)
            counts[:, rows] = 0
            np.add.at(counts.T, rows, by_key.T)
        features: dict[str, Any] = {name: encoder.layout.number(name, counts) for name in encoder.number_features}
        for index, name in enumerate(encoder.list_features, 2):
            lists = list(map(itemgetter(index), records))
            if rows is not None:
                by_row = dict(zip(rows.tolist(), lists, strict=True))
                lists = list(map(by_row.get, range(self._num_rows), repeat(encoder.blank(None)[index])))
            features[name] = lists
        return features

    def _counts(self, records: Sequence[EncodedRecord]) -> NDArray[np.float32]:
        """Each key's counts, (fields, keys)."""
        table = self._encoder.table
        if not table.map_keys:
            packed = b"".join(map(itemgetter(1), records))
            return np.frombuffer(packed, np.float32).reshape(len(records), self._encoder.num_counts).T
        _, map_keys, counts = records[0] if records else self._encoder.blank(None)
        places = map_keys.searchsorted(self._keys)
        if len(map_keys):
            places[map_keys.take(places, mode="clip") != self._keys] = len(map_keys)
        found: NDArray[np.float32] = counts.take(places, axis=1)
        return found
