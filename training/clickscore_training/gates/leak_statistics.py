"""The statistical tests of the leakage gate.

An honest feature can predict a click rate, however sharply, but never the labels' sampling noise. Each test asks
whether a feature predicts that luck. None holds a feature merely for a high AUC, unless that is all but perfect.

The tests work on groups of rows, such as all of one user's rows. Every array has an entry for each group:

- `clicks` and `row_counts`: how many clicks and rows it has;
- `values`: the feature as one number;
- `flagged`: whether the feature singles it out, say by a count above zero, or by listing the pair's ad.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# How sure a feature must be. Looser figures catch blurrier leaks, and hold honest features that are nearly certain.
_EXCEPTION_SHARE = 0.001  # the share of exceptions that still counts as none; more is looser
_MAX_HONEST_AUC = 1 - _EXCEPTION_SHARE / 10  # on groups of one row; less is looser
_MAX_LEAKY_VARIANCE = 0.5  # the residual variance, as a share of sampling noise, that only a leak gets; more is looser

# The highest click rate that flagged groups are taken to have. Less expects more misses of them, so it finds leaks
# among fewer groups, and holds more honest features whose rate is higher.
_MAX_HONEST_RATE = 0.95

# How much evidence a test needs. Less finds leaks in smaller logs, and holds more honest features by chance.
_MIN_CLICKS = 100
_MIN_UNFLAGGED_ROWS, _MIN_UNFLAGGED_SHARE = 500, 0.1
_MIN_EXPECTED_MISSES = 10  # flagged groups that chance should have left without a click
_MIN_INFORMATIVE_GROUPS = 20  # groups with a click, and groups with a non-click
_STANDARD_ERRORS = 4  # by which a residual variance must be too small

# The pieces of a piecewise fit. More and smaller ones follow a more curved feature, and use up degrees of freedom.
_GROUPS_PER_PIECE, _MAX_PIECES = 25, 40


def flagged_hold_every_click(flagged: Mask, clicks: Floats, row_counts: Floats) -> bool:
    """Whether the groups that are not flagged have many rows, and yet next to no clicks.

    It detects a feature that marks everything that was clicked, such as a list of clicked ads, even with other ads
    mixed in. An honest feature passes because what it rates as unlikely is still clicked now and then.
    """
    min_unflagged_rows = max(_MIN_UNFLAGGED_ROWS, _MIN_UNFLAGGED_SHARE * row_counts.sum())
    has_evidence = clicks.sum() >= _MIN_CLICKS and row_counts[~flagged].sum() >= min_unflagged_rows
    return bool(has_evidence and clicks[~flagged].sum() <= _EXCEPTION_SHARE * clicks.sum())


def flagged_all_have_a_click(flagged: Mask, clicks: Floats, row_counts: Floats) -> bool:
    """Whether next to no flagged group went without a click, although at their click rate many should have.

    It detects a feature that marks only what was clicked, such as a user's last three clicks. An honest feature passes
    because at a click rate p, a group of n rows still has no click with probability (1 - p)^n. Rates that differ
    between groups only make such misses commoner. The rate is capped, since a leak drives the observed one to 1.
    """
    if not flagged.any() or not (clicks[~flagged] == 0).any():  # if all others have a click too, the flag says nothing
        return False
    rate = min(clicks[flagged].sum() / row_counts[flagged].sum(), _MAX_HONEST_RATE)
    expected_misses = ((1 - rate) ** row_counts[flagged]).sum()
    # Of the expected misses. For groups of one row at the capped rate, that is `_EXCEPTION_SHARE` of the groups.
    tolerated_share = _EXCEPTION_SHARE / (1 - _MAX_HONEST_RATE)
    misses = (clicks[flagged] == 0).sum()
    return bool(expected_misses >= _MIN_EXPECTED_MISSES and misses <= tolerated_share * expected_misses)


def unflagged_all_have_a_click(flagged: Mask, clicks: Floats, row_counts: Floats) -> bool:
    """`flagged_all_have_a_click` for the other groups. It detects a list of the ads that a user passed over."""
    return flagged_all_have_a_click(~flagged, clicks, row_counts)


def is_count_or_rate(values: Floats, clicks: Floats, row_counts: Floats) -> bool:
    """Whether a feature that is constant within each group is that group's click count or click rate.

    A group of one row has only its label, which such a feature ranks perfectly. An honest one passes because some
    likely rows go unclicked. Larger groups have a count to explain, and go to `beats_sampling_noise`.
    """
    single, repeated = row_counts == 1, row_counts > 1
    has_both_labels = min(clicks[single].sum(), (1 - clicks[single]).sum()) >= _MIN_CLICKS
    if has_both_labels and roc_auc_score(clicks[single], values[single]) >= _MAX_HONEST_AUC:
        return True
    values, clicks, row_counts = values[repeated], clicks[repeated], row_counts[repeated]
    return has_enough_groups(clicks, row_counts) and beats_sampling_noise(values, clicks, row_counts)


def has_enough_groups(clicks: Floats, row_counts: Floats) -> bool:
    """Whether enough groups have a click, and enough a non-click, for `beats_sampling_noise` to be trusted."""
    return bool(_count_informative(clicks, row_counts) >= _MIN_INFORMATIVE_GROUPS)


def _count_informative(clicks: Floats, trials: Floats) -> int:
    """The number of groups with a click, or of those with a non-click, whichever is less."""
    return int(min((clicks > 0).sum(), (clicks < trials).sum()))


def beats_sampling_noise(values: Floats, clicks: Floats, trials: Floats) -> bool:
    """Whether a feature predicts the groups' click counts more closely than their true click rates could.

    It detects a count, a rate or a smoothed rate that was taken over these very rows. A group with n trials and a
    true rate p gets a binomial count, whose variance is p(1 - p) for each trial. An honest feature knows p at best, so
    no fit to it leaves less than that. A leak knows the count itself, and leaves next to nothing.

    Every group needs more than one trial.
    """
    # c(n - c) / (n(n - 1)) is the unbiased estimate of p(1 - p) from c clicks in n trials.
    noise = float(np.mean(clicks * (trials - clicks) / (trials - 1) / trials))
    num_pieces = int(np.clip(len(values) // _GROUPS_PER_PIECE, 1, _MAX_PIECES))
    edges = np.unique(np.quantile(values, np.linspace(0, 1, num_pieces + 1)[1:-1]))
    with_feature = _residual_variance(values, np.searchsorted(edges, values), clicks, trials)
    # Counts may be steadier than binomial ones anyway, as when each group has one click. The feature is not why.
    without_feature = _residual_variance(np.zeros_like(values), np.zeros(len(values), np.int64), clicks, trials)
    # The logarithm of a variance that is estimated from k groups has a standard error of about sqrt(2 / k).
    margin = np.exp(-_STANDARD_ERRORS * np.sqrt(2 / _count_informative(clicks, trials)))
    return bool(with_feature < min(noise, without_feature) * _MAX_LEAKY_VARIANCE * margin)


def _residual_variance(values: Floats, pieces: NDArray[np.int64], clicks: Floats, trials: Floats) -> float:
    """The variance for each trial that is left after fitting clicks to a feature x and the trials n.

    Within each piece of x's range, it fits a linear combination of 1, n, x and xn by least squares. That is exact for
    a count (clicks = x), a rate (clicks = xn), and a smoothed rate x = (clicks + a) / (n + b), for which clicks =
    xn + bx - a. The pieces let it follow a transform of those too, such as a logarithm. Fitted terms are deducted from
    the degrees of freedom, so overfitting does not lower the result.
    """
    squared_error = 0.0
    degrees_of_freedom = 0
    for piece in np.unique(pieces):
        in_piece = pieces == piece
        n = trials[in_piece]
        x = values[in_piece] / (np.abs(values[in_piece]).max() or 1)  # first, so that squaring cannot overflow
        x = (x - x.mean()) / (x.std() or 1)
        # A count's variance grows with n, so dividing by sqrt(n) gives every group the same weight.
        terms = np.column_stack([np.ones_like(n), n, x, x * n]) / np.sqrt(n)[:, None]
        target = clicks[in_piece] / np.sqrt(n)
        coefficients, _, rank, _ = np.linalg.lstsq(terms, target, rcond=None)
        squared_error += float(np.sum((target - terms @ coefficients) ** 2))
        degrees_of_freedom += len(n) - int(rank)
    return squared_error / degrees_of_freedom if degrees_of_freedom else np.inf
