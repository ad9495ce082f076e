"""The demo's synthetic ad log. Users click what suits them, which no single column shows."""

from pathlib import Path

import numpy as np
import polars as pl

from clickscore.runtime.session import probabilities

USERS, ADS, IMPRESSIONS = 1000, 200, 60_000

_TOPICS = np.array(["sport", "travel", "food", "games", "music", "cars"])
_DEVICES, _FORMATS = np.array(["phone", "tablet", "desktop"]), np.array(["video", "image", "text"])
_TAGS = np.array(["sale", "new", "local", "premium", "free_shipping"])
_START, _WEEK = 1_767_225_600, 7 * 86_400

EXPERIMENT = """\
# A synthetic ad log, made by `clickscore demo`.
name: demo
data:
  train: clicks.csv
  label: click
  time: time
entities:
  user: {key: user_id, table: users.csv}
  ad: {key: ad_id, table: ads.csv}
context:
  user_id: category
  device: category
  user.interest: category
  user.age: number
candidate:
  ad_id: category
  ad.topic: category
  ad.format: category
  ad.price: number
  ad.tags: {type: list, separator: "|"}
model: {type: xdeepfm, dim: 8, cin: [16, 16], mlp: [64, 32]}
"""


def write_demo(folder: Path) -> Path:
    """Write the log, its tables and an experiment file, and return the last."""
    random = np.random.default_rng(0)
    interest, age = random.integers(len(_TOPICS), size=USERS), random.integers(18, 70, USERS)
    topic, ad_format = random.integers(len(_TOPICS), size=ADS), random.integers(len(_FORMATS), size=ADS)
    price, has_tag = random.lognormal(3, 1, ADS).round(2), random.random((ADS, len(_TAGS))) < 0.3
    user, ad = random.integers(USERS, size=IMPRESSIONS), random.integers(ADS, size=IMPRESSIONS)
    device = random.integers(len(_DEVICES), size=IMPRESSIONS)
    logits = (
        -3.2
        + 2.0 * (interest[user] == topic[ad])
        + 0.9 * (device == ad_format[ad])
        + 0.6 * np.sign(age[user] - 40) * np.sign(price[ad] - 20)
        + 0.4 * has_tag[ad, 0]
        + random.normal(0, 0.3, ADS)[ad]
    )
    tables = {
        "users": {"user_id": np.arange(USERS), "interest": _TOPICS[interest], "age": age},
        "ads": {
            "ad_id": np.arange(ADS),
            "topic": _TOPICS[topic],
            "format": _FORMATS[ad_format],
            "price": price,
            "tags": np.array(["|".join(_TAGS[own]) for own in has_tag]),
        },
        "clicks": {
            "time": np.sort(random.integers(_START, _START + _WEEK, IMPRESSIONS)),
            "user_id": user,
            "device": _DEVICES[device],
            "ad_id": ad,
            "click": (random.random(IMPRESSIONS) < probabilities(logits)).astype(int),
        },
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")
    (folder / "demo.yaml").write_text(EXPERIMENT)
    return folder / "demo.yaml"
