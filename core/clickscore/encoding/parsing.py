"""Bulk encoding's first step, which needs no vocabulary: parse raw columns into hashes, numbers, times or vectors.

Training keeps the parsed columns on disk between counting and encoding, so that it parses the log only once.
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
from clickscore.values.vectors import read_vectors

_QUARTER_HOUR = 900 * SECOND  # every zone's offset is a multiple of it
_EMPTY = np.empty(0, np.int64)


class ParsedColumn(NamedTuple):
    """One feature's parsed column.

    Every type but a number is stored as its distinct values, with a code for each row.
    """

    values: NDArray[Any]  # a number for each row; or the distinct hashes, times, vectors, or lists' members end to end
    codes: Indices = _EMPTY  # each row's index into the distinct values or lists
    lengths: NDArray[np.int64] = _EMPTY  # of the distinct lists


def parse_features(chunk: Chunk, schema: Schema, names: Iterable[str]) -> dict[str, ParsedColumn]:
    """Parse the named features' columns, in parallel."""
    names, grammar = list(names), Grammar.of(schema)
    parsed_columns = parallel_map(lambda name: _parse_column(chunk, name, schema.features[name], grammar), names)
    return dict(zip(names, parsed_columns, strict=True))


def _parse_column(chunk: Chunk, name: str, feature: Feature, grammar: Grammar) -> ParsedColumn:
    """Parse one column, by its feature's type. Times are rounded down to the quarter hour, so that few are distinct."""
    if feature.type == "number":
        return ParsedColumn(read_numbers(chunk, name))
    if feature.type == "category":
        return ParsedColumn(*hash_column(chunk, name, grammar.category))
    if feature.type == "list":
        members, lengths, codes = hash_lists(chunk, name, grammar.rule(feature))
        return ParsedColumn(members, codes, lengths)
    if feature.type == "vector":
        return ParsedColumn(*read_vectors(chunk, name, feature))
    times = read_times(chunk, name, feature.format, required=False)
    return ParsedColumn(
        *np.unique(np.where(times == NO_TIME, times, times - times % _QUARTER_HOUR), return_inverse=True)
    )
