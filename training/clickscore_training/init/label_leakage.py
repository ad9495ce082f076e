"""Finds columns of the log that record the click or what followed it, such as a dwell time.

These quick tests look at one column of a sample, row by row. They only leave a column out of the proposed file, where
the user can enable it, so they are readier to doubt one than `gates.leakage`, which holds a version.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile

# Lowering any of these catches more leaks, and leaves out more honest columns.
_LEAKY_AUC = 0.9  # of one column alone; whole models of real clicks reach about 0.8
_LEAKY_CLICK_RATE = 0.97  # among the rows that a column singles out
_MIN_ROWS = 20  # that any rate is taken from
_MIN_CLICK_SHARE = 0.05  # of all clicks, that the bins with a leaky click rate must hold

# Raising any of these does the same.
_MAX_BINS = 25  # in a column whose bins are tested one by one; among many, some are all clicks by chance
_MAX_FLAG_BINS = 3  # a column with so few (yes, no and missing) is exempt from `_MIN_CLICK_SHARE`
_MAX_LOG_CLICK_RATE = 0.7  # in a log that is mostly clicks, an honest value may nearly always have one


def why_it_leaks(column: ColumnProfile, clicks: NDArray[np.bool_]) -> str | None:
    """The reason to think that a column gives away the label, for the user; None if there is none."""
    bins = column.bins()
    auc = _held_out_auc(bins, clicks)
    if auc is not None and auc >= _LEAKY_AUC:
        return f"gives away the label: AUC {auc:.2f} on its own"
    if clicks.mean() < _MAX_LOG_CLICK_RATE:
        if _has_bins_of_only_clicks(bins, clicks):
            return "gives away the label: some of its values nearly always come with a click"
        if _varies_only_with_clicks(column.codes, clicks):
            return "gives away the label: without a click, it (nearly) always has one value"
    if hints.suggests(column.name, hints.OUTCOME) and not hints.suggests(column.name, hints.CONTEXT | hints.LIST):
        return "may give away the label: by its name, it is known only after the ad is shown"
    return None


def _held_out_auc(bins: NDArray[np.intp], clicks: NDArray[np.bool_]) -> float | None:
    """The AUC on the odd rows of each bin's smoothed click rate in the even rows; None if a class has too few rows.

    It is near 1 for a copy of the label. An honest column with many values gains nothing by memorizing its rows.
    """
    is_even = np.arange(len(clicks)) % 2 == 0
    if not _MIN_ROWS <= clicks[~is_even].sum() <= (~is_even).sum() - _MIN_ROWS:
        return None
    row_counts = np.bincount(bins[is_even], minlength=bins.max() + 1)
    click_counts = np.bincount(bins[is_even], clicks[is_even], minlength=bins.max() + 1)
    rates = (click_counts + clicks.mean()) / (row_counts + 1)
    return float(roc_auc_score(clicks[~is_even], rates[bins[~is_even]]))


def _has_bins_of_only_clicks(bins: NDArray[np.intp], clicks: NDArray[np.bool_]) -> bool:
    """Whether some bins of a column with few are nearly all clicks.

    It detects a flag that only a click can set, such as a purchase, which is too rare to give a high AUC. An honest
    column passes because even its best value is often not clicked.
    """
    row_counts, click_counts = np.bincount(bins), np.bincount(bins, clicks)
    if len(row_counts) > _MAX_BINS:
        return False
    is_certain = (row_counts >= _MIN_ROWS) & (click_counts >= _LEAKY_CLICK_RATE * row_counts)
    if len(row_counts) <= _MAX_FLAG_BINS:
        return bool(is_certain.any())
    return bool(click_counts[is_certain].sum() > _MIN_CLICK_SHARE * clicks.sum())


def _varies_only_with_clicks(codes: NDArray[np.intp], clicks: NDArray[np.bool_]) -> bool:
    """Whether nearly all rows are clicks, apart from those with the non-clicks' commonest value.

    It detects a column that is filled in only after a click, such as a landing page, however rare each of its values
    is. An honest column passes because it varies among non-clicks too.
    """
    usual = np.bincount(codes[~clicks]).argmax()
    other_clicks = clicks[codes != usual]
    return bool(len(other_clicks) >= _MIN_ROWS and other_clicks.mean() >= _LEAKY_CLICK_RATE)
