"""Read a log as events: frames with only what history is computed from.

An event has `time`, `weight` and `click`; a column `key NAME` for each column of any `by`, with its values' hashes; and
a column `of NAME` for each column that is listed, with its text where the row was clicked. An event of weight 0 counts
for nothing, and is there to be given values.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore.history.layout import HistoryLayout, bucket_keys, combine_keys
from clickscore.history_schema import HistoryTable, KeyColumn
from clickscore.tables.joins import Joiner, in_some_file
from clickscore.tables.labels import read_clicks, read_weights
from clickscore.tables.reader import TableFile, TableSource
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import NO_HASH, hash_lists, read_hashes
from clickscore.values.scalars import canonical_text, read_numbers
from clickscore.values.times import NO_TIME, SECOND, Times, read_times, to_datetime

# Weights are whole numbers of millionths, so that a sum is exact in any order, and the same in training and serving.
WEIGHT_UNIT = 1_000_000
MAX_WEIGHT_SUM = 2**62

# Rows are taken for a wrong clock's if they are in the future, under this share of the log, and after a gap this long.
# A log in local time has no such gap. A longer one lets stray rows empty short windows; a shorter refuses sparse logs.
_MAX_FUTURE_SHARE, _MAX_FUTURE_GAP_SECONDS = 0.01, 600


class EventReader:
    """Reads files as events. Construction loads the columns that it needs from the entity `tables`."""

    def __init__(
        self, layout: HistoryLayout, files: Sequence[TableFile], tables: Mapping[str, TableSource], is_log: bool = True
    ) -> None:
        schema = layout.schema
        assert schema.time
        self._layout, self._time, self._time_format = layout, schema.time, schema.time_format
        columns = [*layout.key_columns, *(layout.listed_columns if is_log else ())]
        optional = list(filter(schema.is_optional, columns))
        may_be_absent = in_some_file(files, optional) if is_log else optional
        self._joiner = Joiner(schema, files, tables, columns, may_be_absent, needs_time=is_log)
        self._seen_labels: set[float] = set()

    def impressions(self, file: TableFile, data: DataConfig) -> Iterator[pl.DataFrame]:
        """Read a file of the log. Non-clicks that were sampled down weigh as much as all that they stand for."""
        for chunk in self._joiner.chunks(file, filter(None, [data.label, self._time, data.weight])):
            clicks = read_clicks(chunk, data.label, self._seen_labels)
            weights = read_weights(chunk, data.weight) * np.where(clicks, WEIGHT_UNIT, WEIGHT_UNIT / data.negative_rate)
            times = read_times(chunk, self._time, self._time_format)
            yield self._events(chunk, times, np.minimum(weights.round(), MAX_WEIGHT_SUM).astype(np.int64), clicks)

    def queries(self, file: TableFile, default_time: int) -> Iterator[pl.DataFrame]:
        """Read rows to score, as events of no weight. A row with no time gets `default_time`."""
        has_time = file.find(self._time) is not None
        for chunk in self._joiner.chunks(file, [self._time] if has_time else []):
            times = np.full(len(chunk), NO_TIME)
            if has_time:
                times = read_times(chunk, self._time, self._time_format, required=False)
            weights = np.zeros(len(chunk), np.int64)
            yield self._events(chunk, np.where(times == NO_TIME, default_time, times), weights, weights.astype(bool))

    def _events(
        self, chunk: Chunk, times: Times, weights: NDArray[np.int64], clicks: NDArray[np.bool_]
    ) -> pl.DataFrame:
        chunk = self._joiner.join(chunk)
        columns = {"time": pl.Series(times), "weight": pl.Series(weights), "click": pl.Series(clicks)}
        for name, key in self._layout.key_columns.items():
            columns[f"key {name}"] = self._hashes(chunk, key)
        for name in self._layout.listed_columns:
            texts, indices = list[str | None](), np.full(len(chunk), -1)
            if clicks.any():
                texts, indices[clicks] = chunk.select([name]).where(clicks).apply_distinct(name, canonical_text)
            columns[f"of {name}"] = pl.Series([*texts, None], dtype=pl.Categorical).gather(indices)
        return pl.DataFrame(columns)

    def _hashes(self, chunk: Chunk, key: KeyColumn) -> pl.Series:
        """Hash a column of `by`. A list gives a list of its distinct members' hashes."""
        if key.is_list:
            members, lengths, codes = hash_lists(chunk, key.name, CURRENT.rule(self._layout.schema.features[key.name]))
            ends = lengths.cumsum()
            return slices(pl.Series(members), ends - lengths, ends).list.unique(maintain_order=True).gather(codes)
        if key.edges is not None:
            return pl.Series(bucket_keys(read_numbers(chunk, key.name), key.edges))
        return pl.Series(read_hashes(chunk, key.name, canonical_text))


def slices(values: pl.Series, starts: Indices, ends: Indices) -> pl.Series:
    """Make a column of lists, each `values[start:end]`."""
    bounds = pl.DataFrame({"start": starts, "end": ends})
    return bounds.select(pl.lit(values.implode()).list.gather(pl.int_ranges("start", "end"))).to_series()


def event_columns(*tables: HistoryTable) -> list[str]:
    """Name the columns of events that some tables are computed from."""
    listed = {f"of {listed.of}" for table in tables for listed in table.lists}
    hashed = {f"key {key.name}" for table in tables for key in table.record_keys + table.map_keys}
    return ["time", "weight", "click", *sorted(listed | hashed)]


def keyed_events(events: pl.DataFrame, table: HistoryTable, only: pl.Series | None = None) -> pl.DataFrame:
    """Return the events that have a record's key in a table, or `only` those with these keys, with that as `key`."""
    return with_key(events, "key", table.record_keys, only)


def with_key(events: pl.DataFrame, name: str, keys: Sequence[KeyColumn], only: pl.Series | None = None) -> pl.DataFrame:
    """Replace some columns' hashes by their one key, and drop the events that lack it.

    An event with a list among them comes once for each member.
    """
    hashed = [f"key {key.name}" for key in keys]
    for column, key in zip(hashed, keys, strict=True):
        if key.is_list:
            events = events.explode(column, empty_as_null=False)
    combined = pl.Series(name, combine_keys([events[column].to_numpy() for column in hashed]))
    is_wanted = combined != NO_HASH if only is None else combined.is_in(only.implode())
    events = events.drop(hashed).with_columns(combined)
    return events if is_wanted.all() else events.filter(is_wanted)


def end_of_log(batches: Iterable[pl.DataFrame], num_rows: int) -> int:
    """Return the time just after the last event, as of which a refresh counts. `batches` must have the latest events.

    Windows count back from there, so a few rows from a wrong clock would empty them all. Those are refused.
    """
    if not num_rows:
        raise InputError("the log has no rows to compute history from")
    now = round(time.time() * SECOND)
    last, num_future, future = NO_TIME, 0, [np.array([now])]
    for times in (batch["time"].to_numpy() for batch in batches):
        last = int(times.max(initial=last))
        num_future += int((times > now).sum())
        future = [*future, times[times > now]] if num_future < _MAX_FUTURE_SHARE * num_rows else [np.array([now])]
    if np.diff(np.sort(np.concatenate(future))).max(initial=0) > _MAX_FUTURE_GAP_SECONDS * SECOND:
        raise InputError(
            f"{num_future:,} of the log's rows are in the future, up to {to_datetime(last):%Y-%m-%d %H:%M} UTC, "
            "and history counts back from the last; correct their times, or delete them"
        )
    return last + 1
