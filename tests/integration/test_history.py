"""A model with history features: trained, scored, refreshed and served."""

import json
import re
import shutil

import numpy as np
import polars as pl
import pytest
import yaml

import clickscore
from clickscore.registry.repository import Repository
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import SPLITS, ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.export.restore import restore
from tests.support import history_oracle as oracle
from tests.support.helpers import edit_manifest, mistake, offline_scores, ok, train
from tests.support.processes import ROOT, Redis, Server, eventually
from tests.support.redis_setup import add_documented_users, as_user, refusals
from tests.support.serving import refused

pytestmark = pytest.mark.xdist_group("history")

SHAPE = {"users": 12, "ads": 8}
LOG = oracle.random_rows(0, 1200, seconds=400, **SHAPE)
CONTEXT_COLUMNS, CANDIDATE_COLUMNS = ["user", "place", "likes"], ["ad", "topic", "tags", "price"]


def experiment(**history):
    """The oracle's features, some by an entity's columns, and attention."""
    content = oracle.experiment("log")
    content["entities"] = {"ad": {"key": "ad", "table": "ads.csv", "time": "since"}}
    content["history"] = {"delay": "5s", "map_size": oracle.MAP_SIZE, "prior": oracle.PRIOR} | history
    content["candidate"] |= {
        "brand_rate": {"type": "click_rate", "by": "ad.brand", "window": "1m"},
        "user_brand_count": {"type": "impressions", "by": ["user", "ad.brand"]},
        "interest": {"type": "attention", "over": "clicked", "query": "ad"},
    }
    return content | {"training": {"epochs": 1, "learning_rate": 0.02}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    (folder / "log").mkdir()
    oracle.frame(LOG).write_csv(folder / "log/1.csv")
    brands = [
        (ad, ["a", "b", "NULL"][(ad + step) % 3], oracle.START + 200 * step) for step in (0, 1) for ad in range(7)
    ]
    pl.DataFrame(brands, ["ad", "brand", "since"], orient="row").write_csv(folder / "ads.csv")
    (folder / "ads.yaml").write_text(yaml.safe_dump(experiment(max_age="3s"), sort_keys=False))
    train(folder / "ads.yaml", folder / "models", "--force")
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "ads")


def requests():
    """A request for each of some contexts, with new and missing keys on both sides."""
    rows = oracle.random_rows(1, 12, users=13, ads=10)
    candidates = [{name: row[name] for name in CANDIDATE_COLUMNS} for row in rows]
    contexts = [{name: row[name] for name in CONTEXT_COLUMNS} for row in rows]
    contexts += [contexts[0] | {"user": "new"}, contexts[0] | {"user": None}, contexts[0] | {"user": "NULL"}]
    return [{"model": "ads", "context": context, "candidates": candidates} for context in contexts]


def offline(folder):
    rows = [request["context"] | candidate for request in requests() for candidate in request["candidates"]]
    return clickscore.load("ads", repository=folder / "models").score(
        oracle.frame(rows), {"ad": folder / "ads.csv"}, history=folder / "log"
    )


def served(server):
    return np.concatenate([server.predict(request)["scores"] for request in requests()])


def test_training_sees_each_rows_history_from_every_split_and_from_before_the_window(trained, tmp_path):
    early, valid = LOG[:150], LOG[150:190]
    oracle.frame(early).write_parquet(tmp_path / "train.parquet")
    oracle.frame(valid).write_csv(tmp_path / "valid.csv")
    files = [
        f"data.train={tmp_path}/train.parquet",
        f"data.valid={tmp_path}/valid.csv",
        f"data.test={tmp_path}/valid.csv",
    ]
    log = ClickLog(read_experiment(trained / "ads.yaml", [*files, "data.window=100s"]), trained)

    found = pl.concat(pl.DataFrame(rows.chunk.select(oracle.FEATURES).columns) for rows in log.read(SPLITS))

    recent = [row for row in early if row["time"] > max(row["time"] for row in early) - 100]
    assert found.to_dicts() == [oracle.values(row, early + valid) for row in recent + valid + valid]


