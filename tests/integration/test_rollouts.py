"""Swaps, rollouts, and a repository that misbehaves, against real servers."""

import json
import os
import resource
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from clickscore.registry.repository import Repository
from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import copy_version, edit_manifest, mistake, reseal
from tests.support.processes import Server, eventually
from tests.support.serving import close, refused, versions_answering, workers_of
from tests.support.shop import request


def listed(models):
    return {row["version"]: row for row in json.loads(models("list", "--json"))}


def test_twenty_swaps_under_load_fail_no_request_and_each_reply_is_its_versions(
    serve, redis, repository, bundles, expected
):
    server, done = serve("--redis", redis.url), threading.Event()
    sizes = [1, 3, 40]
    bodies = [wire(request(range(sizes[user % 3]), user=user)) for user in range(shop.USERS)]
    process, footprints = psutil.Process(server.process.pid), []
    with ThreadPoolExecutor() as threads:
        load = threads.submit(closed_loop, server.port, bodies, 200, connections=4, until=done.is_set)
        try:
            for version in range(2, 22):
                assert Repository(repository).publish("shop", bundles[2 - version % 2]) == version
                eventually(lambda own=version: server.predict(request())["version"] == own)
                maps = {each.path for each in process.memory_maps() if "weights.bin" in each.path}
                footprints.append((process.num_threads(), process.num_fds(), len(maps)))
        finally:
            done.set()

    assert load.result().statuses().keys() == {200}
    replies = [(each.request, json.loads(each.body)) for each in load.result().exchanges]
    assert len({reply["version"] for _, reply in replies}) >= 20
    for user, reply in replies:
        assert np.abs(reply["scores"] - expected[2 - reply["version"] % 2][user, : sizes[user % 3]]).max() < 1e-6
    assert (np.min(footprints[-5:], axis=0) <= np.max(footprints[:5], axis=0) + 2).all(), footprints


def damage_weights(content):
    def damage(folder):
        (folder / "weights.bin").write_bytes(content((folder / "weights.bin").read_bytes()))

    return damage


DAMAGE = {
    "bytes, not": damage_weights(lambda weights: weights[:-4]),
    "checksum": damage_weights(lambda weights: bytes(len(weights))),
    "is missing": lambda folder: (folder / "slate.onnx").unlink(),
    "incomplete or corrupt": lambda folder: (folder / "manifest.json").write_text('{"format_version": 1, "cre'),
    "upgrade clickscore": lambda folder: edit_manifest(folder, format_version=3),
    "not valid": lambda folder: edit_manifest(folder, files={"../../x": {"bytes": 1, "sha256": ""}}),
    "differ from PyTorch": lambda folder: (
        damage_weights(lambda weights: b"\xff" * len(weights))(folder),
        reseal(folder),
    ),
    "cannot be loaded": lambda folder: ((folder / "model.onnx").write_bytes(b"junk"), reseal(folder)),
}


def test_a_broken_version_is_refused_with_its_reason_and_the_old_one_serves_on(
    serve, repository, bundles, models, expected
):
    server = serve()
    for version, damage in enumerate(DAMAGE.values(), 2):
        damage(broken := copy_version(bundles[2], repository.parent / "staging", version))
        broken.rename(repository / "shop" / str(version))

    for version, reason in enumerate(DAMAGE, 2):
        assert reason in server.wait_for("shop", version, "refused")["reason"]
        assert reason in listed(models)[version]["reason"]
        eventually(lambda own=reason: own in server.log)
        assert server.metric("version_state", version=version, state="refused") == 1
    for own in (server, serve()):  # a restart too finds the last good one
        close(own.predict(request())["scores"], expected[1][7, :6])
    assert "checksum" in mistake("models", "pin", "shop", 3, "--repository", repository)

    shutil.copy(bundles[2] / "weights.bin", repository / "shop" / "2")  # the slow copy ends
    server.wait_for("shop", 2)
    close(server.predict(request())["scores"], expected[2][7, :6])


def test_a_bundle_may_hold_graphs_in_roles_that_this_release_does_not_know(serve, repository, expected):
    graphs = json.loads((repository / "shop/1/manifest.json").read_text())["graphs"]
    edit_manifest(repository / "shop/1", graphs=graphs | {"future": "future.onnx"}, a_new_key=1)
    (repository / "shop/1/parameters.safetensors").unlink()
    close(serve().predict(request())["scores"], expected[1][7, :6])


