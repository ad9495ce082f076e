"""A synthetic log whose true click and conversion probabilities are known, and whose conversions arrive late."""

import numpy as np
import polars as pl

DAY, START = 86_400, 1_700_000_000
MAX_DELAY_DAYS = 7


def impressions(num_rows, days, seed, first_day=0, users=2000, ads=300, click_logit=-3.0, conversion_logit=-2.0):
    """Rows with their truth. `seed` fixes the users and the ads, and `first_day` varies the rows.

    The two probabilities share some of an ad's and a user's effects. Better ads get better positions, which get more
    clicks. `true_click` is at position 0. A conversion arrives up to 7 days later, and 2 on average.
    """
    world, random = np.random.default_rng(seed), np.random.default_rng([seed, first_day, 1])
    (ad_click, ad_own), (user_click, user_own) = world.normal(size=(2, ads)), world.normal(size=(2, users))
    click_match, conversion_match = world.normal(size=(2, 5, 8))
    user, ad = random.integers(users, size=num_rows), (ads * random.random(num_rows) ** 2).astype(int)
    segment, topic = user % 5, ad % 8
    position = np.clip(np.round(1 - 0.5 * ad_click[ad] + random.normal(size=num_rows)), 0, 3).astype(int)
    clicks = click_logit + 0.6 * ad_click[ad] + 0.4 * user_click[user] + 0.5 * click_match[segment, topic]
    conversions = conversion_logit + 0.7 * ad_own[ad] - 0.3 * ad_click[ad] + 0.3 * user_own[user]
    true_conversion = _sigmoid(conversions + 0.5 * conversion_match[segment, topic])
    click = random.random(num_rows) < _sigmoid(clicks - 0.3 * position)
    time = START + DAY * first_day + np.sort(random.integers(days * DAY, size=num_rows))
    return pl.DataFrame(
        {
            "time": time,
            "user_id": user,
            "segment": segment,
            "ad_id": ad,
            "topic": topic,
            "position": position,
            "click": click.astype(int),
            "converts": click & (random.random(num_rows) < true_conversion),
            "arrives": time + DAY * np.minimum(random.exponential(2, num_rows), MAX_DELAY_DAYS),
            "true_click": _sigmoid(clicks),
            "true_conversion": true_conversion,
        }
    )


def as_logged(rows, negative_rate=1.0):
    """The log at its last row's time: some non-clicks, and `bought` left empty unless a conversion has arrived."""
    is_kept = pl.Series(np.random.default_rng(0).random(len(rows)) < negative_rate) | (rows["click"] == 1)
    bought = pl.when(pl.col("converts") & (pl.col("arrives") <= rows["time"].max())).then(1)
    return rows.filter(is_kept).with_columns(bought=bought).drop("converts", "arrives", "true_click", "true_conversion")


def predicted_over_true(rows, conversions):
    """Conversions that are predicted for the rows' expected clicks, over those that are truly expected."""
    return float(rows["true_click"].dot(pl.Series(conversions)) / rows["true_click"].dot(rows["true_conversion"]))


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


EXPERIMENT = """
name: ads
data: {train: log.parquet, label: click, time: time, conversion: bought, conversion_delay: 7d}
context: {user_id: category, segment: category}
candidate: {ad_id: category, topic: category}
bias: {position: {type: category, default: 0}}
model: {type: dnn}
"""
