"""Score a file of rows offline, with the encoder and graph that serve."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from clickscore.bundles.bundle import Bundle
from clickscore.bundles.runtime import Scores, probabilities
from clickscore.data.joins import Joiner, Matches
from clickscore.data.tables import TableFile, open_table
from clickscore.errors import InputError, did_you_mean
from clickscore.progress import progress, say

_BATCH_ROWS = 256  # keeps a batch's intermediate tensors in the processor's cache


def score_file(bundle: Bundle, source: str, tables: Mapping[str, str], out: Path) -> int:
    """Write a `score` for each row of `source`, in order. `out` changes only if every row is scored."""
    schema = bundle.schema
    for entity in tables.keys() - schema.entities.keys():
        raise InputError(f"--table: the model has no entity '{entity}'{did_you_mean(entity, schema.entities)}")
    files = _open_rows(bundle, source)
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in [source, *tables.values()]):
        raise InputError(f"--out {out} is one of the inputs; choose another name")
    features = [*schema.context, *schema.candidate]
    joiner = Joiner(schema, files, tables, features, may_be_absent=filter(schema.is_optional, features))
    unfinished = out.with_name(f".{out.name}.{os.getpid()}.partial")
    rows, matches = 0, Matches()
    try:
        with unfinished.open("wb") as written, progress("scoring") as advance:
            written.write(b"score\n")
            for scores in _scores(bundle, files, joiner, matches):
                pl.DataFrame({"score": scores}).write_csv(written, include_header=False)
                rows += len(scores)
                advance(len(scores))
        unfinished.replace(out)
    finally:
        unfinished.unlink(missing_ok=True)
    for entity in matches.tried:
        say(matches.line(entity))
    return rows


def _open_rows(bundle: Bundle, source: str) -> list[TableFile]:
    """A model that was trained on files without a header also scores such files."""
    expected = bundle.schema.column_sides
    files = open_table(source, expected)
    headerless = bundle.manifest.config["data"]["columns"]
    if headerless and not any(files[0].find(name) for name in expected):
        label = bundle.manifest.config["data"]["label"]
        if len(files[0].names.all) == len(headerless) - 1:
            headerless = [name for name in headerless if name != label]
        return open_table(source, expected, headerless)
    return files


def _scores(bundle: Bundle, files: list[TableFile], joiner: Joiner, matches: Matches) -> Iterator[Scores]:
    for file in files:
        for chunk in file.chunks(joiner.log_columns(file)):
            joined = joiner.join(chunk)
            matches.add(joined)
            inputs = bundle.encoder.encode_chunk(joined)
            logits = [
                bundle.rows.logits({name: block[start : start + _BATCH_ROWS] for name, block in inputs.items()})
                for start in range(0, len(chunk), _BATCH_ROWS)
            ]
            yield probabilities(np.concatenate(logits))
