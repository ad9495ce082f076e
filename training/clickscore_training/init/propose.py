"""Fills a draft from samples of a log and its tables: the log's time, the entities, and a line for every column."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.schema import Side
from clickscore.storage import is_remote
from clickscore.tables.labels import read_clicks
from clickscore.tables.reader import TableFile
from clickscore.values.hashing import text_hash
from clickscore.values.names import NameIndex
from clickscore.values.scalars import number
from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile
from clickscore_training.init.conversion import likely_conversion
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.joins import Join, TableProfile, find_join
from clickscore_training.init.label_leakage import why_it_leaks
from clickscore_training.init.samples import or_none, sample_table

# Distinct values in a column of ad positions. More allows longer feeds, and takes more ranks of other kinds for one.
_MAX_POSITIONS = 200
# Distinct values up to which a table's column of times is still proposed. More keeps finer dates, whose future
# values the model will not know, and fewer drops useful cohorts.
_MAX_DATES = 100
# The share of a map's keys that must be values of a column, for the map to be looked up by it. More misses maps that
# mostly hold retired ads, and less pairs a map with a column that shares some codes by chance.
_MIN_MAP_KEY_SHARE = 0.5

_IF_KNOWN = "enable it if it is known before the ad is shown"


def propose_features(
    draft: Draft,
    files: list[TableFile],
    tables: Mapping[str, str],
    out: Path,
    stated_time: str | None,
    time_format: str | None,
    table_columns: Mapping[str, list[str]],
) -> None:
    """Fill a draft that has only its log and label. `files` are the log's, and the draft will be saved as `out`."""
    label = files[0].require(draft.data["label"])
    time = stated_time and files[0].require(stated_time)
    sample = sample_table(files)
    draft.num_log_rows = sample.num_table_rows
    clicks = read_clicks(sample.chunk, label, set())
    if clicks.all() or not clicks.any():
        raise InputError(f"'{label}' has one class only: {clicks.sum():,} clicks in {len(clicks):,} rows")
    columns = {
        name.strip(): ColumnProfile(sample, name, time_format if name == time else None)
        for name in sample.chunk.columns
        if name != label
    }
    times = [name for name, column in columns.items() if column.can_be_row_time]
    time = (time or "").strip() or max(times, key=lambda name: _rank_as_log_time(columns[name]), default=None)
    if time:
        draft.data |= {"time": time} | ({"time_format": time_format} if time_format else {})
    draft.conversion = likely_conversion(sample.chunk, clicks)
    key_sides, joined_columns = _propose_tables(draft, columns, tables, out, table_columns)
    for name, column in columns.items():
        if name in key_sides:
            draft.lines.insert(0, DraftLine(name, key_sides[name], {"type": "category"}))
        else:
            draft.lines.append(_propose_log_column(name, column, clicks, has_tables=bool(tables)))
    draft.lines += [DraftLine(name, "candidate", {"type": "category"}, why) for name, why in sample.unreadable.items()]
    _propose_maps(draft, columns | joined_columns)


def _rank_as_log_time(column: ColumnProfile) -> tuple[bool, bool, int]:
    """A sort key that is highest for the column most likely to be the impression's time.

    A user's sign-up date is not it, however fine. Otherwise a log is most often in the order of its time.
    """
    is_another_time = hints.suggests(column.name, hints.OF_A_PERSON | hints.OUTCOME)
    return not is_another_time, column.is_ascending, column.num_distinct


def _propose_log_column(name: str, column: ColumnProfile, clicks: NDArray[np.bool_], has_tables: bool) -> DraftLine:
    """The line for a column of the log that is not a key.

    Where there are tables, it is at best undecided: the log's other columns may describe what followed the impression.
    """
    is_context = hints.suggests(name, hints.CONTEXT) and not hints.suggests(name, hints.CANDIDATE)
    side: Side = "context" if is_context or column.map_entries else "candidate"
    if column.is_time:
        why = why_it_leaks(column, clicks)
        usual = "a time: enable it for hour of day and weekday"
        return DraftLine(name, "context", {"type": "timestamp", "zone": "UTC"}, why or usual, is_undecided=not why)
    if pattern := column.likely_time_format():
        why = f"may be a time; if so, add --time {shlex.quote(name)} --time-format {pattern}"
        return DraftLine(name, "context", {"type": "timestamp", "format": pattern}, why, is_undecided=True)
    if why := column.why_useless() or why_it_leaks(column, clicks):
        return DraftLine(name, side, column.feature, why)
    if (
        hints.suggests(name, hints.POSITION)
        and column.num_distinct <= _MAX_POSITIONS
        and column.feature["type"] in ("category", "number")
    ):
        why = "looks like the ad's position, which is not known when it is scored"
        return DraftLine(name, "bias", {"type": "category", "default": column.first_position()}, why)
    return DraftLine(name, side, column.feature, _IF_KNOWN if has_tables else None, is_undecided=has_tables)


