"""The contract of POST /predict, against one real server and a real Redis."""

import gzip
import json
import re
import socket
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import copy_version
from tests.support.processes import Redis, Server, eventually
from tests.support.redis_setup import load_shop
from tests.support.serving import close, refused
from tests.support.shop import request

pytestmark = pytest.mark.xdist_group("predict")


@pytest.fixture(scope="module")
def store(tmp_path_factory, trained):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        load_shop(redis.url, trained)
        yield redis


@pytest.fixture(scope="module")
def server(tmp_path_factory, bundles, store):
    repository = tmp_path_factory.mktemp("models")
    copy_version(bundles[1], repository, 1)
    copy_version(bundles[2], repository, 1, name="other")
    with Server(repository, "--redis", store.url, "--timeout-ms", 20_000) as own:
        yield own


def inline_ad(ad, user=7):
    tables = shop.tables()
    row = tables["ad"].row(ad, named=True)
    return {
        "ad_id": ad,
        **{f"ad.{name}": row[name] for name in ("topic", "price", "tags")},
        "advertiser.tier": tables["advertiser"].filter(pl.col("advertiser_id") == row["advertiser_id"])["tier"][0],
        "ad_live.views": tables["ad_live"]["views"][shop.ADS + ad],
        "seen": json.loads(tables["user"]["views_by_ad"][user]).get(str(ad), 0),
    }


@pytest.mark.parametrize("count", [1, 4, 5, 40, 700, 10_000])
def test_scores_equal_offline_scores_in_request_order(server, expected, count):
    ads = np.random.default_rng(count).integers(shop.ADS, size=count).tolist()
    reply = server.predict(request(ads))
    assert reply.keys() == {"model", "version", "scores"}
    close(reply["scores"], expected[1][7, ads])


def test_each_named_model_answers_for_itself(server, expected):
    close(server.predict(request(model="other"))["scores"], expected[2][7, :6])
    assert np.abs(expected[1] - expected[2]).max() > 1e-3


def test_no_candidates_give_no_scores(server):
    assert server.predict(request([]))["scores"] == []


def test_keys_and_inline_features_mix_in_any_order(server, expected):
    candidates = [inline_ad(3), "5", {"ad_id": 9.0}, 1, inline_ad(2), {" AD_ID": "11.0"}, 3]
    close(server.predict(request(candidates))["scores"], expected[1][7, [3, 5, 9, 1, 2, 11, 3]])


def test_a_request_with_everything_inline_reads_nothing(server, store, expected):
    body, user = request([inline_ad(ad) for ad in range(8)]), shop.tables()["user"].row(7, named=True)
    body["context"] |= {"user.interest": user["interest"], "user.likes": user["likes"].split("|")}
    store.client.config_resetstat()
    close(server.predict(body)["scores"], expected[1][7, :8])
    assert "cmdstat_mget" not in store.client.info("commandstats")


def test_an_inline_value_beats_the_store_and_never_enters_the_cache(server, expected):
    overridden = server.predict(request([{"ad_id": 3, "ad.topic": "food"}, 3, inline_ad(3) | {"ad.topic": "food"}]))
    assert abs(overridden["scores"][0] - overridden["scores"][1]) > 1e-4
    close(overridden["scores"][0], overridden["scores"][2])
    close(server.predict(request([3]))["scores"], expected[1][7, [3]])


def test_an_inline_key_redirects_a_chained_lookup(server):
    scores = server.predict(
        request([{"ad_id": 0, "ad.advertiser_id": "a1"}, {"ad_id": 0, "advertiser.tier": "tin"}, 0])
    )
    close(scores["scores"][0], scores["scores"][1])
    assert scores["scores"][0] != scores["scores"][2]


def test_a_list_is_summed_whatever_its_order_length_or_neighbours(server):
    def score(*lists):
        return server.predict(request([{"ad_id": 1, "ad.tags": tags} for tags in lists]))["scores"]

    long = ["0", "1", "2", "3", "4", "5"]
    close(score(long), score(long[::-1]))
    assert abs(score(long)[0] - score(long[:5])[0]) > 1e-6
    close(score(["1"], long * 100, [], "1")[::3], score(["1"]) * 2)
    close(score([]), score(None))


