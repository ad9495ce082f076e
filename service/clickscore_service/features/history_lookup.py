"""Look a group of rows up in a history table: from their columns to keys, and from records to features."""

from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.values.chunks import Indices
from clickscore_service.features.history_keys import ValuesOf, row_keys
from clickscore_service.features.history_records import HistoryRecordEncoder
from clickscore_service.features.record_encoder import EncodedRecord


class HistoryLookup:
    """Some rows' look-up in one table. Set `records` to those of `record_keys`, and then call `features`.

    `values_of` gives a column's parsed values: one for each row, or only one if the column is the context's.
    """

    __slots__ = ("_num_rows", "_rows", "encoder", "record_keys", "records")

    def __init__(self, encoder: HistoryRecordEncoder, values_of: ValuesOf, num_rows: int) -> None:
        self.encoder, self._num_rows = encoder, num_rows
        keys, self._rows = row_keys(encoder.table.record_keys, values_of, 1 if encoder.table.map_keys else num_rows)
        self.record_keys: list[int] = keys.tolist()
        self.records: Sequence[EncodedRecord] = ()

    def features(self, values_of: ValuesOf) -> dict[str, Any]:
        """Return the table's features for the rows: an array for a number, with NaN for missing, and packed lists."""
        encoder = self.encoder
        by_key, rows = self._map_counts(values_of) if encoder.table.map_keys else self._record_counts()
        counts = by_key.astype(np.float64)
        if rows is not None:  # sum over each row's keys
            counts = np.full((len(counts), self._num_rows), np.nan)
            counts[:, rows] = 0
            np.add.at(counts.T, rows, by_key.T)
        features: dict[str, Any] = {name: encoder.layout.number(name, counts) for name in encoder.number_features}
        for index, name in enumerate(encoder.list_features, 2):
            features[name] = self.by_row(list(map(itemgetter(index), self.records)), encoder.blank(None)[index])
        return features

    def by_row(self, values: list[Any], default: Any) -> list[Any]:
        """Give each row its record's item of `values`, or `default` if it has no key. For tables with lists."""
        if self._rows is None:
            return values
        by_row = dict(zip(self._rows.tolist(), values, strict=True))
        return list(map(by_row.get, range(self._num_rows), repeat(default)))

    def _record_counts(self) -> tuple[NDArray[np.float32], Indices | None]:
        """Each key's counts, (fields, keys), and each key's row as `row_keys` gives it."""
        packed = b"".join(map(itemgetter(1), self.records))
        return np.ndarray((len(self.records), self.encoder.num_counts), np.float32, packed).T, self._rows

    def _map_counts(self, values_of: ValuesOf) -> tuple[NDArray[np.float32], Indices | None]:
        """The same from the one record's map. Its keys are found only now, so they need not hold up its read."""
        keys, rows = row_keys(self.encoder.table.map_keys, values_of, self._num_rows)
        _, map_keys, counts = self.records[0] if self.records else self.encoder.blank(None)
        places = map_keys.searchsorted(keys)
        if len(map_keys):
            places[map_keys.take(places, mode="clip") != keys] = len(map_keys)
        return counts.take(places, axis=1), rows
