"""Features of every type that were exported at the log's end, beside honest ones that are nearly as sure."""

import json

import numpy as np
import polars as pl
import pytest
import yaml

from clickscore.tables.formats import delimited
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.list_members import why_not_categorical
from clickscore_training.data.preprocess import preprocess
from clickscore_training.gates.leakage import leaked_columns
from tests.support.helpers import mistake, ok, train

START = 1_700_000_000


def from_map(name, kind="number"):
    return {"type": kind, "from": f"user.{name}", "at": "ad_id"} | ({"default": 0} if kind == "number" else {})


HONEST = {
    "context": {"user.likes": "list", "user.earlier": "list"},
    "candidate": {"match": from_map("match"), "views": from_map("views")},
}
LEAKY = {
    "context": {
        "user.clicked": "list",
        "user.last_three": "list",
        "user.with_earlier": "list",
        "user.last_ad": "category",
        "user.last_click": "timestamp",
    },
    "candidate": {
        "clicks": from_map("clicks"),
        "smoothed": from_map("smoothed"),
        "outcome": from_map("outcome", "category"),
    },
}


def write(folder, users, ads, rows, features, seed=0):
    """A user clicks 97% of the ads that they like, and 0.7% of the others: an honest AUC of 0.98."""
    random = np.random.default_rng(seed)
    likes = random.random((users, ads)) < np.where(np.arange(users) % 3, 0.35, 0)[:, None]
    user, ad = random.integers(users, size=rows), random.integers(ads, size=rows)
    click = random.random(rows) < np.where(likes[user, ad], 0.97, 0.007)
    views, clicks = np.zeros((2, users, ads), int)
    np.add.at(views, (user, ad), 1)
    np.add.at(clicks, (user, ad), click)
    earlier, last = (
        likes & (random.random(likes.shape) < 0.3),
        dict(zip(user[click], np.flatnonzero(click), strict=True)),
    )

    def lists(held, keep=ads):
        return [",".join(map(str, np.flatnonzero(own)[-keep:])) for own in held]

    def maps(values, held):
        return [
            json.dumps({str(at): own[at].item() for at in np.flatnonzero(mask)})
            for own, mask in zip(values, held, strict=True)
        ]

    table = {
        "user_id": np.arange(users),
        "likes": lists(likes),
        "earlier": lists(earlier),
        "match": maps(likes + random.normal(0, 0.2, likes.shape).round(2), views > 0),
        "views": maps(views, views > 0),
        "clicked": lists(clicks),
        "last_three": lists(clicks, 3),
        "with_earlier": lists(earlier | (clicks > 0) | (random.random(likes.shape) < 0.05)),
        "last_ad": [int(ad[last[own]]) if own in last else None for own in range(users)],
        "last_click": [int(START + last[own]) if own in last else None for own in range(users)],
        "clicks": maps(clicks, clicks > 0),
        "smoothed": maps(((clicks + 0.3) / (views + 3)).round(4), views > 0),
        "outcome": maps(np.where(clicks > 0, "clicked", "seen"), views > 0),
    }
    pl.DataFrame(table).write_csv(folder / "user.csv")
    log = {"time": START + np.arange(rows), "user_id": user, "ad_id": ad, "click": click}
    pl.DataFrame(log).write_csv(folder / "log.csv")
    content = {
        "name": "e",
        "data": {"train": "log.csv", "label": "click", "time": "time"},
        "entities": {"user": {"key": "user_id", "table": "user.csv"}},
        "context": {name: own for part in features for name, own in part["context"].items()},
        "candidate": {"ad_id": "category"}
        | {name: own for part in features for name, own in part["candidate"].items()},
        "model": "lr",
        "training": {"epochs": 2, "learning_rate": 0.02, "refit": False},
    }
    (folder / "e.yaml").write_text(yaml.safe_dump(content))
    return folder / "e.yaml"


def leaks_in(config):
    experiment = read_experiment(config)
    dataset = preprocess(experiment, ClickLog(experiment, config.parent), config.parent / "scratch", {})
    return set(leaked_columns(experiment.features, dataset.click_stats))


@pytest.mark.parametrize("seed", range(3))
def test_each_type_of_leak_is_found_and_no_honest_feature_is(tmp_path, seed):
    found = leaks_in(write(tmp_path, 2000, 60, 20_000, [HONEST, LEAKY], seed))
    assert found == {*LEAKY["context"], *LEAKY["candidate"]}


def test_counts_of_pairs_that_are_shown_often_are_found_too(tmp_path):
    found = leaks_in(write(tmp_path, 60, 20, 20_000, [HONEST, LEAKY]))
    assert {"clicks", "smoothed", "user.clicked"} <= found and found.isdisjoint(
        [*HONEST["context"], *HONEST["candidate"]]
    )


def test_a_leak_in_the_logs_own_column_and_a_table_of_only_those_who_clicked_are_found(tmp_path):
    config = write(
        tmp_path, 2000, 60, 20_000, [{"context": {"user.clicked": "list", "user.likes": "list"}, "candidate": {}}]
    )
    log, users = pl.read_csv(tmp_path / "log.csv"), pl.read_csv(tmp_path / "user.csv", infer_schema_length=None)
    log.join(users.select("user_id", pl.col("clicked").alias("user.clicked")), "user_id").write_csv(
        tmp_path / "log.csv"
    )
    users.drop_nulls("last_ad").write_csv(tmp_path / "user.csv")
    assert leaks_in(config) == {"user.clicked", "user.likes"}