def test_keys_that_the_store_lacks_are_listed_as_the_caller_wrote_them(server):
    reply = server.predict(request([1, 2**53, 2**53 + 1, "new", "new", 2**64 + 1, None], user="nobody"))
    assert reply["missing"]["user"] == ["nobody"]
    assert reply["missing"]["ad"] == reply["missing"]["ad_live"] == [2**53, 2**53 + 1, "new", 2**64 + 1]
    close(reply["scores"][1:6], [reply["scores"][1]] * 5)
    assert all(0 < score < 1 for score in reply["scores"])


def test_neighbouring_64_bit_ids_stay_distinct(server, store):
    for key, topic in ((2**62, "food"), (2**62 + 1, "sport")):
        store.client.set(
            f"features:ad:{key}", json.dumps({"topic": topic, "price": 1, "tags": "", "advertiser_id": "a1"})
        )
    scores = server.predict(request([2**62, 2**62 + 1, str(2**62 + 1)]))["scores"]
    assert scores[0] != scores[1] == scores[2]


def test_true_and_1_are_different_values(server):
    scores = server.predict(request([1, True, 1.0, "true"]))
    assert scores["missing"]["ad"] == [True]
    assert scores["scores"][0] == scores["scores"][2] != scores["scores"][1] == scores["scores"][3]


def test_unused_names_are_reported(server):
    body = request([{"ad_id": 1, "ad.topik": "food"}])
    body["context"] |= {"utm_source": "x", "position": 2}
    assert server.predict(body)["ignored"] == ["utm_source", "position", "ad.topik"]


def test_only_an_optional_feature_may_be_left_out(server):
    context = {"user_id": 7, "device": None}
    assert server.predict(request(context=context)) == server.predict(request(context=context | {"hour": None}))
    refused(server.post(request(context={"user_id": 7, "devise": "phone"})), 422, "'device'", "'devise'", "null")
    refused(server.post(request([1, {"ad": 2}])), 422, "candidates[1]", "'ad_id'")


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"model": "shoq"}, 404, ["shoq", "other, shop"]),
        ({"model": "../shop"}, 404, ["available"]),
        ({"model": None}, 422, ["'model'", "--model"]),
        ({"version": 9}, 404, ["loaded: 1"]),
        ({"version": 10**30}, 404, ["loaded: 1"]),
        ({"version": "../1"}, 422, ["version"]),
        ({"timeout": 5}, 422, ["timeout_ms"]),
        ({"timeout_ms": -1}, 422, ["timeout_ms"]),
        ({"timeout_ms": 0.0001}, 504, ["deadline"]),
        ({"candidates": [1] * 10_001}, 413, ["10,000"]),
        ({"candidates": "1"}, 422, ["candidates"]),
        ({"candidates": [1, [2]]}, 422, ["candidates[1]", "ad_id"]),
        ({"candidates": ["x" * 5000]}, 422, ["4,096"]),
        ({"candidates": [1, 2, {"ad_id": 1, "ad.price": "cheap"}]}, 422, ["candidates[2]", "ad.price", "cheap"]),
        ({"candidates": [{"ad_id": 1, "ad.price": "1e999"}]}, 422, ["finite"]),
        ({"candidates": [{"ad_id": 1, "ad.topic": {"a": 1}}]}, 422, ["ad.topic"]),
        ({"candidates": [{"ad_id": 1, "ad.tags": [1] * 1001}]}, 422, ["ad.tags", "1,000"]),
        ({"candidates": [{"ad_id": 1, "ad.tags": [[1]]}]}, 422, ["ad.tags"]),
        ({"context": {"user_id": 1, "device": "x", "user.views_by_ad": {"1": "many"}}}, 422, ["user.views_by_ad"]),
        ({"context": {"user_id": 1, "Device": "x", "DEVICE": "y"}}, 422, ["Device", "DEVICE"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_problem_that_names_the_cause(server, changes, status, words):
    refused(server.post(request() | changes), status, *words)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff\xfe", b'{"candidates": [NaN]}', b'{"candidates": [1e999]}',
     b'{"candidates": [-Infinity]}',
     b'{"candidates": ["\\ud800"]}', b'{"candidates": [' + b"9" * 5000 + b"]}", b'{"candidates": ' + b"[" * 100_000],
    ids=lambda body: repr(body[:24]),
)  # fmt: skip
def test_a_body_that_is_not_a_request_is_a_422(server, body):
    refused(server.http.post("/predict", content=body), 422)


