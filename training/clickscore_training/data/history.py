"""The history features of a training log's own rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from clickscore.experiment.settings import DataConfig
from clickscore.history.events import WEIGHT_UNIT, EventReader
from clickscore.history.layout import HistoryLayout
from clickscore.history.rows import EventLog, RowHistory
from clickscore.schema import Schema
from clickscore.tables.reader import TableFile, TableSource
from clickscore.values.chunks import Chunk
from clickscore_training.data.split import Split, SplitRule


class LogHistory:
    """Each row's history, from the earlier rows of every split, even those that `data.window` leaves out.

    Construction reads the log, and keeps the values in temporary files in `work`.
    """

    def __init__(
        self,
        schema: Schema,
        data: DataConfig,
        files: Mapping[Split, Sequence[TableFile]],
        tables: Mapping[str, TableSource],
        split_rule: SplitRule,
        work: Path | None,
    ) -> None:
        layout = HistoryLayout(schema)
        distinct = {file.identity: file for split_files in files.values() for file in split_files}  # valid may be test
        reader, events = EventReader(layout, list(distinct.values()), tables), EventLog(work)
        self._rows = events.extend({identity: reader.impressions(file, data) for identity, file in distinct.items()})
        self._history = RowHistory(layout, events)
        self._click_rate = _click_rate(events, self._rows[files["train"][-1].identity].stop, split_rule)

    def suits(self, schema: Schema) -> bool:
        """Whether it has all that another schema's history features are computed from."""
        return self._history.suits(HistoryLayout(schema))

    def with_prior(self, schema: Schema) -> Schema:
        """Return the schema with a prior for its click rates: its own, or else the training rows' click rate."""
        assert schema.history
        history = schema.history.model_copy(update={"prior": schema.history.prior or self._click_rate})
        return schema.model_copy(update={"history": history})

    def add_to(self, chunks: Iterable[Chunk], file: TableFile, schema: Schema) -> Iterator[Chunk]:
        """Add a schema's history features to a file's chunks."""
        return self._history.add_to(chunks, self._rows[file.identity], HistoryLayout(schema))


def _click_rate(events: EventLog, num_train_rows: int, split_rule: SplitRule) -> float:
    """Return the click rate of the training rows among the first events, to two digits, and never 0 or 1."""
    weights = np.full(2, float(WEIGHT_UNIT))  # of non-clicks and of clicks, with one of each to start from
    for batch in events.batches():
        rows, times, clicks, batch_weights = (batch[name].to_numpy() for name in ("row", "time", "click", "weight"))
        trains = split_rule.assign("train", times, np.ones(len(times)))["train"] & (rows < num_train_rows)
        weights += np.bincount(clicks, batch_weights * trains, minlength=2)
    return min(float(f"{weights[1] / weights.sum():.2g}"), 0.99)
