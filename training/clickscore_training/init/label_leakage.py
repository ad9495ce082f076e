"""Columns of the log that say whether the ad was clicked."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile

_TOO_GOOD_AUC = 0.9  # whole models of real clicks reach about 0.8
_FEW_GROUPS, _LEAST_ROWS, _NEARLY_ALWAYS = 25, 20, 0.97


def why_it_leaks(column: ColumnProfile, clicks: NDArray[np.bool_]) -> str | None:
    groups, half = column.groups(), np.arange(len(clicks)) % 2 == 0
    if _LEAST_ROWS <= clicks[~half].sum() <= (~half).sum() - _LEAST_ROWS:
        seen, clicked = (np.bincount(groups[half], weights, groups.max() + 1) for weights in (None, clicks[half]))
        auc = roc_auc_score(clicks[~half], ((clicked + clicks.mean()) / (seen + 1))[groups[~half]])
        if auc >= _TOO_GOOD_AUC:
            return f"gives away the label: AUC {auc:.2f} on its own"
    rows, clicked = np.bincount(groups), np.bincount(groups, clicks)
    certain = (rows >= _LEAST_ROWS) & (clicked >= _NEARLY_ALWAYS * rows)
    matters = certain.any() if len(rows) <= 3 else clicked[certain].sum() > 0.05 * clicks.sum()
    if len(rows) <= _FEW_GROUPS and matters and clicks.mean() < 0.7:
        return "gives away the label: some of its values nearly always come with a click"
    unusual = clicks[column.codes != np.bincount(column.codes[~clicks]).argmax()]
    if len(unusual) >= _LEAST_ROWS and unusual.mean() >= _NEARLY_ALWAYS and clicks.mean() < 0.7:
        return "gives away the label: without a click, it (nearly) always has one value"
    if hints.suggests(column.name, hints.OUTCOME) and not hints.suggests(column.name, hints.CONTEXT | hints.LIST):
        return "may give away the label: by its name, it is known only after the ad is shown"
    return None
