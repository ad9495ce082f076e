"""One value means one thing on every path; timestamps, shared vocabularies, caps and hashing."""

import csv
import json
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import clickscore
from clickscore.registry.repository import Repository
from clickscore_training.export.restore import restore
from tests.support import shop
from tests.support.helpers import offline_scores, ok
from tests.support.processes import ROOT, Redis, Server, eventually
from tests.support.serving import close

pytestmark = pytest.mark.xdist_group("feature types")

CATEGORIES = [0, 1, 17, -3, 2**53 + 1, 0.1, 1.5, 1e15, True, False, "017", "1.10", "NA", "é, x"]
MONDAY = int(datetime(2024, 3, 4, tzinfo=UTC).timestamp())
EXPERIMENT = """
name: kinds
data: {train: log.jsonl, label: y}
entities: {item: {key: item_id, cache: off}}
context:
  at: {type: timestamp, zone: Asia/Tokyo}
  clicked: {type: list, shares: ad}
candidate:
  ad: category
  item.c: category
  item.n: number
  item.l: list
  capped: {type: category, max_values: 3, optional: true}
  hashed: {type: category, hash_buckets: 8, optional: true}
model: {type: deepfm, dim: 8, mlp: [16]}
training: {epochs: 5}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Clicks rise at 9 in Tokyo, and when the ad is among those that the user clicked."""
    folder, random = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    with (folder / "log.jsonl").open("w") as log:
        for _ in range(12_000):
            hour, ad, clicked = (
                int(random.integers(14 * 24)),
                int(random.integers(6)),
                random.integers(7, size=2).tolist(),
            )
            which = random.integers(len(CATEGORIES), size=3)
            row = {"at": MONDAY + 3600 * hour, "ad": ad, "clicked": clicked, "capped": int(random.geometric(0.3))}
            row |= {
                "item.c": CATEGORIES[which[0]],
                "item.l": [CATEGORIES[at] for at in which[1:]],
                "item.n": random.normal(),
            }
            chance = 0.1 + 0.4 * (hour % 24 == 0) + 0.4 * (ad in clicked)
            log.write(
                json.dumps(row | {"hashed": int(random.integers(10**9)), "y": bool(random.random() < chance)}) + "\n"
            )
    (folder / "kinds.yaml").write_text(EXPERIMENT)
    published = clickscore.train(folder / "kinds.yaml", {"training.seed": 1}, repository=folder / "models")
    assert (published.name, published.version, published.held) == ("kinds", 1, False)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return clickscore.load("kinds", repository=folder / "models")


@pytest.fixture(scope="module")
def service(folder):
    with (
        Redis(folder / "redis") as redis,
        Server(folder / "models", "--redis", redis.url, "--timeout-ms", 20_000) as server,
    ):
        yield redis, server


def both_ways(model, server, *rows):
    """Scores offline, which must also be the server's."""
    rows = [
        {"at": MONDAY, "clicked": None, "ad": 1, "item.c": None, "item.n": None, "item.l": None} | row for row in rows
    ]
    scores = model.score(pd.DataFrame(rows, dtype=object))
    for row, score in zip(rows, scores, strict=True):
        context = {name: row.pop(name) for name in ("at", "clicked")}
        close(server.predict({"model": "kinds", "context": context, "candidates": [row]})["scores"], [score])
    return scores.tolist()


def test_a_timestamp_is_its_hour_and_weekday_in_the_stated_zone(folder, model, service):
    spellings = [MONDAY, MONDAY * 1000 + 3_599_999, "2024-03-04T09:00:00+09:00", "2024-03-11 00:30"]
    *same, later, next_day, absent = both_ways(
        model, service[1], *({"at": at} for at in [*spellings, MONDAY + 3600, MONDAY + 86_400, None])
    )
    close(same, [same[0]] * 4)
    assert same[0] > 2 * later and next_day != same[0] and absent != later
    field = restore(Repository(folder / "models"), "kinds", 1).encoder.fields["at"]
    assert [row - field.first_known for row in field.encode(MONDAY - 3600)] == [8, 24]  # Monday there, Sunday in UTC