def test_the_prior_is_the_training_rows_click_rate_and_a_click_makes_no_ad_known(tmp_path):
    rows = pl.DataFrame({"ad": range(2000), "user": 1}).with_columns(time=oracle.START + pl.col("ad"))
    rows.with_columns(click=(pl.col("ad") % 10 == 0) | (pl.col("ad") >= 1800)).write_csv(tmp_path / "log.csv")
    (tmp_path / "ads.yaml").write_text(
        "{name: ads, data: {train: log.csv, label: click, time: time, negative_rate: 0.5}, model: lr, history: "
        "{delay: 1s}, context: {clicked: {type: clicked, by: user, of: ad}}, candidate: {ad: category}}"
    )
    experiment = read_experiment(tmp_path / "ads.yaml")
    dataset = preprocess(experiment, ClickLog(experiment, tmp_path), tmp_path / "encoded", {})
    assert dataset.encoder.schema.history.prior == 0.053  # 180 clicks in 180 + 2 * 1,620 impressions
    assert len(dataset.encoder.vocabularies["ad"].hashes) == 0


def test_score_counts_a_log_as_of_each_row_or_takes_the_files_own_columns(folder):
    rows = LOG[:40]
    oracle.frame(rows).write_csv(folder / "rows.csv")
    options = ["--table", f"ad={folder}/ads.csv"]
    scores = offline_scores("ads", folder / "rows.csv", folder / "models", *options, "--history", folder / "log")
    assert "--history" in mistake(
        "score", "ads", folder / "rows.csv", "--out", folder / "out.csv", "--repository", folder / "models", *options
    )

    log = ClickLog(read_experiment(folder / "ads.yaml"), folder)
    columns = pl.concat(
        pl.DataFrame(part.chunk.columns).with_columns(row=part.chunk.row_numbers) for part in log.read(SPLITS)
    )
    columns.sort("row").head(40).write_parquet(folder / "rows.parquet")
    np.testing.assert_allclose(offline_scores("ads", folder / "rows.parquet", folder / "models"), scores, atol=1e-7)


@pytest.mark.parametrize("store", ["folder", "redis"])
def test_served_scores_are_those_of_score_through_refreshes(folder, running, store):
    if store == "redis":
        redis = running(Redis(folder / "redis"))
        redis.load("ad", folder / "ads.csv", "ad", "--time", "since")
        add_documented_users(redis)
        options, destination = ["--redis", as_user(redis.url, "serve")], ["--redis", as_user(redis.url, "load")]
    else:
        options, destination = (
            ["--table", f"ad={folder}/ads.csv", "--history", folder / "out"],
            ["--out", folder / "out"],
        )
    server = running(Server(folder / "models", *options, "--timeout-ms", 20_000))

    def refresh(*more):
        return ok("features", "refresh", folder / "ads.yaml", *destination, *more).out

    def follows():
        expected = offline(folder)
        eventually(lambda: np.abs(served(server) - expected).max() < 1e-6)
        return expected

    refused(server.post(requests()[0]), 503, "clickscore features refresh")
    refresh()
    first = follows()

    misses = server.metric("cache_misses_total")
    refresh("--set", "name=other", "--set", "data.negative_rate=0.1")  # another experiment
    assert ": 0 records changed" in refresh()
    follows()
    assert server.metric("cache_misses_total") == misses

    oracle.frame(oracle.random_rows(2, 60, 400, 30, **SHAPE)).write_parquet(folder / "log/2.parquet")
    refresh()
    assert np.abs(follows() - first).max() > 1e-3

    assert eventually(lambda: server.predict(requests()[0]).get("stale_history")) >= 3
    assert eventually(lambda: server.metric("history_stale", model="ads")) == 1
    for name in re.findall(r"clickscore_(history_\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text()):
        assert server.metric(name, model="ads")
    eventually(lambda: refresh() and "stale_history" not in server.predict(requests()[0]))

    if store == "redis":
        assert refusals(redis) == set()
        markers = [key for key in redis.client.keys("features:history-*") if key.count(b":") == 1]
        redis.client.delete(*set(redis.client.keys("features:history-*")) - set(markers))
        refused(server.post(requests()[0]), 503, "--full")
        refresh("--full")
        eventually(lambda: server.post(requests()[0]).status_code == 200)
    else:
        shutil.rmtree(folder / "out")
        eventually(lambda: server.post(requests()[0]).status_code == 503)
        (folder / "log/2.parquet").unlink()
        refresh()
    follows()


def explain(folder, request, *options):
    (folder / "request.json").write_text(json.dumps(request))
    table = [] if "--redis" in options else ["--table", f"ad={folder}/ads.csv"]
    return ["explain", folder / "request.json", "--repository", folder / "models", "--json", *table, *options]


def test_explain_shows_the_history_that_was_scored(folder):
    assert "--history FOLDER" in mistake(*explain(folder, requests()[0]))
    ok("features", "refresh", folder / "ads.yaml", "--out", folder / "out")
    request = requests()[1]
    request["candidates"] = [*request["candidates"][:5], request["candidates"][5] | {"seen": 7}]

    shown = ok(*explain(folder, request, "--history", folder / "out")).json

    end = max(row["time"] for row in LOG) + 1e-6
    for candidate, explained in zip(request["candidates"], shown["candidates"], strict=True):
        entries = {entry["feature"]: entry for entry in shown["context"] + explained["features"]}
        expected = oracle.values(request["context"] | candidate, LOG, end) | candidate
        assert {name: entries[name]["value"] for name in expected} == expected
        assert entries["seen"]["source"] == ("request" if "seen" in candidate else "history")


def test_a_damaged_record_is_invalid_and_a_full_redis_is_an_error(folder, running):
    redis = running(Redis(folder / "redis"))
    redis.load("ad", folder / "ads.csv", "ad", "--time", "since")
    refresh = ["features", "refresh", folder / "ads.yaml", "--redis", redis.url]
    ok(*refresh)
    for index, key in enumerate(redis.client.keys("features:history-*:*")):
        redis.client.set(key, ["{}", "[", '{"n0": [1], "c0": [1, 2], "keys": [1, 2, 3], "l0": [{}]}'][index % 3])
    request = next(request for request in requests() if request["context"]["user"] in ("u1", "u2", "u3"))
    assert len(ok(*explain(folder, request, "--redis", redis.url)).json["invalid"]) > 5

    redis.client.flushall()
    redis.client.config_set("maxmemory-policy", "allkeys-random")
    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] + 10_000)
    assert re.search("Redis is full|maxmemory", mistake(*refresh))


