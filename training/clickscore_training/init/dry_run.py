"""Read the whole log as a draft describes it, to find its bad cells, its leaks, and what undecided columns add."""

from copy import deepcopy
from pathlib import Path

from clickscore.encoding.parsing import parse_features
from clickscore.errors import BadColumn
from clickscore_training.config import Experiment, parse_yaml
from clickscore_training.data.click_log import SPLITS, ClickLog
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.gates.leakage import leaked_columns
from clickscore_training.init.draft import Draft
from clickscore_training.init.gains import Gains

_SUSPECT_GAIN = 0.2


def try_out(draft: Draft, out: Path) -> None:
    """Amends the draft. A column with a bad cell is noted, and the others are tried without it."""
    trial = deepcopy(draft)
    trial.lines = [line for line in trial.lines if line.is_undecided or not line.left_out]
    for line in trial.lines:
        line.left_out = None
    while trial.enabled("candidate"):
        try:
            leaked, gains = _read(trial, out)
        except BadColumn as error:
            _go_without(error, trial, draft)
            continue
        for line in draft.lines:
            if line.name in leaked:
                line.left_out, line.is_undecided = "gives away the label: it was computed from this log's clicks", False
        undecided = {line.name: line for line in draft.lines if line.is_undecided and line.name in gains.names}
        for name, gain in gains.of(undecided, without=leaked).items():
            undecided[name].gain = gain
            if gain > _SUSPECT_GAIN:
                undecided[name].left_out = "so large a gain is most often a leak; make sure that it is known in time"
        return


def _read(trial: Draft, out: Path) -> tuple[list[str], Gains]:
    experiment = Experiment.parse(parse_yaml(trial.text(), str(out)), "the proposed file")
    schema, log = experiment.features, ClickLog(experiment, out.parent)
    tally, gains = ClickStats(schema, log.joiner, negative_rate=1), Gains(schema, trial.log_rows)
    for rows in log.read(SPLITS):
        readings = parse_features(rows.chunk, schema, schema.features)
        tally.add(rows, readings)
        gains.add(rows, readings)
    return leaked_columns(schema, tally), gains


def _go_without(error: BadColumn, trial: Draft, draft: Draft) -> None:
    """Raises the error again if nothing can be tried without that column."""
    timed = {name for name, entity in trial.entities.items() if "time" in entity}
    if error.column == trial.data.get("time") or any(trial.entities[name]["time"] == error.column for name in timed):
        trial.data = {key: value for key, value in trial.data.items() if key not in ("time", "time_format")}
        dropped = [line for line in trial.lines if line.name == error.column or line.entity in timed]
        trial.entities = {name: entity for name, entity in trial.entities.items() if name not in timed}
        draft.bad_cells.append(str(error))
    else:
        dropped = [
            line for line in trial.lines if error.column in (line.name, line.column, line.column.partition(".")[2])
        ]
        if not dropped:
            raise error
        for line in (line for line in draft.lines if line.name in {each.name for each in dropped}):
            if line.left_out:
                line.left_out, line.is_undecided = str(error), False
            else:
                draft.bad_cells.append(str(error))
    trial.lines = [line for line in trial.lines if line not in dropped]