def _propose_maps(draft: Draft, columns: Mapping[str, ColumnProfile]) -> None:
    """Turn each map in the context whose keys are a candidate column's values into an undecided user x ad feature."""
    ad_columns = [line.name for line in draft.enabled("candidate") if line.feature["type"] == "category"]
    if not ad_columns:
        return
    for line in draft.lines:
        if line.side == "context" and line.name in columns and (entries := columns[line.name].map_entries):
            hashes = np.array([text_hash(key or "") for key in entries], np.uint64)
            shares = {name: np.isin(hashes, columns[name].hashes).mean() for name in ad_columns}
            key_column = max(shares, key=lambda name: shares[name])
            if shares[key_column] > _MIN_MAP_KEY_SHARE:
                is_numeric = None not in map(or_none(number), entries.values())
                settings = {"type": "number", "default": 0} if is_numeric else {"type": "category"}
                line.feature = settings | {"from": line.name, "at": key_column}
                line.name = f"{line.name.replace('.', '_')}_value"
                line.side = "candidate"
                line.why_left_out = _IF_KNOWN
                line.is_undecided = True


def _propose_tables(
    draft: Draft,
    log_columns: Mapping[str, ColumnProfile],
    paths: Mapping[str, str],
    out: Path,
    table_columns: Mapping[str, list[str]],
) -> tuple[dict[str, Side], dict[str, ColumnProfile]]:
    """Add an entity for each table, and a line for each of its columns.

    Returns the side of each key column in the log, and the tables' columns as ENTITY.COLUMN.
    """
    tables = [
        TableProfile(entity, path, list(log_columns), table_columns.get(entity)) for entity, path in paths.items()
    ]
    joins = _find_joins(tables, log_columns, log_has_time="time" in draft.data)
    entities_by_key: dict[str, list[str]] = {}
    for entity, join in joins.items():
        if join.key in log_columns:
            entities_by_key.setdefault(join.key, []).append(entity)
    sides = _key_sides(entities_by_key, log_columns)
    for table in tables:
        join = joins[table.entity]
        if join.key in log_columns:
            side, key_name = sides[join.key], join.key
        else:  # it joins through another entity, and is on that one's side
            parent, _, key_name = join.key.partition(".")
            side = sides[joins[parent].key]
        is_renamed = NameIndex([join.table_key]).find(key_name) is None
        settings = {
            "key": join.key,
            "table": relative_path(paths[table.entity], out),
            "columns": table_columns.get(table.entity),
            "time": join.time,
            "table_key": join.table_key if is_renamed else None,
        }
        draft.entities[table.entity] = {setting: value for setting, value in settings.items() if value}
        draft.lines += _propose_table_columns(table, join, side)
    return sides, {f"{table.entity}.{name}": column for table in tables for name, column in table.columns.items()}


def _find_joins(
    tables: list[TableProfile], log_columns: Mapping[str, ColumnProfile], log_has_time: bool
) -> dict[str, Join]:
    """Each entity's join. Tables that seem to join the log itself go first, so that others can join through them."""
    log_names = NameIndex(log_columns)
    direct = [table for table in tables if any(log_names.find(name) for name in [*table.columns, f"{table.entity}_id"])]
    joins: dict[str, Join] = {}
    for table in sorted(tables, key=lambda table: table not in direct):
        parents = [other for other in tables if other.entity in joins and joins[other.entity].key in log_columns]
        parent_columns = {
            f"{parent.entity}.{name}": column for parent in parents for name, column in parent.columns.items()
        }
        joins[table.entity] = find_join(table, log_columns, parent_columns, log_has_time)
    return joins


def _propose_table_columns(table: TableProfile, join: Join, side: Side) -> list[DraftLine]:
    """A line for each of a table's columns but its key and its time."""
    lines = [
        DraftLine(f"{table.entity}.{name}", side, {"type": "category"}, why)
        for name, why in table.sample.unreadable.items()
    ]
    known_later = table.columns_known_later(join)
    for name, column in table.columns.items():
        if name in (join.table_key, join.time):
            continue
        why = "known only later: it changes when the key's next row arrives" if name in known_later else None
        why = why or column.why_useless()
        why = why or ("a date" if column.is_time and column.num_distinct > _MAX_DATES else None)
        lines.append(DraftLine(f"{table.entity}.{name}", side, column.feature, why))
    return lines


def _key_sides(entities_by_key: Mapping[str, list[str]], log_columns: Mapping[str, ColumnProfile]) -> dict[str, Side]:
    """The side of each key column of the log, by its name and its entities' names.

    If no name suggests the ad, its key is the one with the fewest values among those that do not suggest the context.
    If all do, a column of the log that is named as an ad's id is added, although it has no table.
    """
    sides: dict[str, Side] = {}
    for key, entities in entities_by_key.items():
        words = " ".join([key, *(entity.removesuffix("s") for entity in entities)])
        sides[key] = "candidate" if hints.suggests(words, hints.CANDIDATE) else "context"
    if sides and "candidate" not in sides.values():
        unclear = [key for key in sides if not hints.suggests(key, hints.CONTEXT)]
        ad_ids = [
            name for name in log_columns if hints.suggests(name, hints.CANDIDATE) and hints.suggests(name, hints.ID)
        ]
        if unclear:
            sides[min(unclear, key=lambda key: log_columns[key].num_distinct)] = "candidate"
        elif ad_ids:
            sides[ad_ids[0]] = "candidate"
    return sides


def relative_path(path: str, out: Path) -> str:
    """A command-line path as the experiment file `out` must write it: a relative one starts from its folder."""
    if is_remote(path) or Path(path).is_absolute():
        return path
    return os.path.relpath(Path(path).parent.resolve() / Path(path).name, out.parent.resolve())
