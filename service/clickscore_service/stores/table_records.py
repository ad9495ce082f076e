"""An entity's table as stored records: for each key, its latest row as one JSON object."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from clickscore.data.keys import KeyIndex, RepeatedKey
from clickscore.data.tables import TableFile
from clickscore.data.values import canonical_text
from clickscore.errors import InputError

_NAMES_A_TIME = re.compile(r"time|date|updated|modified|as_?of|valid_from|(^|_)(at|ts|dt|day)$", re.IGNORECASE)


class TableRecords:
    """Construction reads the whole table, and refuses it if any row is bad."""

    def __init__(self, files: Sequence[TableFile], key: str, time: str | None) -> None:
        self._files, self._key, self.time = files, key, time
        self.columns = [name for name in files[0].names.all if name.strip()]
        for file in files:
            for name in self.columns:
                file.require(name)
            for name in filter(str.strip, file.names.all):
                files[0].require(name)
        self._is_latest = KeyIndex(files, key, time).is_latest()
        self.count = int(self._is_latest.sum())

    @classmethod
    def with_any_time(cls, files: Sequence[TableFile], key: str) -> "TableRecords":
        """Keys may repeat if exactly one column is named as a time and tells their rows apart."""
        try:
            return cls(files, key, None)
        except RepeatedKey as repeat:
            histories = []
            for name in filter(_NAMES_A_TIME.search, files[0].names.all):
                try:
                    histories.append(cls(files, key, name))
                except InputError:
                    continue
            if len(histories) != 1:
                raise InputError(f"{repeat} with --time") from None
            return histories[0]

    def batches(self) -> Iterator[dict[str, str]]:
        start = 0
        for file in self._files:
            for whole in file.chunks(dict.fromkeys([*self.columns, self._key])):
                chunk = whole.where(self._is_latest[start : start + len(whole)])
                start += len(whole)
                keys, codes = chunk.convert(self._key, canonical_text)
                cells = pl.DataFrame({name: _without_empty_text(chunk.columns[name]) for name in self.columns})
                records = cells.to_struct().struct.json_encode().to_list()
                yield {str(keys[code]): record for code, record in zip(codes.tolist(), records, strict=True)}


def _without_empty_text(column: pl.Series) -> pl.Series:
    return column.replace("", None) if column.dtype == pl.String else column
