"""The leakage gate: finds the features that were computed from this log's own clicks.

Such a feature, say a user's click rate exported at the log's end, looks excellent on validation rows and is of little
use in serving. It gives itself away by explaining each group's click count much better than sampling noise allows, or
by knowing with next to no exception which keys, or which user x ad pairs, got a click at all.

`data.click_stats` gathers the counts, and `leak_statistics` has the tests. This module picks the tests for each kind
of feature. A leak that is blurred can pass, such as a rate that was counted over more rows than the log has.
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
    Floats,
    Mask,
    beats_sampling_noise,
    flagged_all_have_a_click,
    flagged_hold_every_click,
    has_enough_groups,
    is_count_or_rate,
    unflagged_all_have_a_click,
)

# A map's commonest categories, each of which is tried as the one that means "no click". More finds a rarer one, and
# gives an honest feature more chances to fail.
_MAX_CATEGORIES_TRIED = 5
# Keys that must share a category for it to be replaced by their mean click rate. With fewer, that mean would itself
# leak each key's clicks, and honest categories would fail. With more, leaks with many categories go unseen.
_MIN_KEYS_PER_CATEGORY = 25


def leaked_columns(schema: Schema, stats: ClickStats) -> list[str]:
    """The names of the features that leak the label, in the schema's order."""
    leaked = {
        *_leaks_by_key(schema, stats.by_key),
        *_leaks_by_pair(schema, stats.by_pair),
        *_leaks_in_log_columns(stats.by_column),
    }
    return [name for name in schema.features if name in leaked]


def _leaks_by_key(schema: Schema, stats: ClicksByKey) -> Iterator[str]:
    """Yield the columns of entity tables that know their keys' clicks, in the rows in use or in the whole log."""
    periods = list(stats.in_use.items())
    periods += [(entity, totals + stats.in_use[entity]) for entity, totals in stats.unused.items() if totals.any()]
    for entity, (clicks, row_counts, impressions) in periods:
        table = stats.tables[entity]
        in_table = np.arange(len(row_counts)) < len(row_counts) - 1  # the last entry is for keys that the table lacks
        if flagged_hold_every_click(in_table, clicks, row_counts) and flagged_all_have_a_click(
            in_table & (row_counts > 0), clicks, row_counts
        ):
            yield from table.columns  # the table has only those who clicked, so having any value is the leak
        logged = np.flatnonzero(row_counts[:-1])  # the table's keys that are in the log
        if not len(logged):
            continue
        clicks, row_counts, impressions = clicks[logged], row_counts[logged], impressions[logged]
        for name in table.columns.keys() & schema.features.keys():
            values = _as_numbers(table.columns[name].gather(logged), schema.features[name], clicks / impressions)
            if _marks_keys_with_clicks(values, clicks, row_counts) or _explains_key_counts(
                values, clicks, row_counts, impressions
            ):
                yield name


def _marks_keys_with_clicks(values: Floats, clicks: Floats, row_counts: Floats) -> bool:
    """Whether a column flags exactly the keys that have a click, as the time of a user's last click does.

    Both directions must hold, since an honest column may meet one: it may mark bots, which never click.
    """
    return any(
        flagged_hold_every_click(flagged, clicks, row_counts) and flagged_all_have_a_click(flagged, clicks, row_counts)
        for flagged in _flags_of_numbers(values)
    )


def _explains_key_counts(values: Floats, clicks: Floats, row_counts: Floats, impressions: Floats) -> bool:
    """Whether a column is its key's click count or click rate, taken before or after non-clicks were sampled down."""
    repeated = row_counts >= 2
    return has_enough_groups(clicks[repeated], row_counts[repeated]) and any(
        beats_sampling_noise(np.nan_to_num(values[repeated]), clicks[repeated], trials[repeated])
        for trials in (impressions, row_counts)
    )


def _leaks_by_pair(schema: Schema, stats: ClicksByPair) -> Iterator[str]:
    """Yield the maps, lists and categories that know which user x ad pairs were clicked, or how often."""
    for (name, _), tally in stats.tallies.items():
        values = tally.table["value"].to_numpy()
        clicks, row_counts = (tally.table[column].to_numpy().astype(np.float64) for column in ("clicks", "num_rows"))
        if values.dtype == np.uint64:  # a map's categories, as hashes
            distinct, counts = np.unique(values, return_counts=True)
            flags = [values != value for value in distinct[np.argsort(-counts)[:_MAX_CATEGORIES_TRIED]]]
        elif values.dtype == bool:  # whether a list holds the probe, or a category equals it
            flags = [values]
        else:  # a map's numbers
            flags = _flags_of_numbers(values)

        # An honest running count has a value for each stretch between a pair's clicks, and each stretch ends with one.
        # So the tests that it would fail are only for features that keep one value for each pair.
        is_constant = tally.is_constant()
        # A table's category names one ad for each user, so it cannot list all that they clicked or passed over.
        names_one_value = schema.features[name].is_single and name not in schema.map_features
        tests = [flagged_all_have_a_click]
        if not names_one_value:
            tests.append(flagged_hold_every_click)
            if is_constant:
                tests.append(unflagged_all_have_a_click)
        if any(test(flagged, clicks, row_counts) for flagged in flags for test in tests) or (
            is_constant and values.dtype == np.float64 and is_count_or_rate(np.nan_to_num(values), clicks, row_counts)
        ):
            yield name


def _leaks_in_log_columns(stats: ClicksByColumn) -> Iterator[str]:
    """Yield the log's own columns that know the clicks of their row, pair, user or ad.

    An honest running count passes: it varies within a group, and its lowest value dates from before the group's clicks.
    """
    for keys, tally in stats.tallies.items():
        clicks, row_counts = tally.counts()
        is_pair_or_row = len(keys) != 1
        for name in tally.features.keys() - keys:
            values, is_constant = tally.lowest(name)
            marks_clicks = is_pair_or_row and any(
                flagged_all_have_a_click(flagged, clicks, row_counts) for flagged in _flags_of_numbers(values)
            )
            if marks_clicks or (is_constant and is_count_or_rate(np.nan_to_num(values), clicks, row_counts)):
                yield name


def _flags_of_numbers(values: Floats) -> list[Mask]:
    """The two ways in which a number may flag a group: by being there at all, and by being above the lowest value."""
    is_given = ~np.isnan(values)
    return [is_given, values > values[is_given].min(initial=np.inf)]


def _as_numbers(column: pl.Series, feature: Feature, click_rates: Floats) -> Floats:
    """A table's column as one number for each key, for the tests.

    Numbers, times and numeric categories stay as they are, with NaN for missing, a list becomes its length, and a
    vector 1. Other categories are target-encoded: each becomes the mean of its keys' `click_rates`, or of all keys' if
    it has few.
    """
    if feature.type == "vector":
        return np.where(column.is_null().to_numpy(), np.nan, 1.0)
    chunk = Chunk({"": column}, "", np.arange(len(column)))
    parse = CURRENT.rule(feature)
    if not feature.is_single:
        return chunk.floats("", (lambda value: sum(map(bool, parse(value)))) if feature.type == "list" else parse)
    try:
        return chunk.floats("", number)
    except InputError:
        hashes = read_hashes(chunk, "", canonical_text)
        _, codes, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
        means = np.where(sizes >= _MIN_KEYS_PER_CATEGORY, np.bincount(codes, click_rates) / sizes, click_rates.mean())
        encoded: Floats = means[codes]
        return encoded
