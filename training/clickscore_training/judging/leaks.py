"""Find a table column that was computed from this log's own clicks.

An honest column can predict a key's click rate, but never the luck in its click count. So if a
column explains the counts much better than sampling noise allows, it has seen them.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from clickscore.data.chunks import Chunk
from clickscore.data.hashing import read_hashes
from clickscore.data.values import number
from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore_training.dataset.tallies import ClicksByKey

Floats = NDArray[np.float64]

_LEAST_KEYS = 20
_KEYS_PER_PIECE, _MOST_PIECES = 25, 40


def leaked_columns(schema: Schema, tally: ClicksByKey) -> Iterator[str]:
    for entity, table in tally.tables.items():
        keys = np.flatnonzero(tally.rows[entity] >= 2)
        clicks, rows, impressions = (each[entity][keys] for each in (tally.clicks, tally.rows, tally.impressions))
        if min((clicks > 0).sum(), (clicks < rows).sum()) < _LEAST_KEYS:
            continue
        for name, column in table.columns.items():
            if name in schema.features and schema.features[name].is_single:
                values = _ordered_values(column.gather(keys), clicks / impressions)
                if any(_beats_chance(values, clicks, shown) for shown in (impressions, rows)):
                    yield name


def _ordered_values(column: pl.Series, rates: Floats) -> Floats:
    """Numbers as they are; other values by the mean click rate of their keys, where many keys share them."""
    chunk = Chunk({"": column}, "", np.arange(len(column)))
    try:
        return np.nan_to_num(chunk.floats("", number))
    except InputError:
        _, groups, sizes = np.unique(read_hashes(chunk, ""), return_inverse=True, return_counts=True)
        means: Floats = np.where(sizes >= _KEYS_PER_PIECE, np.bincount(groups, rates) / sizes, rates.mean())[groups]
        return means


def _beats_chance(values: Floats, clicks: Floats, shown: Floats) -> bool:
    """Fit the counts, piece by piece, to a form that covers a count, a rate and a smoothed rate."""
    noise = float(np.mean(clicks * (shown - clicks) / (shown - 1) / shown))
    pieces = int(np.clip(len(values) // _KEYS_PER_PIECE, 1, _MOST_PIECES))
    edges = np.unique(np.quantile(values, np.linspace(0, 1, pieces + 1)[1:-1]))
    with_column = _unexplained(values, np.searchsorted(edges, values), clicks, shown)
    without = _unexplained(np.zeros_like(values), np.zeros(len(values), np.int64), clicks, shown)
    informative_keys = min((clicks > 0).sum(), (clicks < shown).sum())
    return bool(with_column < min(noise, without) * 0.5 * np.exp(-4 * np.sqrt(2 / informative_keys)))


def _unexplained(values: Floats, pieces: NDArray[np.int64], clicks: Floats, shown: Floats) -> float:
    """The residual variance for each impression, allowing for the number of fitted terms."""
    squares, freedom = 0.0, 0
    for piece in np.unique(pieces):
        own = pieces == piece
        x, n = values[own] / (np.abs(values[own]).max() or 1), shown[own]
        x = (x - x.mean()) / (x.std() or 1)
        terms, target = (
            np.column_stack([np.ones_like(n), n, x, x * n]) / np.sqrt(n)[:, None],
            clicks[own] / np.sqrt(n),
        )
        fitted, _, rank, _ = np.linalg.lstsq(terms, target, rcond=None)
        squares, freedom = (
            squares + float(np.sum((target - terms @ fitted) ** 2)),
            freedom + len(n) - int(rank),
        )
    return squares / freedom if freedom else np.inf