def test_the_live_version_survives_its_files_and_its_repository_going_away(
    serve, repository, bundles, models, expected
):
    copy_version(bundles[2], repository, 2)
    models("rollback", "shop")
    server = serve()

    repository.rename(away := repository.with_name("away"))
    eventually(lambda: server.metric("repository_readable") == 0)
    close(server.predict(request())["scores"], expected[1][7, :6])
    away.rename(repository)
    eventually(lambda: server.metric("repository_readable") == 1)

    state = (repository / "shop/state.json").read_text()
    (repository / "shop/state.json").write_text(state[:20])
    eventually(lambda: "state.json" in (server.http.get("/models/shop").json()["problem"] or ""))
    (repository / "shop/state.json").write_text(state)

    for file in (repository / "shop/1").iterdir():
        file.write_bytes(b"")
    close(server.predict(request())["scores"], expected[1][7, :6])
    shutil.rmtree(repository / "shop/1")
    copy_version(bundles[2], repository, 1, name="new")
    server.wait_for("new", 1)
    close(server.predict(request())["scores"], expected[1][7, :6])


def test_a_full_disk_delays_a_swap_and_loses_nothing(serve, repository, bundles):
    server = serve()
    (big := copy_version(bundles[2], repository.parent / "staging", 2) / "golden.json").write_text(
        big.read_text() + " " * 2**21
    )
    reseal(big.parent)
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**20, limits[1]))
    big.parent.rename(repository / "shop/2")
    assert "too large" in server.wait_for("shop", 2, "refused")["reason"]
    assert server.predict(request())["version"] == 1
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    server.wait_for("shop", 2)


def test_publishers_that_race_fail_or_die_never_reuse_or_change_a_version(repository, bundles, models, monkeypatch):
    store = Repository(repository)
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: store.publish("shop", bundles[2]), range(8))) == list(range(2, 10))
    for failure in (OSError(28, "No space left on device"), KeyboardInterrupt()):

        def copy_some(source, target, failure=failure):
            target.write_bytes(source.read_bytes())
            if source.name == "manifest.json":
                raise failure

        with monkeypatch.context() as patch, pytest.raises(type(failure)):
            patch.setattr(shutil, "copyfile", copy_some)
            store.publish("shop", bundles[2])
    assert [row["state"] for row in listed(models).values()] == ["served"] + ["standby"] * 8
    shutil.rmtree(repository / "shop/11")
    assert store.publish("shop", bundles[1]) == 12


def test_replicas_workers_and_restarts_follow_every_command(serve, repository, bundles, models):
    replicas = [serve("--workers", 2), serve()]

    def all_serve(version):
        for replica in replicas:
            eventually(lambda own=replica: all(versions_answering(own) == {version} for _ in range(3)))
        assert listed(models)[version]["state"] == "served"

    edit_manifest(held := copy_version(bundles[2], repository.parent / "staging", 2), held=["a gate failed"])
    held.rename(repository / "shop/2")
    assert replicas[1].wait_for("shop", 2, "held")["reason"] == "a gate failed" == listed(models)[2]["reason"]
    assert replicas[1].metric("version_state", state="held", reason="a gate failed") == 1
    refused(replicas[1].post(request(version=2)), 404)
    all_serve(1)
    models("promote", "shop", 2)
    all_serve(2)
    models("rollback", "shop")
    all_serve(1)
    assert "no version to serve" in mistake("models", "rollback", "shop", "--repository", repository)
    copy_version(bundles[1], repository, 3)
    all_serve(3)
    models("pin", "shop", 1)
    copy_version(bundles[2], repository, 4)
    replicas.append(serve())
    all_serve(1)
    models("unpin", "shop")
    all_serve(4)


