"""Propose an experiment file for a log and its tables."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clickscore.errors import InputError, did_you_mean, quoted
from clickscore.registry.repository import MODEL_NAME
from clickscore.schema import Side, check_time_options
from clickscore.storage import is_remote
from clickscore.tables.reader import TableFile, open_table
from clickscore.values.hashing import text_hash
from clickscore.values.names import NameIndex
from clickscore.values.scalars import number
from clickscore_training.data.click_log import read_clicks
from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.dry_run import try_out
from clickscore_training.init.joins import Join, TableProfile, find_join
from clickscore_training.init.label_leakage import why_it_leaks
from clickscore_training.init.samples import or_none, sample_of
from clickscore_training.init.summary import summary

_CRITEO_NUMBERS, _CRITEO_CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
_CRITEO_ROW = re.compile(r"[01](\t-?\d*(\.0)?){13}(\t([0-9a-f]{8})?){26}")
_PLAIN_NAMES = {"train", "log", "logs", "data", "clicks", "impressions", "day", "part"}
_IF_KNOWN = "enable it if it is known before the ad is shown"


@dataclass(frozen=True)
class Stated:
    """What the user says, since the files cannot."""

    time: str | None = None
    time_format: str | None = None
    columns: list[str] | None = None
    table_columns: Mapping[str, list[str]] = field(default_factory=dict)
    enabled: Sequence[str] = ()


def write_draft(
    log: str, label: str, tables: Mapping[str, str], name: str | None, out: Path | None, stated: Stated
) -> str:
    """Returns what to tell the user."""
    check_time_options(stated.time, stated.time_format)
    for entity in stated.table_columns.keys() - tables.keys():
        raise InputError(f"--table-columns names '{entity}', which has no --table{did_you_mean(entity, tables)}")
    name = name or _name_for(str(out or log))
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f"{quoted(name)} is not a model name; use letters, digits, '_', '-' and '.'")
    out = out or Path(f"{name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists already; delete it, or choose another file with --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    files = open_table(log, [label], stated.columns, every_column=True)
    draft = Draft(
        name, {"train": _relative(log, out), "label": label} | ({"columns": stated.columns} if stated.columns else {})
    )
    if files[0].find(label) is None and _CRITEO_ROW.fullmatch("\t".join(files[0].names.all)):
        _draft_criteo(draft)
    else:
        _draft_columns(draft, files, tables, out, stated)
    _enable(draft, stated.enabled)
    if not draft.enabled("candidate"):
        for line in draft.enabled("context"):
            line.side = "candidate"
    if not draft.enabled("candidate"):
        raise InputError(f"{log} has no column that can be a feature")
    try_out(draft, out)
    _enable(draft, stated.enabled)
    out.write_text(draft.text(), encoding="utf-8")
    return summary(draft, tables, out)


def _enable(draft: Draft, names: Sequence[str]) -> None:
    lines = {line.name: line for line in draft.lines} | {line.column: line for line in draft.lines}
    for name in names:
        if (found := NameIndex(lines).find(name)) is None:
            raise InputError(f"--enable: there is no column {quoted(name)} to enable{did_you_mean(name, lines, 0)}")
        line = lines[found]
        line.doubt = line.doubt if line.is_undecided or not line.left_out else line.left_out
        line.left_out, line.is_undecided = None, False


def _name_for(path: str) -> str:
    """The file's name, or its folder's if that says nothing."""
    whole = Path(path).absolute()
    stem = whole.name.partition(".")[0]
    is_plain = re.split(r"[^a-z]", stem.lower())[0] in {*_PLAIN_NAMES, ""} and whole.suffix not in (".yaml", ".yml")
    return re.sub(r"[^A-Za-z0-9_-]+", "_", whole.parent.name if is_plain else stem).strip("_-")[:100] or "model"


def _relative(path: str, out: Path) -> str:
    if is_remote(path) or Path(path).is_absolute():
        return path
    return os.path.relpath(Path(path).parent.resolve() / Path(path).name, out.parent.resolve())


def _draft_criteo(draft: Draft) -> None:
    """Criteo does not say which columns describe the ad, so any may differ between candidates."""
    draft.data["columns"] = [draft.data["label"], *_CRITEO_NUMBERS, *_CRITEO_CATEGORIES]
    draft.lines += [DraftLine(name, "candidate", {"type": "number"}) for name in _CRITEO_NUMBERS]
    draft.lines += [DraftLine(name, "candidate", {"type": "category"}) for name in _CRITEO_CATEGORIES]


def _draft_columns(draft: Draft, files: list[TableFile], tables: Mapping[str, str], out: Path, stated: Stated) -> None:
    label, time = files[0].require(draft.data["label"]), stated.time and files[0].require(stated.time)
    sample = sample_of(files)
    clicks, draft.log_rows = read_clicks(sample.chunk, label, set()), sample.rows
    if clicks.all() or not clicks.any():
        raise InputError(f"'{label}' has one class only: {clicks.sum():,} clicks in {len(clicks):,} rows")
    columns = {
        name.strip(): ColumnProfile(sample, name, stated.time_format if name == time else None)
        for name in sample.chunk.columns
        if name != label
    }
    times = [name for name, column in columns.items() if column.is_every_rows_time]
    if time := (time or "").strip() or max(times, key=lambda name: _fitness_as_time(columns[name]), default=None):
        draft.data |= {"time": time} | ({"time_format": stated.time_format} if stated.time_format else {})
    key_sides, offered = _draft_tables(draft, columns, tables, out, stated.table_columns)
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
            "table": _relative(paths[table.entity], out),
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
