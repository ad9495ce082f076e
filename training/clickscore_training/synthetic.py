"""Generates the demo's synthetic ad log, its tables and its experiment file.

Clicks depend mostly on how well an ad suits its user, which no single column shows. So a model must learn interactions.
"""

from pathlib import Path

import numpy as np
import polars as pl

from clickscore.runtime.session import probabilities

# The demo's size. More impressions for each user and ad give a better model, and a longer wait for it.
_NUM_USERS = 1000
_NUM_ADS = 200
_NUM_IMPRESSIONS = 60_000

_TOPICS = np.array(["sport", "travel", "food", "games", "music", "cars"])
_DEVICES = np.array(["phone", "tablet", "desktop"])
_FORMATS = np.array(["video", "image", "text"])  # each does best on the device with the same index
_TAGS = np.array(["sale", "new", "local", "premium", "free_shipping"])
_START = 1_767_225_600  # 2026-01-01 00:00 UTC, in epoch seconds
_WEEK = 7 * 86_400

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
    """Write the log, its tables and an experiment file, the same every time, and return the last one's path."""
    random = np.random.default_rng(0)
    interest = random.integers(len(_TOPICS), size=_NUM_USERS)
    age = random.integers(18, 70, _NUM_USERS)

    topic = random.integers(len(_TOPICS), size=_NUM_ADS)
    ad_format = random.integers(len(_FORMATS), size=_NUM_ADS)
    price = random.lognormal(3, 1, _NUM_ADS).round(2)
    has_tag = random.random((_NUM_ADS, len(_TAGS))) < 0.3

    user = random.integers(_NUM_USERS, size=_NUM_IMPRESSIONS)
    ad = random.integers(_NUM_ADS, size=_NUM_IMPRESSIONS)
    device = random.integers(len(_DEVICES), size=_NUM_IMPRESSIONS)
    logits = (
        -3.2
        + 2.0 * (interest[user] == topic[ad])
        + 0.9 * (device == ad_format[ad])
        + 0.6 * np.sign(age[user] - 40) * np.sign(price[ad] - 20)  # older users like dearer ads
        + 0.4 * has_tag[ad, 0]  # on sale
        + random.normal(0, 0.3, _NUM_ADS)[ad]  # each ad's own appeal
    )
    tables = {
        "users": {"user_id": np.arange(_NUM_USERS), "interest": _TOPICS[interest], "age": age},
        "ads": {
            "ad_id": np.arange(_NUM_ADS),
            "topic": _TOPICS[topic],
            "format": _FORMATS[ad_format],
            "price": price,
            "tags": np.array(["|".join(_TAGS[mask]) for mask in has_tag]),
        },
        "clicks": {
            "time": np.sort(random.integers(_START, _START + _WEEK, _NUM_IMPRESSIONS)),
            "user_id": user,
            "device": _DEVICES[device],
            "ad_id": ad,
            "click": (random.random(_NUM_IMPRESSIONS) < probabilities(logits)).astype(int),
        },
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")
    (folder / "demo.yaml").write_text(EXPERIMENT)
    return folder / "demo.yaml"
