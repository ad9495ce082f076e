"""The statistical tests of the leakage gate."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

LEAST_KEYS = 20
KEYS_PER_PIECE, _MOST_PIECES = 25, 40
# Looser figures would catch blurrier leaks, and hold honest features that are nearly certain.
_EXCEPTIONS = 0.001  # the share that still counts as none
_SUREST_HONEST_RATE, _MIN_EXPECTED_MISSES = 0.95, 10
_MIN_CLICKS, _MIN_ROWS_WITHOUT = 100, 500


def has_every_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """Whether the groups that are not `inside` are many, and have no click."""
    is_shown = clicks.sum() >= _MIN_CLICKS and rows[~inside].sum() >= max(_MIN_ROWS_WITHOUT, 0.1 * rows.sum())
    return bool(is_shown and clicks[~inside].sum() <= _EXCEPTIONS * clicks.sum())


def each_has_a_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """Whether no group `inside` went without a click, although at their click rate many should have."""
    if not inside.any() or not (clicks[~inside] == 0).any():
        return False
    rate = min(clicks[inside].sum() / rows[inside].sum(), _SUREST_HONEST_RATE)
    expected, tolerated = ((1 - rate) ** rows[inside]).sum(), _EXCEPTIONS / (1 - _SUREST_HONEST_RATE)
    return bool(expected >= _MIN_EXPECTED_MISSES and (clicks[inside] == 0).sum() <= tolerated * expected)


def each_outside_has_a_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """As a list of the ads that a user passed over would have it."""
    return each_has_a_click(~inside, clicks, rows)


def is_count_or_rate(values: Floats, clicks: Floats, rows: Floats) -> bool:
    """Pairs shown once can only be told apart perfectly; those shown more often have a count to explain."""
    once, more = rows == 1, rows > 1
    if min(clicks[once].sum(), (1 - clicks[once]).sum()) >= _MIN_CLICKS and (
        roc_auc_score(clicks[once], values[once]) >= 1 - _EXCEPTIONS / 10
    ):
        return True
    is_varied = min((clicks > 0)[more].sum(), (clicks < rows)[more].sum()) >= LEAST_KEYS
    return bool(is_varied and beats_chance(values[more], clicks[more], rows[more]))


def beats_chance(values: Floats, clicks: Floats, shown: Floats) -> bool:
    """Fit the counts, piece by piece, to a form that covers a count, a rate and a smoothed rate."""
    noise = float(np.mean(clicks * (shown - clicks) / (shown - 1) / shown))
    pieces = int(np.clip(len(values) // KEYS_PER_PIECE, 1, _MOST_PIECES))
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
