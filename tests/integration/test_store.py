"""Redis: loading it, caching it, and surviving it."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from clickscore.bundle.bundle import Bundle
from clickscore.errors import StoreDown
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.features.fetcher import RecordFetcher
from clickscore_service.features.plan import InputLayout
from clickscore_service.features.record_cache import RecordCache
from clickscore_service.settings import CacheSettings
from clickscore_service.stores.base import MAX_RECORD_BYTES, FeatureStore, parse_record
from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import Proxy, copy_version, mistake, ok
from tests.support.processes import Redis, Server, eventually, free_port
from tests.support.redis_setup import add_documented_users, as_user, certify, load_shop, mgets, refusals, with_store
from tests.support.serving import close, refused
from tests.support.shop import request


def change(redis, entity, key, **values):
    name = f"features:{entity}:{key}"
    redis.client.set(name, json.dumps(json.loads(redis.client.get(name)) | values))


def score(server, candidate):
    return server.predict(request([candidate]))["scores"][0]


@pytest.fixture
def proxy(redis):
    own = Proxy(redis.port)
    own.url = f"redis://127.0.0.1:{own.port}"
    yield own
    own.close()


def test_the_embedded_store_gives_the_scores_of_redis(serve, expected):
    reply = serve().predict(request([*range(shop.ADS), "new"]))
    close(reply["scores"][:-1], expected[1][7])
    assert reply["missing"] == {"ad": ["new"], "ad_live": ["new"]}


def test_without_a_store_features_must_come_inline(running, repository):
    server = running(Server(repository, "--model", "shop"))
    refused(server.post(request()), 422, "'ad.topic'", "--redis")
    example = server.http.get("/models/shop").json()["example"]
    assert len(server.predict(example | {"model": None})["scores"]) == len(example["candidates"])


def test_a_slate_takes_one_read_and_one_more_for_chained_keys_and_a_warm_cache_reads_no_ad(serve, redis):
    server, body = serve("--redis", redis.url), request(range(2000))
    redis.client.config_resetstat()  # the server has looked for the markers
    server.predict(body)
    assert mgets(redis) == 2
    misses = server.metric("cache_misses_total", entity="ad")
    server.predict(body)
    assert mgets(redis) == 3
    assert server.metric("cache_misses_total", entity="ad") == misses == 2000
    assert server.metric("cache_hits_total", entity="ad") == 2000


def test_changes_deletions_and_new_keys_show_in_scores(serve, redis):
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    as_food, as_tin = (
        score(server, {"ad_id": 3, "ad.topic": "food"}),
        score(server, {"ad_id": 0, "advertiser.tier": "tin"}),
    )
    assert score(server, 3) != as_food and score(server, 0) != as_tin and "missing" in server.predict(request([99]))

    change(redis, "ad", 3, topic="food")
    change(redis, "advertiser", "a0", tier="tin")
    redis.client.delete("features:ad:4")
    redis.client.set("features:ad:99", redis.client.get("features:ad:5"))

    eventually(lambda: score(server, 3) == as_food and score(server, 0) == as_tin)
    eventually(lambda: server.predict(request([4, 99]))["missing"]["ad"] == [4])


def test_a_change_during_the_read_that_fills_the_cache_is_not_lost(serve, redis, proxy):
    server = serve("--redis", proxy.url, "--cache-seconds", 3600, "--redis-timeout-ms", 20_000)
    other_score = score(server, 4)
    proxy.may_reply.clear()
    proxy.reply_arrived.clear()
    with ThreadPoolExecutor() as threads:
        stale = threads.submit(score, server, 3)
        proxy.reply_arrived.wait(20)
        size = server.metric("cache_bytes")
        change(redis, "ad", 3, topic="food")
        change(redis, "ad", 4, topic="cars")
        eventually(lambda: server.metric("cache_bytes") < size)
        proxy.may_reply.set()
    assert score(server, 4) != other_score
    assert score(server, 3) == score(server, {"ad_id": 3, "ad.topic": "food"}) != stale.result()


def test_writes_to_live_counters_never_evict_an_ads_static_part(serve, redis):
    server = serve("--redis", redis.url)
    wanted = score(server, {"ad_id": 3, "ad_live.views": 10**6})
    for views in [0] * 50 + [10**6]:
        change(redis, "ad_live", 3, views=views)
        score(server, 3)
    eventually(lambda: score(server, 3) == wanted)
    assert server.metric("cache_misses_total", entity="ad") == 1


def test_a_user_x_ad_map_is_never_cached_and_costs_no_read(serve, redis):
    server = serve("--redis", redis.url)
    scores = {seen: score(server, {"ad_id": 3, "seen": seen}) for seen in (0, 3)}
    assert scores[0] != scores[3]
    for views, seen in (({"3": 3}, 3), ({"4": 1}, 0), ('{"3": 3}', 3), (None, 0)):
        change(redis, "user", 7, views_by_ad=views)
        before = mgets(redis)
        assert score(server, 3) == scores[seen]
        assert mgets(redis) == before + 1


def test_a_bad_record_is_reported_and_harms_no_other_candidate(serve, redis, expected):
    server = serve("--redis", redis.url)
    for ad, stored in {1: b"[1]", 2: b"\xff", 3: b"", 8: b'{"price": NaN', 9: b"[" * 50_000}.items():
        redis.client.set(f"features:ad:{ad}", stored)
    change(redis, "ad", 4, price="cheap")
    change(redis, "ad", 10, topic=["a"])
    redis.client.set("features:ad:5", json.dumps({" TOPIC": "cars", "price": 1, "advertiser_id": "a0"}))
    change(redis, "user", 7, views_by_ad=json.loads(shop.tables()["user"]["views_by_ad"][7]) | {"6": "many"})

    reply = server.predict(request(range(12)))

    assert reply["invalid"] == {"ad": [1, 2, 3, 4, 8, 9, 10], "user": [7]}
    assert reply["incomplete"] == {"ad": ["tags"]}
    close(np.array(reply["scores"])[[0, 7, 11]], expected[1][7, [0, 7, 11]])
    close(reply["scores"][4], score(server, {"ad_id": 4, "ad.price": None}))
    assert server.metric("record_problems_total", entity="ad", problem="incomplete") == 1


def test_a_stopped_flushed_or_restarted_redis_is_a_503_until_it_is_back(serve, redis, trained, expected):
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    server.predict(request())
    redis.client.flushall()
    reply = server.post(request())
    refused(reply, 503, "marker", "SET features:")
    assert reply.headers["retry-after"] == "1"
    eventually(lambda: server.metric("cache_bytes") == 0)

    redis.stop()
    refused(server.post(request()), 503, "store is down")
    assert server.http.get("/readyz").status_code == 200 and server.metric("store_errors_total") == 2

    redis.start()
    load_shop(redis.url, trained)
    close(server.predict(request())["scores"], expected[1][7, :6])
    eventually(lambda: server.metric("cache_tracking", entity="ad") == 1)


def test_a_lost_tracking_connection_empties_the_cache(serve, redis):
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    as_food = score(server, {"ad_id": 3, "ad.topic": "food"})
    redis.client.client_kill_filter(_type="pubsub")
    change(redis, "ad", 3, topic="food")
    eventually(lambda: score(server, 3) == as_food)
    redis.client.client_kill_filter(_type="normal")
    assert score(server, 3) == as_food


def test_a_frozen_redis_is_a_504_or_with_degrade_a_marked_score(serve, redis, expected):
    strict, lenient = serve("--redis", redis.url), serve("--redis", redis.url, "--degrade")
    redis.process.send_signal(signal.SIGSTOP)
    refused(strict.post(request(timeout_ms=50)), 504, "50 ms")
    refused(strict.post(request()), 503, "no answer in time")
    reply = lenient.predict(request(timeout_ms=900))
    assert reply["degraded"] is True and len(reply["scores"]) == 6

    redis.process.send_signal(signal.SIGCONT)
    for server in (strict, lenient):
        eventually(lambda own=server: own.post(request()).json().keys() == {"model", "version", "scores"})
        close(server.predict(request())["scores"], expected[1][7, :6])


def test_late_and_cut_replies_never_reach_another_request(serve, proxy, expected):
    server = serve("--redis", proxy.url, "--cache-bytes", 0)
    bodies = [request(user=user, timeout_ms=5 if user % 2 else 20_000) for user in range(shop.USERS)]
    proxy.delay = 0.01
    slow = closed_loop(server.port, list(map(wire, bodies)), seconds=1, connections=8)
    proxy.cuts = True
    refused(server.post(request()), 503)
    proxy.delay, proxy.cuts = 0, False
    after = closed_loop(server.port, [wire(body | {"timeout_ms": 20_000}) for body in bodies], seconds=0.3)

    assert slow.statuses()[504] and slow.statuses()[200] and after.statuses().keys() == {200}
    for exchange in slow.exchanges + after.exchanges:
        if exchange.status == 200:
            close(json.loads(exchange.body)["scores"], expected[1][exchange.request, :6])


def test_where_tracking_is_forbidden_the_cache_expires_quickly_and_says_so(serve, redis):
    redis.client.execute_command("ACL", "SETUSER", "default", "-client|tracking")
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    as_food = score(server, {"ad_id": 3, "ad.topic": "food"})
    assert server.metric("cache_bytes") > 0
    change(redis, "ad", 3, topic="food")
    eventually(lambda: score(server, 3) == as_food)
    eventually(lambda: "tracking is not allowed, so cached records expire after 1 s" in server.log)
    assert server.metric("cache_tracking") == 0


def test_passwords_and_tls_work_and_no_password_is_shown(running, serve, tmp_path, trained, expected):
    certificate, port = tmp_path / "redis.pem", free_port()
    tls = ["--tls-port", port, *certify(tmp_path, "redis", "IP:127.0.0.1")]
    running(Redis(tmp_path / "redis", *tls, password="s3cret"))
    url = f"rediss://:s3cret@127.0.0.1:{port}/2?ssl_ca_certs={certificate}"
    load_shop(url, trained)

    good, bad = serve("--redis", url), serve("--redis", url.replace("s3cret", "s3cret-not"))

    close(good.predict(request())["scores"], expected[1][7, :6])
    assert good.metric("cache_tracking", entity="ad") == 1
    refused(reply := bad.post(request()), 503, "password")
    load = ["features", "load", "ad", trained / "ad.csv", "--key", "ad_id", "--redis"]
    errors = [
        mistake(*load, each) for each in (url.replace("s3cret", "s3cret-not"), "redis://:s3cret/x@[bad", "s3cret")
    ]
    assert "s3cret" not in "".join([good.log, bad.log, reply.text, *errors])


def test_a_new_version_starts_with_the_old_ones_hottest_keys(serve, redis, repository, bundles):
    server = serve("--redis", redis.url)
    server.predict(request())
    copy_version(bundles[2], repository, 2)
    server.wait_for("shop", 2)
    assert server.predict(request())["version"] == 2
    assert server.metric("cache_misses_total", entity="ad") == 6


def test_the_cache_stays_within_its_bytes_and_drops_the_oldest():
    cache, read = RecordCache(max_bytes=50_000, lifetime=1e9), object()
    keys = list(map(str, range(1000)))
    cache.begin_read(keys, read)
    cache.fill([(key, (None, b"x" * 40)) for key in keys], read, started=0)
    assert 45_000 < cache.bytes <= 50_000
    assert cache.get(["0", "999"]) == [None, (None, b"x" * 40)]


def test_records_that_came_together_expire_one_by_one_and_none_late(monkeypatch):
    cache, read, keys = RecordCache(max_bytes=10**8, lifetime=10), object(), list(map(str, range(5000)))
    cache.begin_read(keys, read)
    cache.fill([(key, (None, b"x")) for key in keys], read, started=0)

    def kept_at(moment):
        monkeypatch.setattr("clickscore_service.features.record_cache.monotonic", lambda: moment)
        by_text, by_integer = cache.get(keys), cache.get(range(5000))
        assert by_text == by_integer
        return sum(map(bool, by_text))

    assert [kept_at(moment) for moment in (7.9, 8.5, 9.5, 10)] == pytest.approx([5000, 4000, 2000, 0], abs=2)


def test_each_spelling_of_a_cached_key_finds_its_record_and_its_change(serve, redis):
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    spellings, first = [3, "3", " 3", "3.0", 3.0], score(server, 3)
    assert [score(server, each) for each in spellings] == [first] * 5
    assert server.metric("cache_misses_total", entity="ad") == 1
    score(server, 1)
    assert [server.predict(request([key]))["missing"]["ad"] for key in (True, "03")] == [[True], ["03"]]
    refused(server.post(request(["3", "x" * 5000])), 422, "candidates[1]", "over the limit")

    change(redis, "ad", 3, topic="food")
    as_food = score(server, {"ad_id": 3, "ad.topic": "food"})
    eventually(lambda: [score(server, each) for each in spellings] == [as_food] * 5)


def test_a_read_is_sent_without_waiting_for_the_reply_to_the_one_before(serve, redis, proxy, expected):
    server = serve("--redis", proxy.url, "--redis-timeout-ms", 20_000)
    server.predict(request())
    proxy.may_reply.clear()
    with ThreadPoolExecutor() as threads:
        replies, before = [], mgets(redis)
        for user in range(3):
            replies.append(threads.submit(server.predict, request(user=user)))
            eventually(lambda: mgets(redis) == before + len(replies))
        proxy.may_reply.set()
    close([reply.result()["scores"] for reply in replies], expected[1][:3, :6])


def test_a_connection_that_redis_closed_while_idle_costs_no_request(serve, redis, expected):
    server = serve("--redis", redis.url)
    for _ in range(5):
        close(server.predict(request())["scores"], expected[1][7, :6])
        redis.client.client_kill_filter(_type="normal", skipme=True)


def test_odd_records_and_expiries_under_the_documented_acl(running, serve, tmp_path, trained, expected):
    redis = running(Redis(tmp_path / "redis", "--enable-debug-command", "local"))
    add_documented_users(redis)
    redis.client.execute_command("DEBUG", "SET-ACTIVE-EXPIRE", 0)  # as when Redis has too many keys to get round to
    load_shop(as_user(f"{redis.url}/2", "load"), trained)
    load_shop(as_user(redis.url, "load"), trained)
    server = serve("--redis", as_user(redis.url, "serve"), "--cache-seconds", 3600)
    assert with_store(as_user(f"{redis.url}/2", "serve"), lambda store: store.unloaded_entities(["ad", "shoe"])) == [
        "shoe"
    ]
    assert [each["redir"] for each in redis.client.client_list("pubsub")] == ["0", "0"]

    change(redis, "ad", 0, unused=float("nan"), more=[float("inf"), {"NaN": -float("inf")}])
    change(redis, "ad", 1, price=float("nan"), topic=float("nan"), tags=float("nan"))
    change(redis, "ad", 2, price=float("inf"))
    change(redis, "ad", 3, unused="x" * MAX_RECORD_BYTES)
    redis.client.delete("features:ad:4", "features:user:8")
    redis.client.hset("features:ad:4", "topic", "food")
    redis.client.rpush("features:user:8", "food")
    reply = server.predict(request())
    assert reply["invalid"] == {"ad": [2, 3, 4]} and not reply.keys() & {"missing", "incomplete"}
    close(np.array(reply["scores"])[[0, 5]], expected[1][7, [0, 5]])
    close(reply["scores"][1], score(server, {"ad_id": 1, "ad.price": None, "ad.topic": None, "ad.tags": None}))
    close(reply["scores"][2], score(server, {"ad_id": 2, "ad.price": None}))
    assert server.predict(request([5], user=8))["invalid"] == {"user": [8]}

    redis.client.set("features:ad:cafe\u0301", redis.client.get("features:ad:6"), px=1500)
    redis.client.pexpire("features:ad:6", 1500)
    body = request([6, "caf\u00e9", 5])
    assert "ad" not in server.predict(body)["missing"]
    time.sleep(1.5)
    assert server.predict(body)["missing"]["ad"] == [6, "caf\u00e9"]
    assert refusals(redis) == set() and server.metric("cache_tracking", entity="ad") == 1


def test_an_entity_that_has_lapsed_is_a_503_unless_it_may_be_empty(serve, redis, trained, expected):
    server = serve("--redis", redis.url, "--cache-seconds", 3600)
    ads = redis.client.keys("features:ad:*")
    for key in ads:
        redis.client.pexpire(key, 1500)
    assert server.predict(request([0, 99]))["missing"]["ad"] == [99]
    eventually(lambda: not redis.client.exists(*ads))
    for candidates in ([99], [0], [1, 2]):
        refused(server.post(request(candidates)), 503, "features:ad and no record", "may_be_empty")
    assert server.metric("store_errors_total", kind="no_records") == 3

    redis.client.set("features:ad", '{"may_be_empty": true}')
    eventually(lambda: server.post(request([1])).json().get("missing") == {"ad": [1]})
    load_shop(redis.url, trained)
    assert json.loads(redis.client.get("features:ad"))["may_be_empty"] is True
    eventually(lambda: "missing" not in server.predict(request()))
    close(server.predict(request())["scores"], expected[1][7, :6])


def test_among_more_keys_than_one_scan_covers_a_rare_entity_is_found_and_a_lapsed_one_noticed(
    running, tmp_path, monkeypatch
):
    monkeypatch.setattr("clickscore_service.stores.redis.sampling._KEYS_PER_STEP", 10)
    monkeypatch.setattr("clickscore_service.stores.redis.presence._MIN_RETRY_SECONDS", 0)
    monkeypatch.setattr("clickscore_service.stores.redis.presence._RETRY_PER_SCAN_SECOND", 0)
    redis = running(Redis(tmp_path / "redis"))
    ads = [f"features:ad:{number}" for number in range(3000)]
    others = [f"other:{number}" for number in range(6000)]
    redis.client.mset(dict.fromkeys([*ads, *others, "features:ad", "features:rare", "features:rare:1"], "{}"))

    async def reads(store, entity, count):
        for _ in range(count):
            assert await store.read({entity: ["new"]}) == {entity: [None]}
            await asyncio.sleep(0.005)

    async def use(store):
        await reads(store, "rare", 60)
        await reads(store, "ad", 1)
        redis.client.delete(*ads)
        with pytest.raises(StoreDown, match="no record"):
            await reads(store, "ad", 1)

    with_store(redis.url, use)
    with pytest.raises(StoreDown, match="no record"):
        with_store(redis.url, lambda store: reads(store, "ad", 4000))


def test_a_redis_without_resp3_and_the_optional_commands_is_still_tracked_and_read(running, serve, tmp_path, trained):
    redis = running(Redis(tmp_path / "redis"))
    load_shop(redis.url, trained)
    redis.client.save()
    redis.stop()
    old = Redis(tmp_path / "redis", "--rename-command", "HELLO", "")
    old.client = type(old.client)(port=old.port, host="127.0.0.1", protocol=2)
    running(old).client.execute_command("ACL", "SETUSER", "default", "-scan", "-type")
    server = serve("--redis", old.url, "--cache-seconds", 3600)
    as_food = score(server, {"ad_id": 3, "ad.topic": "food"})
    change(old, "ad", 3, topic="food")
    eventually(lambda: score(server, 3) == as_food)
    assert server.predict(request([99], user=99))["missing"]["user"] == [99]

    old.client.execute_command("ACL", "SETUSER", "default", "-pttl")
    assert server.predict(request([4, 98]))["missing"]["ad"] == [98]
    old.client.flushall()
    refused(server.post(request()), 503, "marker")
    eventually(lambda: "Redis refuses PTTL" in server.log)
    assert [server.log.count(f"Redis refuses {command}") for command in ("SCAN", "TYPE", "PTTL")] == [1, 1, 1]


def test_tracking_needs_neither_redirect_nor_a_subscription(redis):
    redis.client.execute_command("ACL", "SETUSER", "default", "-client|id", "-subscribe")

    async def use(store):
        cache, changes = RecordCache(10**6, 60), asyncio.Queue()
        cache.invalidate = changes.put_nowait
        await store.watch("ad", cache)
        change(redis, "ad", 3, topic="food")
        return await asyncio.wait_for(changes.get(), 20)

    assert with_store(redis.url, use) == ["3"]


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (rb'{"a": "NaN \" Infinity\\", "b": NaN}', {"a": 'NaN " Infinity\\', "b": None}),
        (b'{"a": [-Infinity, 1e999], "b": 0.5}', {"a": [-np.inf, np.inf], "b": 0.5}),
        (b"NaN", None),
        (b'{"a": NaN, "' + b'\\"' * 100_000, None),
    ],
    ids=["in text", "infinite", "alone", "unclosed"],
)
def test_nan_and_infinity_are_read_outside_text_only(stored, values):
    assert parse_record(stored) == values


def test_large_records_are_encoded_over_many_turns_of_the_event_loop(bundles):
    class Large(FeatureStore):
        async def read(self, wanted):
            return {"ad": [json.dumps({"unused": "x" * 100_000}).encode()] * 20}

    encoder = Bundle(bundles[1], RuntimeOptions()).encoder
    fetcher = RecordFetcher(encoder.schema, InputLayout(encoder).record_encoders, Large(), CacheSettings())

    async def turns():
        reading, count = asyncio.create_task(fetcher.read({"ad": list(map(str, range(20)))})), 0
        while not reading.done():
            count += 1
            await asyncio.sleep(0)
        assert len(reading.result()["ad"]) == 20
        return count

    assert asyncio.run(turns()) >= 20


def test_records_with_a_ttl_leave_the_cache_on_time_in_any_order(monkeypatch):
    cache, read, ttls = RecordCache(10**6, lifetime=100), object(), {"a": np.inf, "b": 5, "c": 2, "d": 3}
    for own in [ttls] * 50 + [ttls | {"d": 7}]:
        cache.invalidate(["d"])
        cache.begin_read(own, read)
        cache.fill([(key, (None, b"x")) for key in own], read, 0, own)

    def kept_at(moment):
        monkeypatch.setattr("clickscore_service.features.record_cache.monotonic", lambda: moment)
        return "".join(key for key, record in zip(ttls, cache.get(list(ttls)), strict=True) if record)

    assert list(map(kept_at, (1, 2, 4, 5, 7))) == ["abcd", "abd", "abd", "ad", "a"]


class TestFeaturesLoad:
    @pytest.fixture
    def load(self, redis, tmp_path):
        def arguments(text, *options, name="table.csv"):
            if text is not None:
                (tmp_path / name).write_text(text)
            return ["features", "load", "item", tmp_path / name, "--key", "id", "--redis", redis.url, *options]

        return arguments

    def test_cells_are_stored_as_written_under_canonical_keys(self, load, redis):
        ok(*load('ID;price;note\n17.0;1,50;""\n017;;"a;b"\n', "--prefix", "f", "--ttl", 500))
        assert json.loads(redis.client.get("f:item:17")) == {"ID": "17.0", "price": "1,50", "note": None}
        assert json.loads(redis.client.get("f:item:017")) == {"ID": "017", "price": None, "note": "a;b"}
        assert json.loads(redis.client.get("f:item"))["columns"] == ["ID", "price", "note"]
        assert 0 < redis.client.ttl("f:item:17") <= 500 and redis.client.ttl("f:item") == -1

    def test_parquet_keeps_its_lists_and_maps(self, load, redis, tmp_path):
        row = {"id": [1], "tags": [[3, 4]], "views": [{"5": 2}], "rate": pl.Series([0.1], dtype=pl.Float32)}
        pl.DataFrame(row).with_columns(gap=float("nan")).write_parquet(tmp_path / "t.parquet")
        ok(*load(None, name="t.parquet"))
        stored = json.loads(redis.client.get("features:item:1"))
        assert stored == {"id": 1, "tags": [3, 4], "views": {"5": 2}, "rate": 0.1, "gap": None}

    def test_dropping_a_column_needs_replace(self, load, redis):
        ok(*load("id,a,b\n1,2,3\n"))
        assert "--replace" in mistake(*load("id,a\n1,9\n"))
        assert json.loads(redis.client.get("features:item:1"))["a"] == "2"
        ok(*load("id,a\n1,9\n", "--replace"))
        assert json.loads(redis.client.get("features:item:1")) == {"id": "1", "a": "9"}

    @pytest.mark.parametrize("options", [[], ["--time", "updated_at"]])
    def test_a_history_stores_each_keys_latest_row(self, load, redis, options):
        ok(*load("id,updated_at,n\n1,2024-01-02,new\n2,2024-01-01,only\n1,2024-01-01,old\n", *options))
        assert [json.loads(redis.client.get(f"features:item:{key}"))["n"] for key in (1, 2)] == ["new", "only"]

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("id,n\n1,a\n2,b\n1.0,c\n", ["row 2", "row 4", "--time"]),
            ("id,n\n1,a\n,b\n", ["row 3", "empty"]),
            ("id,n\n1,a\n2,b,c\n", ["table.csv"]),
            ("key,n\n1,a\n", ["no column 'id'"]),
            ("id,n\n", ["no rows"]),
            pytest.param(f"id,n\n1,a\n2,{'é' * 140_000}\n", ["key '2'", "limit of 262,144"], id="too large"),
            ("", ["empty"]),
        ],
    )
    def test_a_bad_file_leaves_redis_as_it_was(self, load, redis, text, words):
        line = mistake(*load(text))
        assert all(word in line for word in words), line
        assert redis.client.keys("features:item*") == []
