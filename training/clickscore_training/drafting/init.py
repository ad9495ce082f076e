"""Propose an experiment file for a log and its tables."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clickscore.bundles.repository import MODEL_NAME
from clickscore.data.names import Names
from clickscore.data.tables import TableFile, open_table
from clickscore.errors import InputError, quoted
from clickscore.schema import Side
from clickscore.storage import is_remote
from clickscore_training.config import Experiment, parse_yaml
from clickscore_training.dataset.log import SPLITS, Log, read_clicks
from clickscore_training.dataset.tallies import ClicksByKey
from clickscore_training.drafting import hints
from clickscore_training.drafting.columns import Column
from clickscore_training.drafting.draft import Draft, Line
from clickscore_training.drafting.giveaways import why_it_leaks
from clickscore_training.drafting.samples import sample_of
from clickscore_training.drafting.tables import Join, Table, find_join
from clickscore_training.judging.leaks import leaked_columns

_CRITEO_NUMBERS, _CRITEO_CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
_CRITEO_ROW = re.compile(r"[01](\t-?\d*(\.0)?){13}(\t([0-9a-f]{8})?){26}")
_PLAIN_NAMES = {"train", "log", "logs", "data", "clicks", "impressions", "day", "part"}


def write_draft(log: str, label: str, tables: Mapping[str, str], name: str | None, out: Path | None) -> str:
    """Returns what to tell the user."""
    name = name or _name_for(str(out or log))
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f"{quoted(name)} is not a model name; use letters, digits, '_', '-' and '.'")
    out = out or Path(f"{name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists already; delete it, or choose another file with --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    files, draft = open_table(log, [label]), Draft(name, {"train": _relative(log, out), "label": label})
    if files[0].find(label) is None and _CRITEO_ROW.fullmatch("\t".join(files[0].names.all)):
        _draft_criteo(draft)
    else:
        _draft_columns(draft, files, tables, out)
    if not draft.enabled("candidate"):
        for line in draft.enabled("context"):
            line.side = "candidate"
    if not draft.enabled("candidate"):
        raise InputError(f"{log} has no column that can be a feature")
    _leave_out_computed_columns(draft, out)
    out.write_text(draft.text(), encoding="utf-8")
    return _next_steps(draft, tables, out)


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
    draft.lines += [Line(name, "candidate", {"type": "number"}) for name in _CRITEO_NUMBERS]
    draft.lines += [Line(name, "candidate", {"type": "category"}) for name in _CRITEO_CATEGORIES]


def _draft_columns(draft: Draft, files: list[TableFile], tables: Mapping[str, str], out: Path) -> None:
    label = files[0].require(draft.data["label"])
    sample = sample_of(files)
    clicks = read_clicks(sample.chunk, label, set())
    if clicks.all() or not clicks.any():
        raise InputError(f"'{label}' has one class only: {clicks.sum():,} clicks in {len(clicks):,} rows")
    columns = {name.strip(): Column(sample, name) for name in sample.chunk.columns if name != label}
    if times := [name for name, column in columns.items() if column.is_time]:
        draft.data["time"] = max(times, key=lambda name: columns[name].distinct)
    key_sides = _draft_tables(draft, columns, tables, out)
    for name, column in columns.items():
        if name in key_sides:
            draft.lines.insert(0, Line(name, key_sides[name], {"type": "category"}))
        else:
            draft.lines.append(_log_line(name, column, clicks, has_tables=bool(tables)))


def _log_line(name: str, column: Column, clicks: np.ndarray, has_tables: bool) -> Line:
    is_context = hints.suggests(name, hints.CONTEXT) and not hints.suggests(name, hints.CANDIDATE)
    side: Side = "context" if is_context else "candidate"
    if column.is_time:
        return Line(
            name, "context", {"type": "timestamp", "zone": "UTC"}, "a time: enable it for hour of day and weekday"
        )
    why = column.why_useless() or why_it_leaks(column, clicks)
    if not why and hints.suggests(name, hints.POSITION) and column.distinct <= 200 and column.feature["type"] != "list":
        why = "looks like the ad's position, which is not known when it is scored"
        return Line(name, "bias", {"type": "category", "default": column.first_position()}, why)
    unproven = "enable it if it is known before the ad is shown" if has_tables else None
    return Line(name, side, column.feature, why or unproven)


def _draft_tables(draft: Draft, log: Mapping[str, Column], paths: Mapping[str, str], out: Path) -> dict[str, Side]:
    """Returns the side of each key column in the log."""
    tables = [Table(entity, path, list(log)) for entity, path in paths.items()]
    log_names = Names(log)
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
        is_renamed = Names([join.table_key]).find(join.key if join.key in log else join.key.partition(".")[2]) is None
        entity = {
            "key": join.key,
            "table": _relative(paths[table.entity], out),
            "time": join.time,
            "table_key": is_renamed and join.table_key,
        }
        draft.entities[table.entity] = {setting: value for setting, value in entity.items() if value}
        for name, column in table.columns.items():
            if name not in (join.table_key, join.time):
                why = column.why_useless() or ("a date" if column.is_time and column.distinct > 100 else None)
                draft.lines.append(Line(f"{table.entity}.{name}", side, column.feature, why))
    return sides


def _key_sides(entities_by_key: Mapping[str, list[str]], log: Mapping[str, Column]) -> dict[str, Side]:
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


def _leave_out_computed_columns(draft: Draft, out: Path) -> None:
    """Also proves that the file can be read, and its tables joined."""
    experiment = Experiment.parse(parse_yaml(draft.text(), str(out)), "the proposed file")
    log = Log(experiment, out.parent)
    tally = ClicksByKey(experiment.features, log.joiner, negative_rate=1)
    for rows in log.read(SPLITS) if tally.tables else ():
        tally.add(rows)
    leaked = set(leaked_columns(experiment.features, tally))
    for line in draft.lines:
        if line.name in leaked:
            line.left_out = "gives away the label: it was computed from this log's clicks"


def _next_steps(draft: Draft, tables: Mapping[str, str], out: Path) -> str:
    counts = [len(draft.enabled(side)) for side in ("context", "candidate")]
    options = [part for entity in draft.used_entities() for part in ("--table", f"{entity}={tables[entity]}")]
    notes = [
        f"  {line.name}: {line.left_out}"
        for line in draft.lines
        if line.left_out and not line.left_out.startswith("enable")
    ]
    return "\n".join(
        [
            f"wrote {out}: {counts[0]} context and {counts[1]} candidate features, "
            f"and {len(draft.lines) - sum(counts)} columns left out",
            *notes,
            "Read it, then:",
            f"  clickscore train {shlex.quote(str(out))}",
            f"  {shlex.join(['clickscore', 'serve', *options])}",
        ]
    )
