"""Starting the server, guarding it, and overloading it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import parse_headers

import onnxruntime
import psutil
import pytest

from clickscore.cpus import usable_cpus
from clickscore_service.batching.accept_backoff import AcceptBackoff
from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import Proxy, ok
from tests.support.processes import clickscore, eventually
from tests.support.serving import close, refused
from tests.support.shop import request


def test_a_mistake_at_start_is_one_line_and_status_2(repository, trained):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "no repository at": ["--repository", repository / "typo"],
            "it has: shop": ["--model", "shoq"],
            "not both": ["--redis", "redis://127.0.0.1:1", *shop.table_options(trained)],
            "--redis takes a URL": ["--redis", "localhost"],
            "no file matches": ["--table", "ad=nowhere.csv"],
            "did you mean 'ad'": ["--table", f"ads={trained}/ad.csv"],
            "no column 'ad_id'": ["--table", f"ad={trained}/user.csv"],
            "cannot listen": ["--port", taken.getsockname()[1]],
            "--workers": ["--workers", 0],
        }
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            mistakes["onnxruntime-gpu"] = ["--device", "cuda"]
        for words, options in mistakes.items():
            done = clickscore("serve", "--repository", repository, "--port", 0, *options, check=False, timeout=60)
            assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1, done.stderr


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, files, most):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == (most or len(psutil.Process().cpu_affinity()))


def test_it_listens_on_loopback_without_torch_and_a_token_guards_all_but_health(serve):
    server = serve(env={"CLICKSCORE_TOKEN": "open-sesame", "CLICKSCORE_MODEL": "shop"})
    process = psutil.Process(server.process.pid)
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    for path in ("/metrics", "/models", "/models/shop", "/docs", "/openapi.json"):
        refused(server.http.get(path), 401, "Bearer")
    refused(server.post(request(), headers={"Authorization": "Bearer open"}), 401)
    assert server.post(request(model=None), headers={"Authorization": "bearer open-sesame"}).status_code == 200
    assert "open-sesame" not in server.log


def test_overload_is_refused_health_still_answers_and_an_idle_server_refuses_nothing(serve, expected):
    server, ads = serve(), list(range(shop.ADS)) * 10
    with ThreadPoolExecutor() as threads:
        load = threads.submit(closed_loop, server.port, [wire(request(ads, timeout_ms=100))], 1.5, connections=600)
        while not load.done():
            assert server.http.get("/healthz").status_code == server.http.get("/metrics").status_code == 200

    statuses = load.result().statuses()
    assert statuses[503] and statuses[200] and statuses.keys() <= {200, 503, 504}
    for exchange in [each for each in load.result().exchanges if each.status == 200][::20]:
        close(json.loads(exchange.body)["scores"], expected[1][7, ads])
    assert server.metric("requests_total", outcome="overloaded") == statuses[503]
    assert server.metric("requests_in_flight") == 0
    assert all(server.post(request(ads, timeout_ms=1)).status_code != 503 for _ in range(20))


def test_work_for_callers_who_left_is_dropped(serve, redis):
    proxy = Proxy(redis.port)
    server = serve("--redis", f"redis://127.0.0.1:{proxy.port}", "--redis-timeout-ms", 20_000)
    proxy.may_reply.clear()
    connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(200)]
    for connection in connections:
        connection.sendall(wire(request()))
    eventually(lambda: server.metric("requests_in_flight") == 200)
    for connection in connections:
        connection.close()
    eventually(lambda: len(psutil.Process(server.process.pid).net_connections()) < 20)
    proxy.may_reply.set()

    eventually(lambda: server.metric("requests_total", outcome="abandoned") == 200)
    assert server.metric("batch_size_count") == server.metric("requests_in_flight") == 0
    assert len(server.predict(request())["scores"]) == 6
    proxy.close()


def test_a_long_request_takes_turns_with_short_ones(serve):
    server = serve()
    bodies = [wire(request(range(10_000))), wire(request())]
    with ThreadPoolExecutor() as threads:
        long, short = threads.map(lambda body: closed_loop(server.port, [body], 1.5, connections=1), bodies)
    assert long.statuses().keys() == short.statuses().keys() == {200}
    assert len(short.exchanges) > 4 * len(long.exchanges)


def test_explain_shows_each_features_value_source_and_state(repository, redis, tmp_path, expected):
    body = request([3, {"ad_id": "new", "ad.topic": "opera"}], context={"user_id": 7, "device": "phone", "hour": 9})
    (tmp_path / "request.json").write_text(json.dumps(body))
    command = ["explain", tmp_path / "request.json", "--redis", redis.url, "--repository", repository]

    explained = ok(*command, "--json").json

    def row(rows, feature):
        return next((each["value"], each["source"], each["state"]) for each in rows if each["feature"] == feature)

    stored, new = (candidate["features"] for candidate in explained["candidates"])
    assert explained["candidates"][0]["score"] == pytest.approx(expected[1][7, 3], abs=1e-6)
    assert row(explained["context"], "device") == ("phone", "request", "known")
    assert row(explained["context"], "position") == (1, "default", "known")
    assert row(stored, "ad.topic") == ("sport", "store", "known")
    assert row(stored, "advertiser.tier") == ("tin", "store", "known")
    assert row(new, "ad.topic") == ("opera", "request", "unseen")
    assert row(new, "ad.price") == (None, "default", "missing")
    assert row(new, "seen") == (0, "default", "known")
    assert '"opera"' in ok(*command).out


def test_a_time_slice_waits_while_connections_keep_coming_but_not_for_ever(monkeypatch):
    backoff, now = AcceptBackoff(), [1.0]
    monkeypatch.setattr("clickscore_service.batching.accept_backoff.monotonic", lambda: now[0])
    assert not backoff.should_yield(0.05)
    backoff.note_connection()
    assert [backoff.should_yield(0.05) for _ in range(6)] == [True] * 4 + [False] * 2
    waits = []
    for _ in range(5):
        backoff.note_connection()
        waits.append(backoff.should_yield(0.05))
        now[0] += 0.0015
    assert waits == [True, True, True, False, True]


def test_pipelined_and_closing_requests_get_whole_replies_in_order(serve, expected):
    server = serve()
    requests = [wire(request(user=user), headers="connection: close\r\n" * (user == 3)) for user in range(4)]
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as client, client.makefile("rb") as replies:
        client.sendall(b"".join(requests))
        for user in range(4):
            assert replies.readline() == b"HTTP/1.1 200 OK\r\n"
            headers = parse_headers(replies)
            assert headers["date"] and headers["content-type"] == "application/json"
            close(json.loads(replies.read(int(headers["content-length"])))["scores"], expected[1][user, :6])
        assert replies.read() == b""
