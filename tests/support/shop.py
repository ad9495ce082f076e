"""A small synthetic shop that uses every kind of feature and entity."""

import json

import numpy as np
import polars as pl
import yaml

from clickscore.runtime.session import probabilities

USERS, ADS, ROWS = 60, 40, 3000
KEYS = {"user": "user_id", "ad": "ad_id", "advertiser": "advertiser_id", "ad_live": "ad_id"}
TOPICS = np.array(["sport", "food", "cars"])

EXPERIMENT = {
    "name": "shop",
    "data": {"train": "log.csv", "label": "click", "time": "time"},
    "entities": {
        "user": {"key": "user_id", "table": "user.csv"},
        "ad": {"key": "ad_id", "table": "ad.csv"},
        "advertiser": {"key": "ad.advertiser_id", "table": "advertiser.csv"},
        "ad_live": {"key": "ad_id", "table": "ad_live.csv", "time": "updated_at", "cache": "500ms"},
    },
    "context": {
        "user_id": "category",
        "device": "category",
        "hour": {"type": "number", "optional": True},
        "user.interest": "category",
        "user.likes": {"type": "list", "separator": "|"},
    },
    "candidate": {
        "ad_id": "category",
        "ad.topic": "category",
        "ad.price": "number",
        "ad.tags": "list",
        "advertiser.tier": "category",
        "ad_live.views": "number",
        "seen": {"type": "number", "from": "user.views_by_ad", "at": "ad_id", "default": 0},
    },
    "bias": {"position": {"default": 1}},
    "model": {"type": "xdeepfm", "dim": 4, "cin": [8, 8, 8], "mlp": [16]},
    "training": {"epochs": 3, "refit": False},
}


def tables():
    random = np.random.default_rng(0)
    seen = random.integers(1, 4, (USERS, ADS)) * (random.random((USERS, ADS)) < 0.3)
    user = {
        "user_id": np.arange(USERS),
        "interest": random.choice(TOPICS, USERS),
        "likes": ["|".join(random.choice(TOPICS, random.integers(3))) for _ in range(USERS)],
        "views_by_ad": [json.dumps({str(ad): int(own[ad]) for ad in np.flatnonzero(own)}) for own in seen],
    }
    ad = {
        "ad_id": np.arange(ADS),
        "topic": TOPICS[np.arange(ADS) % 3],
        "price": random.lognormal(2, 1, ADS).round(2),
        "tags": [",".join(map(str, random.integers(6, size=1 + number % 3))) for number in range(ADS)],
        "advertiser_id": [f"a{number % 5}" for number in range(ADS)],
    }
    advertiser = {"advertiser_id": [f"a{number}" for number in range(5)], "tier": ["gold", "tin"] * 2 + ["gold"]}
    ad_live = {
        "ad_id": np.tile(np.arange(ADS), 2),
        "updated_at": np.repeat([1_700_000_000, 1_700_001_500], ADS),
        "views": random.integers(100, size=2 * ADS),
    }
    users, ads = random.integers(USERS, size=ROWS), random.integers(ADS, size=ROWS)
    position = random.integers(1, 3, ROWS)
    logits = 1.2 * (ads % 3 == 0) + 0.8 * (user["interest"][users] == "food") - 0.5 * seen[users, ads] - 0.5 * position
    log = {
        "time": 1_700_000_001 + np.arange(ROWS),
        "user_id": users,
        "device": random.choice(["phone", "desktop"], ROWS),
        "hour": random.integers(24, size=ROWS),
        "ad_id": ads,
        "position": position,
        "click": (random.random(ROWS) < probabilities(logits)).astype(int),
    }
    named = {"user": user, "ad": ad, "advertiser": advertiser, "ad_live": ad_live, "log": log}
    return {name: pl.DataFrame(columns) for name, columns in named.items()}


def write(folder, **sections):
    """Write the tables and an experiment file, with `sections` merged into it; return that file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables().items():
        table.write_csv(folder / f"{name}.csv")
    content = {key: own | sections[key] if key in sections else own for key, own in EXPERIMENT.items()}
    (folder / "shop.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "shop.yaml"


def table_options(folder):
    return [part for entity in KEYS for part in ("--table", f"{entity}={folder / entity}.csv")]


def request(candidates=(0, 1, 2, 3, 4, 5), user=7, **more):
    context = {"user_id": user, "device": "phone", "hour": 9}
    return {"model": "shop", "context": context, "candidates": list(candidates)} | more