def rewritten(config, log, **sections):
    log.write_csv(config.parent / "log.csv")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | sections))
    return config


def test_a_short_list_of_last_clicks_is_found_at_the_end_of_a_long_log(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2**19)
    config = write(tmp_path, 10, 10, 100, [{"context": {"user.last": "list"}, "candidate": {}}])
    random, rows = np.random.default_rng(0), 250_000
    columns = {"user_id": random.integers(1000, size=rows), "ad_id": random.integers(5000, size=rows)}
    log = pl.DataFrame(columns | {"time": START + np.arange(rows), "click": random.random(rows) < 0.3})
    last = pl.col("ad_id").tail(5).cast(pl.String).str.join(",")
    log.filter("click").group_by("user_id").agg(last=last).write_csv(tmp_path / "user.csv")
    assert leaks_in(rewritten(config, log)) == {"user.last"}


def test_leaks_that_were_joined_into_the_log_are_found_and_running_counts_are_not(tmp_path):
    config, click = write(tmp_path, 500, 8, 20_000, [HONEST]), pl.col("click").cast(int)
    leaky = {
        "user_rate": click.mean().over("user_id"),
        "pair_clicks": click.sum().over("user_id", "ad_id"),
        "dwell": click * (pl.col("time") % 3),
    }
    honest = {f"{key}_so_far": (click.cum_sum() - click).over("user_id", key) for key in ("user_id", "ad_id")}
    log = pl.read_csv(tmp_path / "log.csv").with_columns(**leaky, **honest)
    history = log.select("user_id", "time", by_ad=pl.format('{{"{}": {}}}', "ad_id", "ad_id_so_far"))
    history.with_columns(pl.col("time") - 0.5).write_csv(tmp_path / "user.csv")
    candidate = {"ad_id": "category", "as_of": from_map("by_ad")} | dict.fromkeys(leaky | honest, "number")
    entities = {"user": {"key": "user_id", "table": "user.csv", "time": "time"}}
    assert leaks_in(rewritten(config, log, entities=entities, context={}, candidate=candidate)) == set(leaky)


def test_a_rate_over_the_whole_log_is_held_although_a_window_trains(tmp_path):
    config = write(tmp_path, 2000, 60, 20_000, [{"context": {"user.rate": "number"}, "candidate": {}}])
    pl.read_csv(tmp_path / "log.csv").group_by("user_id").agg(rate=pl.col("click").mean()).write_csv(
        tmp_path / "user.csv"
    )
    reasons = train(config, tmp_path / "models", "--set", "data.window=1h", status=3).json["reasons"]
    assert reasons[0].startswith("'user.rate' was computed")


def test_an_honest_model_at_an_auc_of_98_goes_live_and_a_leaky_one_is_held(tmp_path):
    config = write(tmp_path, 2000, 60, 20_000, [HONEST])
    honest = train(config, tmp_path / "models").json
    assert honest["valid"]["auc"] > 0.975 and not honest["held"]
    leaky = train(config, tmp_path / "other", "--set", f"candidate.clicks={json.dumps(from_map('clicks'))}", status=3)
    assert leaky.json["reasons"][0].startswith("'clicks' was computed from this log's clicks")


def test_init_leaves_out_leaky_lists_and_maps_and_offers_honest_ones(tmp_path):
    write(tmp_path, 2000, 60, 20_000, [HONEST])
    said = ok(
        "init",
        tmp_path / "log.csv",
        "--label",
        "click",
        f"--table=user={tmp_path}/user.csv",
        "--out",
        tmp_path / "i.yaml",
    ).out
    undecided, left_out = said.split("Left out:")
    assert set(read_experiment(tmp_path / "i.yaml").context) == {"user_id", "user.likes", "user.earlier"}
    assert undecided.splitlines()[2].split()[0] == "user_match_value"
    assert all(f"{name}: gives away the label" in left_out for name in ("user_clicks_value", "user.clicked"))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (lambda values: json.dumps(values.tolist()), "as an embedding does"),
        (lambda values: ",".join(map(str, np.maximum(values, 0).round(3))), "as an embedding does"),
        (lambda values: ",".join(f"tag{at}:{value:.3f}" for at, value in enumerate(values)), "carry weights"),
        (lambda values: " ".join(map(str, values.round(4))), "as an embedding does"),
    ],
)
def test_a_list_of_amounts_is_refused(tmp_path, cell, words):
    config = write(tmp_path, 50, 10, 500, [{"context": {"user.vector": "list"}, "candidate": {}}])
    vectors = list(map(cell, np.random.default_rng(0).normal(size=(50, 8))))
    pl.DataFrame({"user_id": range(50), "vector": vectors}).write_csv(tmp_path / "user.csv")
    line = mistake("train", config, "--repository", tmp_path / "models")
    assert "'user.vector' cannot be a list" in line and words in line


def test_sizes_and_versions_are_names():
    assert why_not_categorical([[f"{at / 10:.1f}" for at in range(100)], ["10.15"]]) is None
    assert why_not_categorical([["os:0.1", "sdk=1.0"]] * 50) is None