def test_a_canary_takes_its_share_and_sticks(serve, repository, bundles, models, expected):
    copy_version(bundles[2], repository, 2)
    models("canary", "shop", 2, 20)
    server = serve()

    def on_canary(make, count):
        return {key for key in range(count) if server.predict(make(key))["version"] == 2}

    by_key = on_canary(lambda key: request(routing_key=f"k{key}"), 400)
    assert 55 < len(by_key) < 105
    by_context = on_canary(lambda user: request(user=user), 60)
    assert 0 < len(by_context) < 30 and by_context == on_canary(lambda user: request([9], user=f"{user}.0"), 60)
    elsewhere = {"device": "desktop", "hour": 23}
    assert by_context == on_canary(lambda user: request() | {"context": elsewhere | {"user_id": user}}, 60)
    close(server.predict(request(routing_key=f"k{min(by_key)}"))["scores"], expected[2][7, :6])
    assert server.predict(request(version=2))["version"] == 2

    models("canary", "shop", 2, 60)
    eventually(lambda: server.states("shop")[2]["reason"] == "60% of traffic")
    assert by_key < on_canary(lambda key: request(routing_key=f"k{key}"), 400)
    models("canary", "shop", 2, 0)
    server.wait_for("shop", 2, "held")
    assert not on_canary(lambda key: request(routing_key=key), 30)
    models("promote", "shop", 2)
    server.wait_for("shop", 2)


def test_a_shadow_is_measured_and_never_answers(serve, repository, bundles, models, expected):
    copy_version(bundles[2], repository, 2)
    models("shadow", "shop", 2)
    server = serve()
    close(server.predict(request())["scores"], expected[1][7, :6])
    eventually(lambda: server.metric("shadow_requests_total", outcome="scored") == 1)
    difference = np.abs(expected[1] - expected[2])[7, :6].mean()
    assert server.metric("shadow_difference_sum") == pytest.approx(difference, abs=1e-6)
    assert server.metric("scores_total", version=2, le="+Inf") == 6

    load = closed_loop(server.port, [wire(request(range(40)))], seconds=0.5, connections=200)
    assert load.statuses().keys() == {200} and server.metric("shadow_requests_total", outcome="dropped") > 0
    models("shadow", "shop", 2, "--stop")
    server.wait_for("shop", 2, "held")


def test_prune_keeps_the_served_version_the_one_before_and_those_in_use(repository, bundles, models):
    for version in range(2, 9):
        copy_version(bundles[2], repository, version)
    models("rollback", "shop")
    models("shadow", "shop", 2)
    assert "deleted 1, 3, 4, 5; kept 2, 6, 7, 8" in models("prune", "shop", "--keep", 1)
    assert {version: row["state"] for version, row in listed(models).items()} == {
        8: "withdrawn", 7: "served", 6: "standby", 2: "shadow",
    }  # fmt: skip


def test_commands_at_the_same_time_lose_no_change(repository, bundles):
    store = Repository(repository)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: store.change_rollout("shop", lambda state: state.withdraw(n)), range(2, 18)))
    assert store.rollout("shop").withdrawn == set(range(2, 18))


def test_a_killed_worker_is_replaced_and_leaves_no_stale_gauge(serve, repository, bundles):
    server = serve("--workers", 2)
    eventually(lambda: server.log.count("worker started") == 2)
    answered = len(closed_loop(server.port, [wire(request())], seconds=0.3).exchanges)
    assert server.metric("requests_total") == answered == server.metric("request_duration_seconds_count")

    shutil.rmtree(repository / "shop/1")  # the new worker must find the copy that its sibling serves
    workers_of(server)[0].kill()
    eventually(lambda: server.log.count("worker started") == 3, 60)
    server.http = httpx.Client(base_url=server.url, trust_env=False)
    assert server.metric("requests_total") == answered
    assert versions_answering(server) == {1}
    copy_version(bundles[2], repository, 2)
    eventually(lambda: server.metric("model_version") == 2)
    assert not [sample for sample in server.samples() if sample.labels.get("version") == "1"]
    threads = {json.loads(line).get("threads") for line in server.log.splitlines()} - {None}
    assert threads == {max(1, len(os.sched_getaffinity(0)) // 2)}


def test_sigterm_turns_readiness_off_then_finishes_what_is_in_flight(serve, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    server, body = serve(drain_seconds=2, env={"TMPDIR": str(scratch)}), wire(request())
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as unfinished:
        unfinished.sendall(body[:-5])
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/readyz").status_code == 503)
        assert server.predict(request())["version"] == 1
        eventually(lambda: not server.answers())
        unfinished.sendall(body[-5:])
        assert unfinished.recv(12) == b"HTTP/1.1 200"
    assert server.process.wait(20) == 0 and not list(scratch.iterdir())


def test_an_empty_repository_is_not_ready_until_a_model_arrives(running, tmp_path, bundles):
    server = running(Server(tmp_path))
    refused(server.http.get("/readyz"), 503, "no version")
    copy_version(bundles[1], tmp_path, 1)
    eventually(lambda: server.http.get("/readyz").status_code == 200)