@pytest.mark.parametrize("price", [1e39, -1e308, 10**30, "NaN", 0, True])
def test_extreme_numbers_give_finite_scores(server, price):
    assert 0 < server.predict(request([{"ad_id": 1, "ad.price": price}]))["scores"][0] < 1


def test_bodies_past_the_limit_are_refused_whether_declared_or_chunked(server):
    refused(server.http.post("/predict", content=b" " * (8 * 2**20 + 1)), 413, "8 MiB")
    refused(server.http.post("/predict", content=(b" " * 2**20 for _ in range(9))), 413, "8 MiB")
    refused(server.http.post("/predict", content=b'{"candidates": [' + b"{}," * 2_000_000 + b"{}]}"), 413, "10,000")
    assert server.http.post("/predict", content=json.dumps(request()).ljust(8 * 2**20)).status_code == 200


def post_encoded(server, content, encoding="gzip"):
    return server.http.post("/predict", content=content, headers={"Content-Encoding": encoding})


def test_a_compressed_body_gets_the_scores_of_a_plain_one(server, expected):
    plain = json.dumps(request()).encode()
    packed = gzip.compress(plain)
    for content, encoding in [
        (packed, "gzip"),
        (packed, "X-GZIP"),
        (zlib.compress(plain), "deflate"),
        (plain, "identity"),
        (gzip.compress(plain[:9]) + gzip.compress(plain[9:]), "gzip"),
        ((packed[at : at + 1] for at in range(len(packed))), "gzip"),
        (gzip.compress(plain.ljust(8 * 2**20)), "gzip"),
    ]:
        close(post_encoded(server, content, encoding).json()["scores"], expected[1][7, :6])


def test_a_body_that_cannot_be_decompressed_is_refused_by_its_cause(server):
    plain = json.dumps(request()).encode()
    packed = gzip.compress(plain)
    for content in (b"", packed[:30], packed[:-1]):
        refused(post_encoded(server, content), 422, "gzip", "cut short")
    for content in (plain, packed[:-8] + bytes(8), packed + b"more", gzip.compress(b"") * 2000 + packed):
        refused(post_encoded(server, content), 422, "not valid gzip")
    refused(server.http.post("/predict", content=packed), 422, "Content-Encoding: gzip")
    refused(post_encoded(server, gzip.compress(plain.ljust(8 * 2**20 + 1))), 413, "decompressed", "8 MiB")
    for encoding in ("br", "gzip, gzip"):
        refused(reply := post_encoded(server, packed, encoding), 415, f"'{encoding}'")
        assert reply.headers["accept-encoding"] == "gzip, deflate"


def test_endless_headers_and_slow_senders_are_cut_off_while_others_are_served(server):
    def answer_to(*parts):
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            for part in parts:
                connection.sendall(part)
                server.predict(request())
            return connection.recv(100)[:12]

    with ThreadPoolExecutor() as threads:
        slow = [threads.submit(answer_to, wire(request())[:cut]) for cut in (20, -5)]
        assert answer_to(b"POST /predict HTTP/1.1\r\nx: ", b"a" * 70_000, b"a" * 100) == b"HTTP/1.1 431"
        assert [each.result() for each in slow] == [b"HTTP/1.1 408"] * 2
    assert server.metric("requests_total", outcome="too_slow") == 2
    assert server.metric("requests_total", outcome="abandoned") == 0


