"""Find the features that were computed from this log's own clicks.

An honest feature can predict a click rate, however sharply, but never the luck in what was clicked. So a
feature has seen the clicks if it explains each key's count much better than sampling noise allows, or if it
knows with next to no exception which keys, or which user x ad pairs, got a click at all.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from clickscore.errors import InputError
from clickscore.schema import Feature, Schema
from clickscore.values.chunks import Chunk
from clickscore.values.grammar import CURRENT
from clickscore.values.hashing import read_hashes
from clickscore.values.scalars import canonical_text, number
from clickscore_training.data.click_stats.by_column import ClicksByColumn
from clickscore_training.data.click_stats.by_key import ClicksByKey
from clickscore_training.data.click_stats.by_pair import ClicksByPair
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.gates.leak_statistics import (
    KEYS_PER_PIECE,
    LEAST_KEYS,
    Floats,
    Mask,
    beats_chance,
    each_has_a_click,
    each_outside_has_a_click,
    has_every_click,
    is_count_or_rate,
)

_COMMONEST_VALUES = 5


def leaked_columns(schema: Schema, stats: ClickStats) -> list[str]:
    leaked = {*_by_key(schema, stats.by_key), *_by_pair(schema, stats.by_pair), *_in_the_log(stats.by_column)}
    return [name for name in schema.features if name in leaked]


def _by_key(schema: Schema, tally: ClicksByKey) -> Iterator[str]:
    spans = list(tally.in_use.items())
    spans += [(entity, totals + tally.in_use[entity]) for entity, totals in tally.unused.items() if totals.any()]
    for entity, (clicks, rows, impressions) in spans:
        table = tally.tables[entity]
        shown, repeated = np.flatnonzero(rows[:-1]), rows[:-1][rows[:-1] > 0] >= 2
        has_record = np.arange(len(rows)) < len(rows) - 1
        if has_every_click(has_record, clicks, rows) and each_has_a_click(has_record & (rows > 0), clicks, rows):
            yield from table.columns  # the table has a row only for those who clicked
        clicks, rows, impressions = clicks[shown], rows[shown], impressions[shown]
        has_counts = min((clicks > 0)[repeated].sum(), (clicks < rows)[repeated].sum()) >= LEAST_KEYS
        for name in table.columns.keys() & schema.features.keys() if len(shown) else ():
            values = _ordered_values(table.columns[name].gather(shown), schema.features[name], clicks / impressions)
            counts = np.nan_to_num(values[repeated]), clicks[repeated]
            if any(
                has_every_click(inside, clicks, rows) and each_has_a_click(inside, clicks, rows)
                for inside in _splits_of_numbers(values)
            ) or (has_counts and any(beats_chance(*counts, own[repeated]) for own in (impressions, rows))):
                yield name


def _by_pair(schema: Schema, tally: ClicksByPair) -> Iterator[str]:
    for (name, _), pairs in tally.tallies.items():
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
        tests = [each_has_a_click] + [has_every_click] * (not is_single)
        tests += [each_outside_has_a_click] * (is_static and not is_single)
        if any(test(inside, clicks, rows) for inside in splits for test in tests) or (
            is_static and values.dtype == np.float64 and is_count_or_rate(np.nan_to_num(values), clicks, rows)
        ):
            yield name


def _in_the_log(tally: ClicksByColumn) -> Iterator[str]:
    for keys, columns in tally.tallies.items():
        clicks, rows = columns.counts()
        for name in columns.features.keys() - keys:
            values, is_static = columns.lowest(name)
            if (
                len(keys) != 1 and any(each_has_a_click(inside, clicks, rows) for inside in _splits_of_numbers(values))
            ) or (is_static and is_count_or_rate(np.nan_to_num(values), clicks, rows)):
                yield name


def _splits_of_numbers(values: Floats) -> list[Mask]:
    """The values that are there at all, and those above the lowest, such as counts above zero."""
    is_given = ~np.isnan(values)
    return [is_given, values > values[is_given].min(initial=np.inf)]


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
        means: Floats = np.where(sizes >= KEYS_PER_PIECE, np.bincount(groups, rates) / sizes, rates.mean())[groups]
        return means
