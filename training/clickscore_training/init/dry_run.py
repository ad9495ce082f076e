"""Reads the whole log as a draft describes it, to find its bad cells, its leaks, and what undecided columns add."""

from copy import deepcopy
from pathlib import Path

from clickscore.encoding.parsing import parse_features
from clickscore.errors import BadColumn
from clickscore.experiment.file import parse_yaml
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import SPLITS, ClickLog
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.gates.leakage import leaked_columns
from clickscore_training.init.draft import Draft
from clickscore_training.init.gains import GainEstimator

# The gain in AUC above which one column is called a likely leak. More misses leaks, and less doubts strong features.
_SUSPECT_GAIN = 0.2


def dry_run(draft: Draft, out: Path) -> GainEstimator | None:
    """Try the draft's enabled and undecided features on the whole log, and amend the draft with what is found.

    A column with a bad cell is noted, and the log is read again without it. `out` is where the draft will be saved.
    Returns the estimator that sampled the log, unless no candidate feature could be read.
    """
    trial = deepcopy(draft)
    trial.lines = [line for line in trial.lines if line.is_undecided or not line.why_left_out]
    for line in trial.lines:
        line.why_left_out = None
    while trial.enabled("candidate"):
        try:
            leaked, estimator = _read_log(trial, out)
        except BadColumn as error:
            _drop_bad_column(error, trial, draft)
            continue
        for line in draft.lines:
            if line.name in leaked:
                line.why_left_out = "gives away the label: it was computed from this log's clicks"
                line.is_undecided = False
        undecided = {line.name: line for line in draft.lines if line.is_undecided and line.name in estimator.names}
        for name, gain in estimator.estimate(undecided, without=leaked).items():
            line = undecided[name]
            line.gain = gain
            if gain > _SUSPECT_GAIN:
                line.why_left_out = "so large a gain is most often a leak; make sure that it is known in time"
        return estimator
    return None


def _read_log(trial: Draft, out: Path) -> tuple[list[str], GainEstimator]:
    """Read the log as training would. Returns the features that leak, and an estimator that has sampled the rows."""
    experiment = Experiment.parse(parse_yaml(trial.to_yaml(), str(out)), "the proposed file")
    schema = experiment.features
    log = ClickLog(experiment, out.parent)
    click_stats = ClickStats(schema, log.joiner, negative_rate=1)
    estimator = GainEstimator(schema, trial.num_log_rows)
    for rows in log.read(SPLITS):
        parsed = parse_features(rows.chunk, schema, schema.features)
        click_stats.add(rows, parsed)
        estimator.add(rows, parsed)
    return leaked_columns(schema, click_stats), estimator


def _drop_bad_column(error: BadColumn, trial: Draft, draft: Draft) -> None:
    """Remove from the trial whatever reads the bad column, and note the error in the draft.

    A bad time takes the log's time and every history table with it. If no line reads the column, the error is raised.
    """
    histories = {name for name, entity in trial.entities.items() if "time" in entity}
    times = [trial.data.get("time"), *(trial.entities[name]["time"] for name in histories)]
    if error.column in times:
        trial.data = {key: value for key, value in trial.data.items() if key not in ("time", "time_format")}
        dropped = [line for line in trial.lines if line.name == error.column or line.entity in histories]
        trial.entities = {name: entity for name, entity in trial.entities.items() if name not in histories}
        draft.bad_cells.append(str(error))
    else:
        dropped = [
            line for line in trial.lines if error.column in (line.name, line.column, line.column.partition(".")[2])
        ]
        if not dropped:
            raise error
        dropped_names = {line.name for line in dropped}
        for line in draft.lines:
            if line.name not in dropped_names:
                continue
            if line.why_left_out:  # it was undecided, and this decides it
                line.why_left_out = str(error)
                line.is_undecided = False
            else:
                draft.bad_cells.append(str(error))
    trial.lines = [line for line in trial.lines if line not in dropped]
