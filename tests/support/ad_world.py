"""A synthetic ad market whose true click probabilities are known. About 0.4% of impressions are clicked.

Ads live for four days and new ones arrive daily. Better ads tend to get better slots, so slot and
quality are confounded. Each ad has counters that are updated twice a day from its past clicks.
"""

import json
from dataclasses import dataclass

import numpy as np
import polars as pl

from clickscore.runtime.session import probabilities

DAY, START = 86_400, 1_767_225_600
SLOT_EFFECTS = np.array([0.0, -0.5, -0.9])
NEW_ADS_A_DAY, DAYS_LIVE = 150, 4
TOPICS, ADVERTISERS = 4, 40


@dataclass
class Impressions:
    user: np.ndarray
    ad: np.ndarray
    device: np.ndarray
    position: np.ndarray
    time: np.ndarray
    served_probability: np.ndarray  # in the first slot
    click: np.ndarray

    def log(self, random, negative_rate):
        columns = {"time": self.time, "user_id": self.user, "device": self.device, "ad_id": self.ad}
        rows = pl.DataFrame(columns | {"position": self.position, "click": self.click.astype(int)})
        return rows.filter(pl.Series(self.click | (random.random(len(rows)) < negative_rate)))


class World:
    def __init__(self, days, users=4000, seed=0):
        self.random = random = np.random.default_rng(seed)
        ads = (days + DAYS_LIVE) * NEW_ADS_A_DAY
        self.interest, self.keenness = random.integers(TOPICS, size=users), random.normal(0, 0.2, users)
        self.topic, self.advertiser = random.integers(TOPICS, size=ads), random.integers(ADVERTISERS, size=ads)
        self.tier = np.arange(ADVERTISERS) % 2
        self.quality = random.normal(0, 0.3, ads) + 0.5 * self.tier[self.advertiser]
        self.launch_day = np.arange(ads) // NEW_ADS_A_DAY - (DAYS_LIVE - 1)
        self._clicks, self._views = np.zeros((2, ads), int)

    def live_ads(self, day):
        return np.flatnonzero((self.launch_day <= day) & (self.launch_day > day - DAYS_LIVE))

    def probability(self, user, ad, device, position=1):
        logit = self.quality[ad] + self.keenness[user] + 0.9 * (self.interest[user] == self.topic[ad])
        return probabilities(logit + 0.3 * device + SLOT_EFFECTS[position - 1] - 5.9)

    def impressions(self, start, seconds, count):
        random = self.random
        user, device = random.integers(len(self.interest), size=count), random.integers(2, size=count)
        ad = random.choice(self.live_ads((start - START) // DAY), count)
        position = 1 + np.digitize(0.25 - self.quality[ad] + random.normal(0, 0.5, count), [-0.25, 0.25])
        click = random.random(count) < self.probability(user, ad, device, position)
        time = np.sort(random.integers(start + 1, start + seconds, count))
        return Impressions(user, ad, device, position, time, self.probability(user, ad, device), click)

    def count(self, shown):
        self._views += np.bincount(shown.ad, minlength=len(self._views))
        self._clicks += np.bincount(shown.ad[shown.click], minlength=len(self._clicks))

    def counters(self, now):
        """For each live ad, from what was counted before `now`."""
        ads = self.live_ads((now - START) // DAY)
        return pl.DataFrame(
            {
                "ad_id": ads,
                "updated_at": np.full(len(ads), now),
                "views": self._views[ads],
                "click_rate": (self._clicks[ads] + 8) / (self._views[ads] + 2000),
            }
        )

    def tables(self, day):
        ads = np.flatnonzero(self.launch_day <= day)
        return {
            "user": pl.DataFrame({"user_id": np.arange(len(self.interest)), "interest": self.interest}),
            "ad": pl.DataFrame({"ad_id": ads, "topic": self.topic[ads], "advertiser_id": self.advertiser[ads]}),
            "advertiser": pl.DataFrame({"advertiser_id": np.arange(ADVERTISERS), "tier": self.tier}),
        }

    def served_over_true(self, server, model, ads, requests=150, as_user=int, as_ad=int):
        """Predicted over true clicks in the first slot, and the versions that answered."""
        served, true, versions = 0.0, 0.0, set()
        for user in self.random.integers(len(self.interest), size=requests):
            slate, device = self.random.choice(ads, 100), int(self.random.integers(2))
            context = {"user_id": as_user(user), "device": device}
            reply = server.predict({"model": model, "context": context, "candidates": list(map(as_ad, slate))})
            served, true = served + sum(reply["scores"]), true + self.probability(user, slate, device).sum()
            versions.add(reply["version"])
        return served / true, versions


def experiment(**changes):
    """An experiment file's text, for the files that `World` gives."""
    content = {
        "name": "ads",
        "data": {"train": "log/*.parquet", "label": "click", "time": "time", "negative_rate": 0.05},
        "entities": {
            "user": {"key": "user_id", "table": "user.csv"},
            "ad": {"key": "ad_id", "table": "ad.csv"},
            "advertiser": {"key": "ad.advertiser_id", "table": "advertiser.csv"},
            "ad_live": {"key": "ad_id", "table": "ad_live/", "time": "updated_at", "cache": "100ms"},
        },
        "context": {"user_id": "category", "device": "category", "user.interest": "category"},
        "candidate": {
            "ad_id": "category",
            "ad.topic": "category",
            "advertiser.tier": "category",
            "ad_live.click_rate": {"type": "number", "buckets": 8},
        },
        "bias": {"position": {"default": 1}},
        "model": {"type": "xdeepfm", "dim": 8, "cin": [16], "mlp": [32]},
        "training": {},
    }
    return json.dumps({key: own | changes[key] if key in changes else own for key, own in content.items()}, indent=1)


KEYS = {"user": "user_id", "ad": "ad_id", "advertiser": "advertiser_id", "ad_live": "ad_id"}


def live_a_day(world, folder, day, impressions=1_000_000, negative_rate=0.05, clicks_reported=1.0, at_each_update=None):
    """Add a day's tables, counters and log to `folder`."""
    for part in ("log", "ad_live"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for entity, table in world.tables(day).items():
        table.write_csv(folder / f"{entity}.csv")
    for half in range(2):
        start = START + day * DAY + half * DAY // 2
        world.counters(start).write_csv(folder / "ad_live" / f"{start}.csv")
        if at_each_update:
            at_each_update(half)
        shown = world.impressions(start, DAY // 2, impressions // 2)
        world.count(shown)
        shown.click &= world.random.random(len(shown.click)) < clicks_reported
        shown.log(world.random, negative_rate).write_parquet(folder / "log" / f"{start}.parquet")
