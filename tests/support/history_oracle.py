"""History features by their definition, a row at a time, and random logs to try them on."""

import random
from bisect import bisect_right

import polars as pl

START = 1_700_000_000
DELAY, MAP_SIZE, PRIOR, NEGATIVE_RATE = 5, 3, 0.25, 0.5
PRICE_EDGES = [2.0, 5.0]
CONTEXT = {
    "user_count": {"type": "impressions", "by": "user"},
    "user_rate": {"type": "click_rate", "by": "user", "window": "20s"},
    "place_rate": {"type": "click_rate", "by": ["user", "place"]},
    "clicked": {"type": "clicked", "by": "user", "of": "ad", "max_length": 3},
    "clicked_topics": {"type": "clicked", "by": "user", "of": "topic", "max_length": 4, "window": "30s"},
}
CANDIDATE = {
    "ad_rate": {"type": "click_rate", "by": "ad"},
    "ad_count": {"type": "impressions", "by": "ad", "window": "15s"},
    "tag_rate": {"type": "click_rate", "by": "tags"},
    "seen": {"type": "impressions", "by": ["user", "ad"], "window": "40s"},
    "user_tag_rate": {"type": "click_rate", "by": ["tags", "user"]},
    "user_price_count": {"type": "impressions", "by": ["user", "price"]},
    "place_ad_count": {"type": "impressions", "by": ["place", "ad"]},
    "like_count": {"type": "impressions", "by": ["likes", "topic"]},
    "topic_clicks": {"type": "clicked", "by": ["user", "topic"], "of": "ad", "max_length": 2},
}
FEATURES = CONTEXT | CANDIDATE


def experiment(train="log.parquet", name="ads"):
    return {
        "name": name,
        "data": {"train": train, "label": "click", "time": "time", "weight": "weight", "negative_rate": NEGATIVE_RATE},
        "history": {"delay": f"{DELAY}s", "map_size": MAP_SIZE, "prior": PRIOR},
        "context": {"user": "category", "place": "category", "likes": {"type": "list", "separator": "|"}} | CONTEXT,
        "candidate": {
            "ad": "category",
            "topic": "category",
            "tags": {"type": "list", "separator": "|"},
            "price": {"type": "number", "buckets": PRICE_EDGES},
        }
        | CANDIDATE,
        "model": {"type": "dnn", "mlp": [16]},
    }


def random_rows(seed, count, first=0, seconds=100, users=4, ads=6):
    """Rows in no order of time, with equal times, missing keys, repeated members and weights of 0."""
    draw = random.Random(seed)

    def some(names):
        return "|".join(draw.choices(names, k=draw.randrange(4))) or None

    return [
        {
            "time": START + first + draw.randrange(seconds),
            "user": draw.choice([*(f"u{index}" for index in range(users)), None]),
            "place": draw.choice(["top", "side", "é:*"]),
            "likes": some("abc"),
            "ad": draw.choice([*range(ads), None]),
            "topic": draw.choice(["cars", "food", None]),
            "tags": some("xyz"),
            "price": draw.choice([1.5, 2.0, 3.25, 9.0, None]),
            "weight": draw.choice([1.0, 1.0, 0.25, 3.0, 0.0]),
            "click": int(draw.random() < 0.4),
        }
        for _ in range(count)
    ]


def frame(rows):
    types = {"time": pl.Int64, "ad": pl.Int64, "price": pl.Float64, "weight": pl.Float64, "click": pl.Int64}
    return pl.DataFrame(rows, {name: types.get(name, pl.String) for name in rows[0]})


def keys(row, by):
    """A row's keys: one, or one for each distinct member of a list, or none."""
    found = [()]
    for name in by:
        values = [] if row[name] is None else [row[name]]
        if values and name in ("tags", "likes"):
            values = list(dict.fromkeys(row[name].split("|")))
        if values and name == "price":
            values = [bisect_right(PRICE_EDGES, row[name])]
        found = [(*key, value) for key in found for value in values]
    return found


def value(name, row, log, cutoff):
    """One feature of `row`, from the rows of `log` that are before `cutoff`."""
    feature = FEATURES[name]
    by = (
        [feature["by"]]
        if isinstance(feature["by"], str)
        else sorted(feature["by"], key=lambda column: column != "user")
    )
    since = cutoff - int(feature["window"][:-1]) if "window" in feature else 0
    earlier = sorted((other for other in log if other["time"] < cutoff and other["weight"]), key=lambda r: r["time"])
    events = [(key, other) for other in earlier for key in keys(other, by)]
    wanted = keys(row, by)
    if name in CANDIDATE and by[0] == "user" and "of" not in feature:  # a map
        met = [key for key, other in events if other["user"] == row["user"]]
        in_map = met if len(set(met)) <= MAP_SIZE else met[-MAP_SIZE:]
        events = [(key, other) for key, other in events if key in in_map]
    counted = [other for key, other in events if key in wanted and other["time"] >= since]
    if "of" in feature:
        members = [other[feature["of"]] for other in counted if other["click"]][-feature["max_length"] :]
        return [None if member is None else str(member) for member in members]
    if not wanted:
        return None
    clicks = sum(other["weight"] for other in counted if other["click"])
    impressions = clicks + sum(other["weight"] / NEGATIVE_RATE for other in counted if not other["click"])
    return impressions if feature["type"] == "impressions" else (clicks + 1) / (impressions + 1 / PRIOR)


def values(row, log, cutoff=None):
    """All of a row's features: as of its own time, unless a `cutoff` is given."""
    return {name: value(name, row, log, cutoff or row["time"] - DELAY) for name in FEATURES}