def test_a_version_waits_for_its_history(folder, running):
    ok("features", "refresh", folder / "ads.yaml", "--out", folder / "out")
    server = running(Server(folder / "models", "--table", f"ad={folder}/ads.csv", "--history", folder / "out"))
    changed = shutil.copytree(folder / "models/ads/1", folder / "changed")
    schema = json.loads((changed / "manifest.json").read_text())["schema"]
    schema["history"]["features"]["seen"]["window"] = "10s"
    edit_manifest(changed, schema=schema)
    changed.rename(folder / "models/ads/2")

    assert "features refresh" in eventually(lambda: server.states("ads").get(2, {}).get("reason"))
    assert server.predict(requests()[0])["version"] == 1
    ok("features", "refresh", folder / "ads.yaml", "--out", folder / "out", "--set", "candidate.seen.window=10s")
    server.wait_for("ads", 2)
    np.testing.assert_allclose(served(server), offline(folder), atol=1e-6)


@pytest.mark.parametrize("change", ["history.prior=0.6", "history.delay=60s", "context={user: category}"])
def test_a_teacher_or_a_baseline_reads_another_experiments_log_with_its_own_history(trained, tmp_path, change):
    version = restore(Repository(trained / "models"), "ads", 1)

    def digest(name, *overrides):
        log = ClickLog(read_experiment(trained / "ads.yaml", overrides), trained)
        return version.encode(log, ["valid"], trained, tmp_path / name)["valid"].digest()

    no_history = ["candidate={ad: category, ad.brand: category}"] if change.startswith("context") else []
    assert digest("other", change, *no_history) == digest("same")


def test_init_proposes_history_that_a_refresh_takes(tmp_path):
    oracle.frame(LOG).drop("weight").write_csv(log := tmp_path / "log.csv")
    log.write_text(log.read_text().replace("place", "placement", 1))
    summary = ok("init", log, "--label", "click", "--history", "--out", tmp_path / "ads.yaml").out

    proposed = {
        (feature.type, feature.by)
        for feature in read_experiment(tmp_path / "ads.yaml").features.history.features.values()
    }
    for by in [("user",), ("ad",), ("user", "placement"), ("ad", "placement")]:
        assert ("click_rate", by) in proposed
    assert "features refresh" in summary
    ok("features", "refresh", tmp_path / "ads.yaml", "--out", tmp_path / "out")
    oracle.frame(LOG).drop("time").write_csv(log)
    assert "give --time" in mistake("init", log, "--label", "click", "--history", "--out", tmp_path / "other.yaml")
