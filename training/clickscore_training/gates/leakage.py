"""Find the features that were computed from this log's own clicks.

An honest feature can predict a click rate, however sharply, but never the luck in what was clicked. So a
feature has seen the clicks if it explains each key's count much better than sampling noise allows, or if it
knows with next to no exception which keys, or which user x ad pairs, got a click at all.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore.errors import InputError
from clickscore.schema import Feature, Schema
from clickscore.values.chunks import Chunk
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import read_hashes
from clickscore.values.scalars import canonical_text, number
from clickscore_training.data.click_stats.by_key import ClicksByKey

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_LEAST_KEYS = 20
_KEYS_PER_PIECE, _MOST_PIECES = 25, 40
# Looser figures would catch blurrier leaks, and hold honest features that are nearly certain.
_EXCEPTIONS = 0.001  # the share that still counts as none
_SUREST_HONEST_RATE, _MIN_EXPECTED_MISSES = 0.95, 10
_MIN_CLICKS, _MIN_ROWS_WITHOUT = 100, 500
_COMMONEST_VALUES = 5


def leaked_columns(schema: Schema, tally: ClicksByKey) -> list[str]:
    leaked = {*_by_key(schema, tally), *_by_pair(schema, tally), *_in_the_log(tally)}
    return [name for name in schema.features if name in leaked]


def _by_key(schema: Schema, tally: ClicksByKey) -> Iterator[str]:
    spans = list(tally.in_use.items())
    spans += [(entity, totals + tally.in_use[entity]) for entity, totals in tally.unused.items() if totals.any()]
    for entity, (clicks, rows, impressions) in spans:
        table = tally.tables[entity]
        shown, repeated = np.flatnonzero(rows[:-1]), rows[:-1][rows[:-1] > 0] >= 2
        has_record = np.arange(len(rows)) < len(rows) - 1
        if _has_every_click(has_record, clicks, rows) and _each_has_a_click(has_record & (rows > 0), clicks, rows):
            yield from table.columns  # the table has a row only for those who clicked
        clicks, rows, impressions = clicks[shown], rows[shown], impressions[shown]
        has_counts = min((clicks > 0)[repeated].sum(), (clicks < rows)[repeated].sum()) >= _LEAST_KEYS
        for name in table.columns.keys() & schema.features.keys() if len(shown) else ():
            values = _ordered_values(table.columns[name].gather(shown), schema.features[name], clicks / impressions)
            counts = np.nan_to_num(values[repeated]), clicks[repeated]
            if any(
                _has_every_click(inside, clicks, rows) and _each_has_a_click(inside, clicks, rows)
                for inside in _splits_of_numbers(values)
            ) or (has_counts and any(_beats_chance(*counts, own[repeated]) for own in (impressions, rows))):
                yield name


def _by_pair(schema: Schema, tally: ClicksByKey) -> Iterator[str]:
    for (name, _), pairs in tally.pairs.tallies.items():
        values = pairs.table["value"].to_numpy()
        clicks, rows = (pairs.table[column].to_numpy().astype(np.float64) for column in ("clicks", "rows"))
        if values.dtype == np.uint64:
            distinct, counts = np.unique(values, return_counts=True)
            splits = [values != value for value in distinct[np.argsort(-counts)[:_COMMONEST_VALUES]]]
        else:
            splits = [values] if values.dtype == bool else _splits_of_numbers(values)
        is_single = schema.features[name].is_single and name not in schema.map_features
        # A pair's running count has a value for each stretch between its clicks, and each stretch ends with one.
        is_static = pairs.table["pair"].n_unique() >= 0.99 * len(pairs.table)
        tests = [_each_has_a_click] + [_has_every_click] * (not is_single)
        tests += [_each_outside_has_a_click] * (is_static and not is_single)
        if any(test(inside, clicks, rows) for inside in splits for test in tests) or (
            is_static and values.dtype == np.float64 and _is_count_or_rate(np.nan_to_num(values), clicks, rows)
        ):
            yield name


def _in_the_log(tally: ClicksByKey) -> Iterator[str]:
    for keys, columns in tally.pairs.of_log_columns.items():
        clicks, rows = columns.counts()
        for name in columns.features.keys() - keys:
            values, is_static = columns.lowest(name)
            if (
                len(keys) != 1 and any(_each_has_a_click(inside, clicks, rows) for inside in _splits_of_numbers(values))
            ) or (is_static and _is_count_or_rate(np.nan_to_num(values), clicks, rows)):
                yield name


def _splits_of_numbers(values: Floats) -> list[Mask]:
    """The values that are there at all, and those above the lowest, such as counts above zero."""
    is_given = ~np.isnan(values)
    return [is_given, values > values[is_given].min(initial=np.inf)]


def _has_every_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """Whether the groups that are not `inside` are many, and have no click."""
    is_shown = clicks.sum() >= _MIN_CLICKS and rows[~inside].sum() >= max(_MIN_ROWS_WITHOUT, 0.1 * rows.sum())
    return bool(is_shown and clicks[~inside].sum() <= _EXCEPTIONS * clicks.sum())


def _each_has_a_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """Whether no group `inside` went without a click, although at their click rate many should have."""
    if not inside.any() or not (clicks[~inside] == 0).any():
        return False
    rate = min(clicks[inside].sum() / rows[inside].sum(), _SUREST_HONEST_RATE)
    expected, tolerated = ((1 - rate) ** rows[inside]).sum(), _EXCEPTIONS / (1 - _SUREST_HONEST_RATE)
    return bool(expected >= _MIN_EXPECTED_MISSES and (clicks[inside] == 0).sum() <= tolerated * expected)


def _each_outside_has_a_click(inside: Mask, clicks: Floats, rows: Floats) -> bool:
    """As a list of the ads that a user passed over would have it."""
    return _each_has_a_click(~inside, clicks, rows)


def _is_count_or_rate(values: Floats, clicks: Floats, rows: Floats) -> bool:
    """Pairs shown once can only be told apart perfectly; those shown more often have a count to explain."""
    once, more = rows == 1, rows > 1
    if min(clicks[once].sum(), (1 - clicks[once]).sum()) >= _MIN_CLICKS and (
        roc_auc_score(clicks[once], values[once]) >= 1 - _EXCEPTIONS / 10
    ):
        return True
    is_varied = min((clicks > 0)[more].sum(), (clicks < rows)[more].sum()) >= _LEAST_KEYS
    return bool(is_varied and _beats_chance(values[more], clicks[more], rows[more]))


def _ordered_values(column: pl.Series, feature: Feature, rates: Floats) -> Floats:
    """Numbers and times as they are, and lists by their length; NaN for missing.

    Other values go by the mean click rate of their keys, where many keys share them.
    """
    chunk, rule = Chunk({"": column}, "", np.arange(len(column))), CURRENT.rule(feature)
    if not feature.is_single:
        return chunk.floats("", (lambda value: len(rule(value))) if feature.type == "list" else rule)
    try:
        return chunk.floats("", number)
    except InputError:
        hashes = read_hashes(chunk, "", canonical_text)
        _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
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
