"""The half of bulk encoding that needs no vocabulary: a column's raw values as hashes, numbers or times.

Training keeps readings on disk between counting and encoding, so that it parses the log only once.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import in_parallel
from clickscore.data.chunks import Chunk, Indices
from clickscore.data.hashing import hash_column, hash_lists
from clickscore.data.times import SECOND, read_times
from clickscore.data.values import canonical_text, read_numbers
from clickscore.schema import Feature, Schema

NO_TIME = np.iinfo(np.int64).min

_QUARTER_HOUR = 900 * SECOND  # every zone's offset is a multiple of it
_NONE = np.empty(0, np.int64)


class Reading(NamedTuple):
    values: NDArray[Any]  # a number for each row; or the distinct hashes, times, or lists' members end to end
    codes: Indices = _NONE  # each row's index into the distinct values or lists
    lengths: NDArray[np.int64] = _NONE  # of the distinct lists


def read_features(chunk: Chunk, schema: Schema, names: Iterable[str]) -> dict[str, Reading]:
    names = list(names)
    return dict(zip(names, in_parallel(lambda name: _read(chunk, name, schema.features[name]), names), strict=True))


def _read(chunk: Chunk, name: str, feature: Feature) -> Reading:
    if feature.type == "number":
        return Reading(read_numbers(chunk, name))
    if feature.type == "category":
        return Reading(*hash_column(chunk, name))
    if feature.type == "list":
        members, lengths, codes = hash_lists(chunk, name, feature)
        return Reading(members, codes, lengths)
    return Reading(*np.unique(_quarter_hours(chunk, name), return_inverse=True))


def _quarter_hours(chunk: Chunk, name: str) -> NDArray[np.int64]:
    is_given = chunk.columns[name].is_not_null().to_numpy()
    if not chunk.columns[name].dtype.is_integer():
        texts, codes = chunk.convert(name, canonical_text)
        is_given = np.array([text is not None for text in texts])[codes]
    times = np.full(len(chunk), NO_TIME)
    times[is_given] = read_times(chunk.only([name]).where(is_given), name) // _QUARTER_HOUR * _QUARTER_HOUR
    return times
