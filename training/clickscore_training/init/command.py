"""Propose an experiment file for a log and its tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clickscore.errors import InputError, did_you_mean, quoted
from clickscore.registry.repository import MODEL_NAME
from clickscore.schema import check_time_options
from clickscore.tables.reader import open_table
from clickscore.values.names import NameIndex
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.dry_run import try_out
from clickscore_training.init.propose import propose_features, relative_path
from clickscore_training.init.summary import summary

_CRITEO_NUMBERS, _CRITEO_CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
_CRITEO_ROW = re.compile(r"[01](\t-?\d*(\.0)?){13}(\t([0-9a-f]{8})?){26}")
_PLAIN_NAMES = {"train", "log", "logs", "data", "clicks", "impressions", "day", "part"}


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
        name,
        {"train": relative_path(log, out), "label": label} | ({"columns": stated.columns} if stated.columns else {}),
    )
    if files[0].find(label) is None and _CRITEO_ROW.fullmatch("\t".join(files[0].names.all)):
        _draft_criteo(draft)
    else:
        propose_features(draft, files, tables, out, stated.time, stated.time_format, stated.table_columns)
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


def _draft_criteo(draft: Draft) -> None:
    """Criteo does not say which columns describe the ad, so any may differ between candidates."""
    draft.data["columns"] = [draft.data["label"], *_CRITEO_NUMBERS, *_CRITEO_CATEGORIES]
    draft.lines += [DraftLine(name, "candidate", {"type": "number"}) for name in _CRITEO_NUMBERS]
    draft.lines += [DraftLine(name, "candidate", {"type": "category"}) for name in _CRITEO_CATEGORIES]