def test_small_concurrent_requests_share_batches_and_a_bad_one_fails_alone(server, expected):
    bodies = [request([user % shop.ADS], user=user) for user in range(shop.USERS)]
    bodies[::5] = [request([{"ad_id": 1, "ad.price": "bad"}])] * len(bodies[::5])
    runs, rows = (server.metric(f"batch_size_{part}", graph="rows") for part in ("count", "sum"))

    load = closed_loop(server.port, list(map(wire, bodies)), seconds=1, connections=32)

    for exchange in load.exchanges:
        assert exchange.status == (422 if exchange.request % 5 == 0 else 200)
        if exchange.status == 200:
            close(json.loads(exchange.body)["scores"], [expected[1][exchange.request, exchange.request % shop.ADS]])
    assert server.metric("batch_size_sum", graph="rows") - rows == load.statuses()[200]
    assert server.metric("batch_size_count", graph="rows") - runs < load.statuses()[200]


def test_the_documented_examples_work_when_sent(server):
    content = server.http.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
    examples = [each["value"] for each in content["application/json"]["examples"].values()]
    detail = server.http.get("/models/shop").json()
    assert len(examples) == 2 and detail["features"]["candidate"]["ad.price"] == {"type": "number"}
    for example in [*examples, detail["example"]]:
        reply = server.predict(example)
        assert len(reply["scores"]) == len(example["candidates"]) and "ignored" not in reply
    assert "swagger" in server.http.get("/docs").text


def test_other_routes_and_methods_get_problem_documents(server):
    refused(server.http.get("/predict"), 405, "POST")
    refused(server.http.get("/nowhere"), 404)
    refused(server.http.get("/models/%2e%2e"), 404, "available")
    refused(server.http.delete("/models/shop"), 405)


def test_the_request_id_is_echoed_and_logged_and_no_value_is(server):
    body = request([{"ad_id": 1, "ad.price": "a-secret-value"}])
    assert server.post(body, headers={"X-Request-ID": 'r-"1"'}).headers["x-request-id"] == 'r-"1"'
    assert server.http.get("/healthz", headers={"X-Request-ID": "r2"}).headers["x-request-id"] == "r2"
    eventually(lambda: json.dumps('r-"1"') in server.log)
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [line["status"] for line in lines if line.get("request_id") == 'r-"1"'] == [422]
    assert "a-secret-value" not in server.log


def test_metrics_count_outcomes_stages_scores_and_feature_states(server):
    series = {
        "ok": ("requests_total", {"model": "shop", "outcome": "ok"}),
        "unknown model": ("requests_total", {"model": "", "outcome": "not_found"}),
        "timed": ("request_duration_seconds_count", {"model": "shop"}),
        "stages": ("stage_duration_seconds_count", {}),
        "scores": ("scores_total", {"model": "shop", "version": 1, "le": "+Inf"}),
        "unseen ids": ("feature_values_total", {"model": "shop", "feature": "ad_id", "state": "unseen"}),
        "missing topics": ("feature_values_total", {"model": "shop", "feature": "ad.topic", "state": "missing"}),
        "known tags": ("feature_values_total", {"model": "shop", "feature": "ad.tags", "state": "known"}),
        "absent": ("record_problems_total", {"entity": "ad", "problem": "missing"}),
    }
    before = {key: server.metric(name, **labels) for key, (name, labels) in series.items()}

    server.predict(request([0, 1, 2, "x", "y"]))
    server.post(request(model="a-callers-text"))

    added = [server.metric(name, **labels) - before[key] for key, (name, labels) in series.items()]
    assert added == [1, 1, 1, 5, 5, 2, 2, 6, 2]
    text = server.http.get("/metrics").text
    assert "a-callers-text" not in text and 'clickscore_request_duration_seconds_bucket{le="0.00025"' in text
    assert all(re.match(r"#|clickscore_", line) for line in text.splitlines())
    assert server.metric("model_version", model="shop") == 1
    assert 'clickscore_feature_training_share{feature="ad_id",model="shop",state="unseen"}' in text
    eventually(lambda: server.metric("requests_in_flight") == 0)


def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = [
        "--checks",
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    done = subprocess.run(
        [*command, "--max-examples", "60", "--seed", "0"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    assert server.metric("requests_total", outcome="error") == 0