def test_a_list_shares_another_fields_vocabulary_and_embeddings(folder, model, service):
    fields = restore(Repository(folder / "models"), "kinds", 1).encoder.fields
    assert fields["clicked"].encode([2, 6, "new"]) == [
        fields["ad"].encode_one(2),
        fields["ad"].encode_one(6),
        fields["ad"].unseen,
    ]
    assert fields["ad"].encode_one(6) != fields["ad"].unseen and fields["clicked"].missing != fields["ad"].missing
    rows = [{"ad": 2, "clicked": clicked, "at": MONDAY + 7200} for clicked in ([2, 4], [3, 4])]
    among, not_among = both_ways(model, service[1], *rows)
    assert among > 2 * not_among


def test_a_cap_keeps_the_commonest_values_and_hashing_bounds_a_field(folder, model, service):
    fields = restore(Repository(folder / "models"), "kinds", 1).encoder.fields
    assert [fields["capped"].encode_one(value) == fields["capped"].unseen for value in (1, 2, 3, 4)] == [False] * 3 + [
        True
    ]
    assert len(fields["hashed"].hashes) == 8
    assert (
        np.diff(sorted(both_ways(model, service[1], *({"hashed": f"new {n}"} for n in range(60))))) > 1e-6
    ).sum() == 7


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    category=st.sampled_from([*CATEGORIES, 17.0, "17", None]),
    amount=st.none() | st.booleans() | st.integers(-3, 3) | st.floats(-3, 3),
    member=st.sampled_from(CATEGORIES[:-1]),
)
def test_a_value_scores_the_same_from_every_format_from_redis_and_inline(
    folder, model, service, category, amount, member
):
    (redis, server), record = service, {"item_id": 5, "c": category, "n": amount, "l": [member, member]}
    pl.DataFrame([record]).write_parquet(folder / "item.parquet")
    (folder / "item.jsonl").write_text(json.dumps(record))
    pd.DataFrame([record]).to_csv(folder / "pandas.csv")
    with (folder / "item.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record, (record | {"l": f"{member},{member}"}).values()])
    body = {"model": "kinds", "context": {"at": MONDAY, "clicked": None}, "candidates": [{"ad": 1, "item_id": 5}]}
    rows = pl.DataFrame([body["context"] | body["candidates"][0]])

    (inline,) = both_ways(model, server, {f"item.{name}": record[name] for name in "cnl"})

    for frame in (pl.DataFrame([record]), pd.DataFrame([record])):
        close(model.score(rows, {"item": frame}), [inline])
    for name in ("item.parquet", "item.jsonl", "item.csv", "pandas.csv"):
        close(model.score(rows, {"item": folder / name}), [inline])
        ok("features", "load", "item", folder / name, "--key", "item_id", "--redis", redis.url, "--replace")
        close(server.predict(body)["scores"], [inline])
    redis.client.set("features:item:5", json.dumps(record))
    close(server.predict(body)["scores"], [inline])


def test_frames_score_as_files_do_and_mistakes_raise(trained, repository):
    model, tables = clickscore.load("shop", repository=repository), shop.tables()
    log = tables.pop("log")
    expected = offline_scores("shop", trained / "log.csv", repository, *shop.table_options(trained))
    as_pandas = pd.read_csv(trained / "log.csv").astype({"ad_id": "float32", "device": "category", "user_id": "Int64"})
    as_pandas["time"] = pd.to_datetime(as_pandas["time"], unit="s", utc=True)
    in_seconds = as_pandas.assign(time=log["time"].to_numpy().astype("datetime64[s]"))
    for rows in (log, log.lazy(), as_pandas, in_seconds, trained / "log.csv"):
        close(model.score(rows, tables), expected)
    assert len(model.score(log.head(0), tables)) == 0
    with pytest.raises(clickscore.ClickscoreError, match="no column 'device'"):
        model.score(log.drop("device"), tables)


def test_the_example_ad_server_ranks_by_bid_times_probability_and_falls_back(running, trained):
    server = running(
        Server(ROOT / "models", *(f"--table={name}={ROOT}/deploy/demo/{name}s.csv" for name in ("user", "ad")))
    )

    def auction(*options):
        command = [sys.executable, ROOT / "examples/ad_server.py", server.url, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    eventually(lambda: "scored by" in auction("--deadline-ms", "5000")[0])
    values = [float(line.split()[-1]) for line in auction("--deadline-ms", "5000")[2:]]
    assert values == sorted(values, reverse=True) and len(values) > 3
    server.stop()
    assert "fallback" in auction()[0]
