"""The steps of `clickscore init`: propose an experiment file for a log and its tables, try it, and write it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clickscore.errors import InputError, did_you_mean, quote
from clickscore.registry.repository import MODEL_NAME
from clickscore.schema import check_time_options
from clickscore.tables.reader import open_table
from clickscore.values.names import NameIndex
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.dry_run import dry_run
from clickscore_training.init.history import propose_history
from clickscore_training.init.propose import propose_features, relative_path
from clickscore_training.init.summary import summarize

# Criteo's public logs have no header. A row is a label, 13 numbers and 26 hashed categories, between tabs.
_CRITEO_NUMBERS = [f"I{n}" for n in range(1, 14)]
_CRITEO_CATEGORIES = [f"C{n}" for n in range(1, 27)]
_CRITEO_ROW = re.compile(r"[01](\t-?\d*(\.0)?){13}(\t([0-9a-f]{8})?){26}")
# A log whose name starts with one of these words says nothing of its model.
_GENERIC_NAMES = {"train", "log", "logs", "data", "clicks", "impressions", "day", "part"}


@dataclass(frozen=True)
class InitOptions:
    """The command's options for what cannot be inferred from the files."""

    time: str | None = None
    time_format: str | None = None
    columns: list[str] | None = None  # for a log with no header
    table_columns: Mapping[str, list[str]] = field(default_factory=dict)  # by entity, for tables with no header
    enabled: Sequence[str] = ()  # columns to use, whatever is inferred about them
    history: bool = False  # whether to propose history features


def write_draft(
    log: str, label: str, tables: Mapping[str, str], name: str | None, out: Path | None, options: InitOptions
) -> str:
    """Write an experiment file to `out`, or to NAME.yaml, and return the summary to print. It overwrites no file.

    `tables` has the path of each entity's table. `name` is the model's, and by default comes from a file's name.
    """
    check_time_options(options.time, options.time_format)
    if unknown := options.table_columns.keys() - tables.keys():
        entity = unknown.pop()
        raise InputError(f"--table-columns names '{entity}', which has no --table{did_you_mean(entity, tables)}")
    name = name or _model_name_for(str(out or log))
    if not re.fullmatch(MODEL_NAME, name):
        raise InputError(f"{quote(name)} is not a model name; use letters, digits, '_', '-' and '.'")
    out = out or Path(f"{name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists already; delete it, or choose another file with --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    files = open_table(log, [label], options.columns, every_column=True)
    draft = Draft(name, {"train": relative_path(log, out), "label": label})
    if options.columns:
        draft.data["columns"] = options.columns
    if files[0].find(label) is None and _CRITEO_ROW.fullmatch("\t".join(files[0].names.all)):
        _propose_criteo(draft)
    else:
        propose_features(draft, files, tables, out, options.time, options.time_format, options.table_columns)
    _enable(draft, options.enabled)
    if not draft.enabled("candidate"):  # a model needs a candidate feature, and any column can be one
        for line in draft.enabled("context"):
            line.side = "candidate"
    if not draft.enabled("candidate"):
        raise InputError(f"{log} has no column that can be a feature")
    estimator = dry_run(draft, out)
    _enable(draft, options.enabled)  # again, since the dry run may have left some of them out
    if options.history and estimator:
        propose_history(draft, estimator)
    out.write_text(draft.to_yaml(), encoding="utf-8")
    return summarize(draft, tables, out)


def _enable(draft: Draft, names: Sequence[str]) -> None:
    """Enable the lines with these feature or column names. A firm reason to leave one out becomes a warning."""
    lines = {line.name: line for line in draft.lines} | {line.column: line for line in draft.lines}
    for name in names:
        found = NameIndex(lines).find(name)
        if found is None:
            raise InputError(f"--enable: there is no column {quote(name)} to enable{did_you_mean(name, lines, 0)}")
        line = lines[found]
        if line.why_left_out and not line.is_undecided:
            line.warning = line.why_left_out
        line.why_left_out = None
        line.is_undecided = False


def _model_name_for(path: str) -> str:
    """A model name from a file's name, or from its folder's if the file's is generic."""
    absolute = Path(path).absolute()
    stem = absolute.name.partition(".")[0]
    first_word = re.split(r"[^a-z]", stem.lower())[0]
    is_generic = first_word in {*_GENERIC_NAMES, ""} and absolute.suffix not in (".yaml", ".yml")
    return re.sub(r"[^A-Za-z0-9_-]+", "_", absolute.parent.name if is_generic else stem).strip("_-")[:100] or "model"


def _propose_criteo(draft: Draft) -> None:
    """Fill in Criteo's columns. It does not say which describe the ad, so any may differ between candidates."""
    draft.data["columns"] = [draft.data["label"], *_CRITEO_NUMBERS, *_CRITEO_CATEGORIES]
    draft.lines += [DraftLine(name, "candidate", {"type": "number"}) for name in _CRITEO_NUMBERS]
    draft.lines += [DraftLine(name, "candidate", {"type": "category"}) for name in _CRITEO_CATEGORIES]
