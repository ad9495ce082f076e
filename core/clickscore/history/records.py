"""The records that a server reads: each key's history as of the log's end, as one JSON object.

A record holds its table's `count_fields` and `list_fields`. In a table with maps each field is an array, beside the
array `keys`. A key with nothing to count or list has no record. Counts are float32, as they are in training.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel, ValidationError

from clickscore.cpus import prefetch
from clickscore.history.as_of import AsOfIndex
from clickscore.history.events import keyed_events, slices
from clickscore.history.spool import Partitions
from clickscore.history_schema import HistoryTable

MAP_KEYS_FIELD = "keys"


class Marker(BaseModel):
    """What is stored about a table as a whole. A table without one was never loaded."""

    refreshed: float  # in seconds since the epoch, as the next is
    last_impression: float
    records: int
    may_be_empty: bool  # as in an entity's marker: having no record is no sign of loss
    token: str  # stands for the events that the records were computed from

    @classmethod
    def parse(cls, stored: bytes | None) -> Self | None:
        """Return a stored marker, or None if it is absent or not one."""
        try:
            return cls.model_validate_json(stored or b"")
        except ValidationError:
            return None


def compute_records(
    keys: Mapping[HistoryTable, pl.Series | None], batches: Iterable[pl.DataFrame], num_rows: int, end: int, work: Path
) -> Iterator[tuple[HistoryTable, pl.DataFrame]]:
    """Yield frames of `key` and `record` for a group of tables: for each one's `keys`, or with None for all.

    `batches` are of a log of `num_rows` events.
    """
    first, *others = keys
    given = [some for some in keys.values() if some is not None]
    wanted = pl.concat(given).unique() if len(given) == len(keys) else None
    keyed = (keyed_events(batch, first, wanted) for batch in prefetch(batches))
    if not (others or first.map_keys or first.lists):
        keyed = (_compact(events, first, end) for events in keyed)
    partitions = Partitions(prefetch(keyed), num_rows, work)

    def records() -> Iterator[tuple[HistoryTable, pl.DataFrame]]:
        for partition in partitions:
            for table, only in keys.items():
                events = partition if only is None else partition.filter(pl.col("key").is_in(only.implode()))
                yield table, _records(table, AsOfIndex(table, events), end)

    return prefetch(records())


def _compact(events: pl.DataFrame, table: HistoryTable, end: int) -> pl.DataFrame:
    """Merge the events that every count as of `end` takes alike, so that a popular key's become a few."""
    in_windows = [(pl.col("time") >= end - window).alias(str(window)) for window in table.windows_us if window]
    merged = events.group_by("key", "click", *in_windows).agg(pl.col("time").max(), pl.col("weight").sum())
    return merged.select(events.columns)


def _records(table: HistoryTable, index: AsOfIndex, end: int) -> pl.DataFrame:
    key_names = ["key", "map_key"] if table.map_keys else ["key"]
    distinct = index.events.select(key_names).with_row_index("index").unique(key_names)
    values = index.values(distinct["index"].to_numpy(), np.full(len(distinct), end))
    fields = {name: pl.Series(values[name]) for name in table.count_fields}
    for name, listed in zip(table.list_fields, table.lists, strict=True):
        fields[name] = slices(index.clicks[listed.of], values[f"{name} start"], values[f"{name} end"])
    sizes = [*map(pl.col, table.count_fields), *(pl.col(name).list.len() for name in table.list_fields)]
    entries = distinct.drop("index").with_columns(**fields).filter(pl.any_horizontal(size > 0 for size in sizes))
    entries = entries.sort(key_names)
    if table.map_keys:
        entries = entries.rename({"map_key": MAP_KEYS_FIELD}).group_by("key", maintain_order=True).all()
    return entries.select("key", record=pl.struct(pl.exclude("key")).struct.json_encode())
