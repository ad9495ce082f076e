"""Score rows offline, with the encoder and the graph that serve."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from clickscore.bundles.bundle import Bundle
from clickscore.bundles.catalog import Catalog
from clickscore.bundles.repository import Repository
from clickscore.bundles.runtime import Device, Logits, Scores, choose_hardware, probabilities
from clickscore.cpus import in_parallel
from clickscore.data.joins import Joiner, Matches
from clickscore.data.tables import Source, TableFile, open_table
from clickscore.encoding.encoder import Inputs
from clickscore.errors import InputError, did_you_mean
from clickscore.progress import progress, say

_CPU_BATCH_ROWS, _GPU_BATCH_ROWS = 128, 4096  # on a CPU, a batch's tensors should stay in its cache


class Model:
    """One published version. Get it from `clickscore.load`."""

    def __init__(self, name: str, version: int, bundle: Bundle, batch_rows: int) -> None:
        self.name, self.version, self.manifest = name, version, bundle.manifest
        self._bundle, self._batch_rows = bundle, batch_rows

    def score(self, rows: Source, tables: Mapping[str, Source] | None = None) -> Scores:
        """A click probability for each row, in order. `rows` and each entity's table are a frame or a path."""
        return np.concatenate([np.empty(0), *self._scores(rows, tables or {}, Matches())])

    def score_to_file(self, rows: str, tables: Mapping[str, str], out: Path) -> int:
        """Write a `score` column, in bounded memory. `out` changes only if every row is scored."""
        if out.exists() and any(Path(path).exists() and out.samefile(path) for path in [rows, *tables.values()]):
            raise InputError(f"--out {out} is one of the inputs; choose another name")
        if out.is_dir() or not out.parent.is_dir():
            raise InputError(f"--out must name a file in a folder that exists; got {out}")
        is_stream = (
            out.exists() and not out.is_file()
        ) or out.is_symlink()  # such as /dev/stdout, which must not be replaced
        unfinished, count, matches = (
            out if is_stream else out.with_name(f".{out.name}.{os.getpid()}.partial"),
            0,
            Matches(),
        )
        try:
            with unfinished.open("wb") as written, progress("scoring") as advance:
                written.write(b"score\n")
                for scores in self._scores(rows, tables, matches):
                    written.write(pl.DataFrame({"score": scores}).write_csv(include_header=False).encode())
                    count += len(scores)
                    advance(len(scores))
            unfinished.replace(out)
        finally:
            if not is_stream:
                unfinished.unlink(missing_ok=True)
        for entity in matches.tried:
            say(matches.line(entity))
        return count

    def _scores(self, rows: Source, tables: Mapping[str, Source], matches: Matches) -> Iterator[Scores]:
        schema = self._bundle.schema
        for entity in tables.keys() - schema.entities.keys():
            raise InputError(
                f"the model has no entity '{entity}' for that table{did_you_mean(entity, schema.entities)}"
            )
        files, features = self._open(rows), [*schema.context, *schema.candidate]
        joiner = Joiner(schema, files, tables, features, may_be_absent=filter(schema.is_optional, features))
        for file in files:
            for chunk in file.chunks(joiner.log_columns(file)):
                matches.add(joined := joiner.join(chunk))
                yield probabilities(self._logits(self._bundle.encoder.encode_chunk(joined), len(chunk)))

    def _open(self, rows: Source) -> list[TableFile]:
        """A model that was trained on files without a header also scores such files."""
        expected, data = self._bundle.schema.column_sides, self.manifest.config["data"]
        files, headerless = open_table(rows, expected), data["columns"]
        if headerless and not any(files[0].find(name) for name in expected):
            if len(files[0].names.all) == len(headerless) - 1:
                headerless = [name for name in headerless if name != data["label"]]
            return open_table(rows, expected, headerless)
        return files

    def _logits(self, inputs: Inputs, count: int) -> Logits:
        def of_batch(start: int) -> Logits:
            return self._bundle.rows.logits(
                {name: ids[start : start + self._batch_rows] for name, ids in inputs.items()}
            )

        return np.concatenate(in_parallel(of_batch, range(0, count, self._batch_rows)))


def load(name: str, version: int | None = None, repository: str | Path = "models", device: Device = "auto") -> Model:
    """Open a version, by default the served one. It is verified first."""
    catalog, hardware = Catalog(Repository(repository), name), choose_hardware(device, threads=1)
    version = catalog.choose(version)
    return Model(name, version, catalog.open(version, hardware), _GPU_BATCH_ROWS if hardware.cuda else _CPU_BATCH_ROWS)
