"""Offline scoring, with the same encoder and graph as the service."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from pathlib import Path

import numpy as np
import polars as pl

from clickscore.bundle.bundle import Bundle
from clickscore.cpus import parallel_map
from clickscore.encoding.coverage import SCAN_ROWS, CoverageCounter
from clickscore.encoding.encoder import Columns, take_batch
from clickscore.encoding.ragged import Ragged
from clickscore.errors import InputError, did_you_mean
from clickscore.experiment.settings import DataConfig
from clickscore.history.rows import with_history
from clickscore.progress import progress, say
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.runtime.outputs import LOGIT, SCORE_NAMES
from clickscore.runtime.session import Device, Scores, probabilities, runtime_options
from clickscore.tables.joins import Joiner, JoinStats
from clickscore.tables.reader import VERBATIM, TableFile, TableSource, describe_skipped, open_table
from clickscore.tables.writer import write_table
from clickscore.values.chunks import Chunk, Indices

# A rise in a feature's missing or unseen share that earns a warning, as in the drift alert.
# Less catches smaller mistakes; more gives fewer false alarms.
_DRIFT_WARNING_RISE = 0.2
_CPU_BATCH_ROWS = 128  # more spread a run's fixed cost; fewer keep a batch's tensors in the CPU's cache
_GPU_BATCH_ROWS = 4096  # more keep the GPU busier; fewer take less of its memory


class Model:
    """One published version, loaded for offline scoring. Get it from `clickscore.load`."""

    def __init__(self, name: str, version: int, bundle: Bundle, batch_rows: int) -> None:
        self.name, self.version, self.manifest = name, version, bundle.manifest
        self._bundle, self._batch_rows = bundle, batch_rows
        self._score_columns = pl.Schema({SCORE_NAMES[output]: pl.Float64 for output in bundle.manifest.outputs})

    def score(
        self, rows: TableSource, tables: Mapping[str, TableSource] | None = None, history: TableSource | None = None
    ) -> Scores:
        """Return a click probability for each row, in order.

        `rows`, each entity's table and `history`, the log that history features count, are each a frame or a path.
        """
        return self.score_frame(rows, tables, history)[SCORE_NAMES[LOGIT]].to_numpy(writable=True)

    def score_frame(
        self, rows: TableSource, tables: Mapping[str, TableSource] | None = None, history: TableSource | None = None
    ) -> pl.DataFrame:
        """Return every output for each row: `score`, and `conversion` if the model has it. Arguments are `score`'s."""
        files = self._open_table(rows, ())
        scored_chunks = self._score_chunks(files, tables or {}, history, (), JoinStats())
        scores = pl.concat([self._score_columns.to_frame(), *(pl.DataFrame(part) for _, part in scored_chunks)])
        for line in describe_skipped(files):
            say(line)
        return scores

    def score_to_file(
        self, rows: str, tables: Mapping[str, str], out: Path, keep: Sequence[str] = (), history: Sequence[str] = ()
    ) -> int:
        """Write the `keep` columns and those of `score_frame`, in bounded memory, and return the number of rows.

        `out` changes only if every row is scored.
        """
        files = self._open_table(rows, keep)
        keep = list(dict.fromkeys(keep))
        inputs = [*(file.address for file in files), *tables.values(), *history]
        if out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
            raise InputError(f"--out {out} is one of the inputs; choose another name")
        if taken := self._score_columns.keys() & keep:
            raise InputError(f"--keep {min(taken)}: the output has its own column of that name; rename the input's")
        join_stats = JoinStats()
        coverage = CoverageCounter(self._bundle.encoder)
        num_rows = 0

        def frames() -> Iterator[pl.DataFrame]:
            nonlocal num_rows
            for chunk, scores in self._score_chunks(files, tables, history or None, keep, join_stats, coverage):
                yield pl.DataFrame({name: chunk.columns[VERBATIM + name] for name in keep} | scores)
                num_rows += len(chunk)
                advance(len(chunk))
            if not num_rows:
                yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | dict(self._score_columns))

        with progress("scoring") as advance:
            write_table(frames(), out)
        for line in [
            *describe_skipped(files),
            *map(join_stats.describe, join_stats.tried),
            *self._drift_warnings(coverage),
        ]:
            say(line)
        return num_rows

    def _drift_warnings(self, coverage: CoverageCounter) -> Iterator[str]:
        """Yield a warning for each feature that is missing or unseen much more often than in training."""
        for name, shares in coverage.shares().items():
            for state, share in shares.items():
                usual = getattr(self.manifest.coverage.get(name), state, 0)
                if share > usual + _DRIFT_WARNING_RISE:
                    yield (
                        f"warning: {share:.0%} of the values of '{name}' are {state}, against {usual:.0%} in training; "
                        "check that they are written as they were then"
                    )

    def _score_chunks(
        self,
        files: list[TableFile],
        tables: Mapping[str, TableSource],
        history: TableSource | None,
        keep: Sequence[str],
        join_stats: JoinStats,
        coverage: CoverageCounter | None = None,
    ) -> Iterator[tuple[Chunk, dict[str, Scores]]]:
        """Join, encode and score the files. Yields each chunk with its score columns, and adds to the two counters."""
        schema = self._bundle.schema
        if unknown := tables.keys() - schema.entities.keys():
            entity = next(iter(unknown))
            raise InputError(
                f"the model has no entity '{entity}' for that table{did_you_mean(entity, schema.entities)}"
            )
        computed = schema.history_features if history is not None else {}
        for file, name in product(files, schema.history_features.keys() - computed.keys()):
            if not file.find(name):
                raise InputError(
                    f"'{name}' is counted from the click log: name that with --history, or history= in Python"
                )
        features = [name for name in (*schema.context, *schema.candidate) if name not in computed]
        joiner = Joiner(schema, files, tables, features, filter(schema.is_optional, features), needs_time=not computed)
        chunks = {file: joiner.chunks(file, verbatim=keep) for file in files}
        if computed and history is not None:
            data = DataConfig.model_validate(self.manifest.config["data"])
            chunks = with_history(chunks, schema, data, self._open_table(history, [data.label]), tables)
        for chunk in chain.from_iterable(chunks.values()):
            joined = joiner.join(chunk)
            join_stats.add(joined)
            columns = self._bundle.encoder.encode_columns(joined)
            if coverage:
                for start in range(0, len(chunk), SCAN_ROWS):
                    coverage.add(take_batch(columns, slice(start, start + SCAN_ROWS)))
            yield chunk, self._scores(columns, len(chunk))

    def _open_table(self, rows: TableSource, keep: Sequence[str]) -> list[TableFile]:
        """Open the rows to score. A model that was trained on files without a header also scores such files."""
        schema, data = self._bundle.schema, self.manifest.config["data"]
        expected = [*schema.column_sides, *keep, *filter(None, [schema.time])]
        files = open_table(rows, expected)
        headerless = data["columns"]  # the training files' column names, if they had no header
        if headerless and not any(files[0].find(name) for name in expected):
            labels = [name for name in (data["label"], data.get("conversion")) if name]
            if len(files[0].names.all) == len(headerless) - len(labels):
                headerless = [name for name in headerless if name not in labels]
            return open_table(rows, expected, headerless)
        return files

    def _scores(self, columns: Columns, num_rows: int) -> dict[str, Scores]:
        """Run the rows graph in parallel batches, and return each score column in the rows' order."""
        logits = {name: np.empty(num_rows, np.float32) for name in self.manifest.outputs}

        def run(indices: Indices) -> None:
            for name, values in self._bundle.rows_session.outputs(take_batch(columns, indices)).items():
                logits[name][indices] = values

        lengths = {name: column.lengths for name, column in columns.items() if isinstance(column, Ragged)}
        parallel_map(run, self._bundle.batch_limits.groups(lengths, num_rows, self._batch_rows))
        return {SCORE_NAMES[name]: probabilities(values) for name, values in logits.items()}


def load(name: str, version: int | None = None, repository: str | Path = "models", device: Device = "auto") -> Model:
    """Verify and load a version of a model: by default, the served one."""
    catalog = Catalog(Repository(repository), name)
    runtime = runtime_options(device, threads=1)
    version = catalog.choose(version)
    return Model(name, version, catalog.open(version, runtime), _GPU_BATCH_ROWS if runtime.cuda else _CPU_BATCH_ROWS)
