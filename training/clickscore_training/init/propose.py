"""Propose a feature for each column of a log and its tables."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clickscore.errors import InputError
from clickscore.schema import Side
from clickscore.storage import is_remote
from clickscore.tables.reader import TableFile
from clickscore.values.hashing import text_hash
from clickscore.values.names import NameIndex
from clickscore.values.scalars import number
from clickscore_training.data.click_log import read_clicks
from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.joins import Join, TableProfile, find_join
from clickscore_training.init.label_leakage import why_it_leaks
from clickscore_training.init.samples import or_none, sample_of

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
    label, time = files[0].require(draft.data["label"]), stated_time and files[0].require(stated_time)
    sample = sample_of(files)
    clicks, draft.log_rows = read_clicks(sample.chunk, label, set()), sample.rows
    if clicks.all() or not clicks.any():
        raise InputError(f"'{label}' has one class only: {clicks.sum():,} clicks in {len(clicks):,} rows")
    columns = {
        name.strip(): ColumnProfile(sample, name, time_format if name == time else None)
        for name in sample.chunk.columns
        if name != label
    }
    times = [name for name, column in columns.items() if column.is_every_rows_time]
    if time := (time or "").strip() or max(times, key=lambda name: _fitness_as_time(columns[name]), default=None):
        draft.data |= {"time": time} | ({"time_format": time_format} if time_format else {})
    key_sides, offered = _draft_tables(draft, columns, tables, out, table_columns)
    for name, column in columns.items():
        if name in key_sides:
            draft.lines.insert(0, DraftLine(name, key_sides[name], {"type": "category"}))
        else:
            draft.lines.append(_log_line(name, column, clicks, has_tables=bool(tables)))
    draft.lines += [DraftLine(name, "candidate", {"type": "category"}, why) for name, why in sample.unreadable.items()]
    _draft_maps(draft, columns | offered)


def _fitness_as_time(column: ColumnProfile) -> tuple[bool, bool, int]:
    """A log is most often in the order of its time; a user's sign-up date is not it, however fine."""
    return not hints.suggests(column.name, hints.OF_A_PERSON | hints.OUTCOME), column.is_rising, column.distinct


def _log_line(name: str, column: ColumnProfile, clicks: np.ndarray, has_tables: bool) -> DraftLine:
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
    if hints.suggests(name, hints.POSITION) and column.distinct <= 200 and column.feature["type"] != "list":
        why = "looks like the ad's position, which is not known when it is scored"
        return DraftLine(name, "bias", {"type": "category", "default": column.first_position()}, why)
    return DraftLine(name, side, column.feature, _IF_KNOWN if has_tables else None, is_undecided=has_tables)


def _draft_maps(draft: Draft, columns: Mapping[str, ColumnProfile]) -> None:
    """A map on the user's side whose keys are a candidate column's values becomes a user x ad feature."""
    ads = [line.name for line in draft.enabled("candidate") if line.feature["type"] == "category"]
    for line in draft.lines:
        if ads and line.side == "context" and line.name in columns and (entries := columns[line.name].map_entries):
            hashes = np.array([text_hash(key or "") for key in entries], np.uint64)
            shares = {name: np.isin(hashes, columns[name].hashes).mean() for name in ads}
            if shares[at := max(shares, key=lambda name: shares[name])] > 0.5:
                is_numeric = None not in map(or_none(number), entries.values())
                kind = {"type": "number", "default": 0} if is_numeric else {"type": "category"}
                line.feature = kind | {"from": line.name, "at": at}
                line.name, line.side = f"{line.name.replace('.', '_')}_value", "candidate"
                line.left_out, line.is_undecided = _IF_KNOWN, True


def _draft_tables(
    draft: Draft, log: Mapping[str, ColumnProfile], paths: Mapping[str, str], out: Path, names: Mapping[str, list[str]]
) -> tuple[dict[str, Side], dict[str, ColumnProfile]]:
    """Returns the side of each key column in the log, and the tables' columns as ENTITY.COLUMN."""
    tables = [TableProfile(entity, path, list(log), names.get(entity)) for entity, path in paths.items()]
    log_names = NameIndex(log)
    direct = [table for table in tables if any(log_names.find(name) for name in [*table.columns, f"{table.entity}_id"])]
    joins: dict[str, Join] = {}
    for table in sorted(tables, key=lambda table: table not in direct):
        parents = [other for other in tables if other.entity in joins and joins[other.entity].key in log]
        offered = {f"{other.entity}.{name}": column for other in parents for name, column in other.columns.items()}
        joins[table.entity] = find_join(table, log, offered, "time" in draft.data)
    sides = _key_sides(
        {
            join.key: [entity for entity in joins if joins[entity].key == join.key]
            for join in joins.values()
            if join.key in log
        },
        log,
    )
    for table in tables:
        join = joins[table.entity]
        side = sides[join.key if join.key in log else joins[join.key.partition(".")[0]].key]
        is_renamed = (
            NameIndex([join.table_key]).find(join.key if join.key in log else join.key.partition(".")[2]) is None
        )
        entity = {
            "key": join.key,
            "table": relative_path(paths[table.entity], out),
            "columns": names.get(table.entity),
            "time": join.time,
            "table_key": is_renamed and join.table_key,
        }
        draft.entities[table.entity] = {setting: value for setting, value in entity.items() if value}
        later = dict.fromkeys(table.closed_later(join), "known only later: it changes when the key's next row arrives")
        for name, why in table.sample.unreadable.items():
            draft.lines.append(DraftLine(f"{table.entity}.{name}", side, {"type": "category"}, why))
        for name, column in table.columns.items():
            if name not in (join.table_key, join.time):
                unused = later.get(name) or column.why_useless()
                unused = unused or ("a date" if column.is_time and column.distinct > 100 else None)
                draft.lines.append(DraftLine(f"{table.entity}.{name}", side, column.feature, unused))
    return sides, {f"{table.entity}.{name}": column for table in tables for name, column in table.columns.items()}


def _key_sides(entities_by_key: Mapping[str, list[str]], log: Mapping[str, ColumnProfile]) -> dict[str, Side]:
    """By name; where names say nothing, the key with the fewest values is the ad's."""
    sides: dict[str, Side] = {}
    for key, entities in entities_by_key.items():
        words = " ".join([key, *(entity.removesuffix("s") for entity in entities)])
        sides[key] = "candidate" if hints.suggests(words, hints.CANDIDATE) else "context"
    if sides and "candidate" not in sides.values():
        unsaid = [key for key in sides if not hints.suggests(key, hints.CONTEXT)]
        if unsaid:
            sides[min(unsaid, key=lambda key: log[key].distinct)] = "candidate"
        elif ad := next(
            (name for name in log if hints.suggests(name, hints.CANDIDATE) and hints.suggests(name, hints.ID)), None
        ):
            sides[ad] = "candidate"
    return sides


def relative_path(path: str, out: Path) -> str:
    if is_remote(path) or Path(path).is_absolute():
        return path
    return os.path.relpath(Path(path).parent.resolve() / Path(path).name, out.parent.resolve())
