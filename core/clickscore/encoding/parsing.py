"""The half of bulk encoding that needs no vocabulary: a column's raw values as hashes, numbers or times.

Training keeps readings on disk between counting and encoding, so that it parses the log only once.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import parallel_map
from clickscore.schema import Feature, Schema
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.grammar import Grammar
from clickscore.values.hashing import hash_column, hash_lists
from clickscore.values.scalars import read_numbers
from clickscore.values.times import NO_TIME, SECOND, read_times

_QUARTER_HOUR = 900 * SECOND  # every zone's offset is a multiple of it
_NONE = np.empty(0, np.int64)


class ParsedColumn(NamedTuple):
    values: NDArray[Any]  # a number for each row; or the distinct hashes, times, or lists' members end to end
    codes: Indices = _NONE  # each row's index into the distinct values or lists
    lengths: NDArray[np.int64] = _NONE  # of the distinct lists


def parse_features(chunk: Chunk, schema: Schema, names: Iterable[str]) -> dict[str, ParsedColumn]:
    names, grammar = list(names), Grammar.of(schema)
    readings = parallel_map(lambda name: _read(chunk, name, schema.features[name], grammar), names)
    return dict(zip(names, readings, strict=True))


def _read(chunk: Chunk, name: str, feature: Feature, grammar: Grammar) -> ParsedColumn:
    if feature.type == "number":
        return ParsedColumn(read_numbers(chunk, name))
    if feature.type == "category":
        return ParsedColumn(*hash_column(chunk, name, grammar.category))
    if feature.type == "list":
        members, lengths, codes = hash_lists(chunk, name, grammar.rule(feature))
        return ParsedColumn(members, codes, lengths)
    times = read_times(chunk, name, feature.format, required=False)
    return ParsedColumn(
        *np.unique(np.where(times == NO_TIME, times, times - times % _QUARTER_HOUR), return_inverse=True)
    )
