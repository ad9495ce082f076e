"""Decode a history table's stored records, which `clickscore.history.records` describes."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from clickscore.errors import InputError
from clickscore.history.layout import HistoryLayout
from clickscore.history.records import MAP_KEYS_FIELD
from clickscore.history_schema import HistoryTable
from clickscore_service.features.record_encoder import EncodedRecord, RecordProblem

_INVALID = RecordProblem("invalid")


class HistoryRecordEncoder:
    """Encodes one table's records. A key with no record has no impressions, which is no problem.

    A record becomes (problem, its counts as float32 bytes, *the packed ids of each of `list_features`). A map becomes
    (problem, its ascending keys, its (fields, keys + 1) counts), where the last column is for any other key. Counts are
    NaN where they are unknown, so that the features are missing.
    """

    def __init__(
        self, layout: HistoryLayout, table: HistoryTable, encoders: Mapping[str, Callable[[Any], Any]]
    ) -> None:
        self.layout, self.table = layout, table
        self._is_map, self.num_counts = bool(table.map_keys), len(table.count_fields)
        names = layout.features_by_table[table]
        self.list_features = [name for name in names if layout.history.features[name].of]
        self.number_features = [name for name in names if name not in self.list_features]
        self._lists = [(self.num_counts + layout.list_index(name), encoders[name]) for name in self.list_features]
        fields: list[tuple[str, Any]] = [(name, list[float] if self._is_map else float) for name in table.count_fields]
        fields += [(MAP_KEYS_FIELD, list[int])] if self._is_map else [(name, list) for name in table.list_fields]
        self._decode = msgspec.json.Decoder(msgspec.defstruct("Record", fields)).decode
        self._empty, self._blank = self._constant(0), self._constant(np.nan)

    def _constant(self, count: float) -> EncodedRecord:
        counts = np.full((self.num_counts, 1), count, np.float32)
        if self._is_map:
            return None, np.empty(0, np.int64), counts
        return None, counts.tobytes(), *(encode(None) for _, encode in self._lists)

    def blank(self, key: str | None) -> EncodedRecord:
        """A record with every value missing and no problem, for a degraded request."""
        return self._blank

    def encode(self, key: str, stored: bytes | None) -> EncodedRecord:
        """Encode what the store holds under `key`, which is None if it holds nothing."""
        if stored is None:
            return self._empty
        try:
            values = msgspec.structs.astuple(self._decode(stored))
            if not self._is_map:
                counts = np.array(values[: self.num_counts], np.float32)
                return None, counts.tobytes(), *(encode(values[index]) for index, encode in self._lists)
            counts = np.zeros((self.num_counts, len(values[-1]) + 1), np.float32)
            counts[:, :-1] = values[:-1]
            return None, np.array(values[-1], np.int64), counts
        except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError, InputError):
            return _INVALID, *self._blank[1:]
