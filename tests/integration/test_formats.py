"""What a released version stored still opens, and still gives its scores."""

import json
import shutil

import polars as pl
import pytest

import clickscore
from clickscore.registry.repository import Repository
from clickscore_training.export.restore import restore
from tests.support.helpers import mistake, offline_scores, ok, train
from tests.support.processes import ROOT, Redis, Server, eventually
from tests.support.serving import close


@pytest.fixture
def old(tmp_path):
    """Its values are those that the formats read differently."""
    return shutil.copytree(ROOT / "tests/formats/1", tmp_path / "old")


def released_scores():
    return pl.read_csv(ROOT / "tests/formats/1/scores.csv")["score"].to_list()


def test_a_format_1_bundle_scores_a_file_as_it_did(old):
    close(
        offline_scores("old", old / "log.csv", old / "repository", f"--table=shop={old}/shops.csv"), released_scores()
    )


@pytest.mark.parametrize("store", ["as stored", "loaded again", "table"])
def test_a_format_1_bundle_serves_as_it_did(old, running, store):
    options = [f"--table=shop={old}/shops.csv"]
    if store != "table":
        redis = running(Redis(old / "redis"))
        options = ["--redis", redis.url]
        redis.client.mset(json.loads((old / "redis.json").read_text()))
    if store == "loaded again":
        redis.client.set("features:shop:Ko\u0308ln", "{}")
        (old / "one.csv").write_text("shop,size\nKo\u0308ln,s0\nNone,s3\n")
        ok("features", "load", "shop", old / "one.csv", "--key", "shop", *options)
    server = running(Server(old / "repository", *options, "--timeout-ms", 20_000))
    rows = pl.read_csv(old / "log.csv", infer_schema=False).drop("click").head(120).to_dicts()

    replies = [
        server.predict({"model": "old", "context": {"hour": row.pop("hour")}, "candidates": [row]}) for row in rows
    ]

    close([reply["scores"][0] for reply in replies], released_scores()[:120])


def test_a_format_1_version_is_a_parent_and_a_baseline_and_its_keys_are_found_by_its_successor(old, running):
    config, repository = old / "old.yaml", old / "repository"
    ok("models", "unpin", "old", "--repository", repository)
    assert "lost digits" in mistake("train", config, "--repository", repository)
    for name in ("log.csv", "shops.csv"):
        rows = pl.read_csv(old / name, infer_schema=False)
        rows = rows.with_columns(pl.all().replace({"7.1e+18": "x", "1e+05": "y", "\\N": "z", "0.25,0.5": "3"}))
        (rows.with_columns(hour=1_700_000_000) if "hour" in rows else rows).write_csv(old / name)

    outcome = train(config, repository, "--set", "training.warm_start=true")

    assert "starting from the weights of version 1" in outcome.err and "not compared" not in outcome.err
    assert restore(Repository(repository), "old", 2).provenance.learned_rows.unsampled, "what is unknown stays so"
    redis = running(Redis(old / "redis"))
    redis.client.mset(json.loads((old / "redis.json").read_text()))
    server = running(Server(repository, "--redis", redis.url, "--timeout-ms", 20_000))

    def scores(*shops):
        candidates = [{"city": None, "tags": None} | shop for shop in shops]
        reply = server.predict({"model": "old", "context": {"hour": None}, "candidates": candidates})
        assert reply.keys() == {"model", "version", "scores"} and reply["version"] == 2
        return reply["scores"]

    composed, decomposed, inline, other = scores(
        {"shop": "Köln"}, {"shop": "Ko\u0308ln"}, {"shop.size": "s0"}, {"shop.size": "s3"}
    )
    assert composed == decomposed == inline != other == scores({"shop": "None"})[0]
    redis.client.set("features:shop:Ko\u0308ln", '{"size": "s3"}')
    eventually(lambda: scores({"shop": "Köln"}) == [other])


@pytest.mark.parametrize("store", ["redis", "folder"])
def test_a_format_2_bundle_and_its_history_give_both_outputs_as_they_did(tmp_path, running, store):
    old = shutil.copytree(ROOT / "tests/formats/2", tmp_path / "old")
    options, destination = [f"--table=ad={old}/ads.csv", "--history", old / "history"], ["--out", old / "history"]
    if store == "redis":
        redis = running(Redis(old / "redis"))
        redis.client.mset(json.loads((old / "redis.json").read_text()))
        options = destination = ["--redis", redis.url]
    server = running(Server(old / "repository", *options, "--timeout-ms", 20_000))
    released = pl.read_csv(old / "scores.csv")

    for row, (score, conversion) in zip(pl.read_csv(old / "rows.csv").to_dicts(), released.rows(), strict=True):
        context = {name: row.pop(name) for name in ("user", "place", "likes")}
        other = row | {"ad": 3, "seen": 9}  # sent with other names, so it is encoded apart
        reply = server.predict({"model": "old", "context": context, "candidates": [other, row, other]})
        close([reply["scores"][1], reply["conversions"][1]], [score, conversion])

    scored = clickscore.load("old", repository=old / "repository").score_frame(
        old / "rows.csv", {"ad": old / "ads.csv"}, old / "log.csv"
    )
    close(scored.to_numpy(), released.to_numpy())
    assert ": 0 records changed" in ok("features", "refresh", old / "old.yaml", *destination).out
    assert restore(Repository(old / "repository"), "old", 1).model.conversion
