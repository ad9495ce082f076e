"""What a real server has loaded follows the repository, through slow loads, damage and killed commands."""

import asyncio
import fcntl
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from clickscore.bundle.manifest import Manifest
from clickscore.registry.repository import Repository
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.lifecycle import load_failures
from clickscore_service.lifecycle.local_cache import locked
from clickscore_service.settings import ServiceSettings
from clickscore_service.worker import Worker
from tests.support.helpers import copy_version, mistake, reseal
from tests.support.processes import eventually
from tests.support.serving import close, versions_answering
from tests.support.shop import request


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def described(server, name="shop"):
    return server.http.get(f"/models/{name}").json()


@contextmanager
def slow_load(server, repository, bundle, version, name="shop"):
    """Publishes a version whose load is under way within the block: its private copy is locked until the end."""
    checksum = Manifest.read(bundle).checksum
    (private,) = (repository.parent / "tmp").glob("clickscore-serve-*")
    (copy := private / "models" / name / f"{version}-{checksum}").mkdir(parents=True)
    with locked(copy, fcntl.LOCK_EX):
        copy_version(bundle, repository.parent / "staging", version, name)
        (repository / name).mkdir(exist_ok=True)
        (repository.parent / "staging" / name / str(version)).rename(repository / name / str(version))
        eventually(lambda: server.metric("versions_as_wanted", model=name) == 0 and version in server.states(name))
        yield


@pytest.fixture
def start(serve, tmp_path):
    (tmp_path / "tmp").mkdir()
    return lambda *options: serve(*options, env={"TMPDIR": str(tmp_path / "tmp")})


def test_a_command_lands_during_slow_loads_and_what_was_loading_never_answers(start, repository, bundles, models):
    copy_version(bundles[2], repository, 2)
    server = start()
    with slow_load(server, repository, bundles[1], 3), slow_load(server, repository, bundles[1], 1, "other"):
        models("pin", "shop", 1)
        server.wait_for("shop", 1)
    eventually(lambda: server.metric("version_loads_total", model="shop", outcome="loaded") == 3)
    server.wait_for("other", 1)

    def served():
        return [
            line["version"] for line in map(json.loads, server.log.splitlines()) if line["event"] == "version served"
        ]

    eventually(lambda: len(served()) >= 3)
    assert served() == [2, 1, 1] and versions_answering(server) == {1}


def test_a_rollback_withdraws_the_live_version_although_its_files_are_damaged_or_gone(
    start, repository, bundles, models
):
    store, server = Repository(repository), start()
    store.publish("shop", bundles[2])
    for damage in (shutil.rmtree, lambda folder: (folder / "weights.bin").write_bytes(b"")):
        server.wait_for("shop", live := store.publish("shop", bundles[1]))
        damage(repository / "shop" / str(live))
        assert f"version 2 is served; withdrew {live}" in models("rollback", "shop")
        server.wait_for("shop", 2)
    eventually(lambda: server.metric("versions_as_wanted") == 1)


def test_a_rollback_holds_although_the_withdrawn_version_is_pruned_before_the_next_poll(
    start, repository, bundles, models
):
    for version in (2, 3):
        copy_version(bundles[2], repository, version)
    server = start()
    server.process.send_signal(signal.SIGSTOP)
    assert "withdrew 3" in models("rollback", "shop") and "deleted 3" in models("prune", "shop", "--keep", 0)
    models("prune", "shop", "--keep", 0)
    server.process.send_signal(signal.SIGCONT)
    server.wait_for("shop", 2)


def test_a_model_that_can_never_be_copied_does_not_keep_the_others_from_starting(
    repository, bundles, tmp_path, monkeypatch
):
    for version in range(1, 6):
        copy_version(bundles[2], repository, version, "large")
    fetch = Repository.fetch

    def fetch_unless_large(self, name, *arguments):
        if name == "large":
            raise OSError("No space left on device")
        fetch(self, name, *arguments)

    async def start_and_stop():
        worker = Worker(ServiceSettings(str(repository)), RuntimeOptions(), tmp_path / "cache/models")
        await asyncio.wait_for(worker.start(), 20)
        await worker.stop()
        return worker.manager.models

    monkeypatch.setattr(Repository, "fetch", fetch_unless_large)
    monkeypatch.setattr(load_failures, "_FIRST_RETRY_SECONDS", 0)
    models = asyncio.run(start_and_stop())
    assert models["shop"].routing.served and "No space left" in models["large"].problem


def test_a_version_is_known_by_its_checksum_and_any_difference_is_a_problem(
    start, repository, bundles, models, expected
):
    server = start()
    before = described(server)["checksum"]
    shutil.rmtree(repository / "shop")
    copy_version(bundles[2], repository, 1)
    eventually(lambda: described(server)["checksum"] == json.loads(models("list", "--json"))[0]["checksum"] != before)
    close(server.predict(request())["scores"], expected[2][7, :6])

    copy_version(bundles[1], repository, 2)
    server.wait_for("shop", 2)
    (repository / "shop/1/weights.bin").write_bytes(b"")
    shutil.rmtree(next((repository.parent / "tmp").glob("*/models")))
    Repository(repository).change_rollout("shop", lambda state: state.withdraw(2))
    server.wait_for("shop", 1, "refused")
    assert server.states("shop")[2]["state"] == "withdrawn" and server.predict(request())["version"] == 2
    assert "is version 2" in described(server)["problem"] and "weights.bin" in described(server)["problem"]
    assert server.metric("versions_as_wanted") == 0

    shutil.copy(bundles[2] / "weights.bin", repository / "shop/1")
    server.wait_for("shop", 1)
    eventually(lambda: described(server)["problem"] is None)


def test_a_cut_state_file_is_outlived_by_restarts_and_can_be_repaired(start, repository, bundles, models):
    copy_version(bundles[2], repository, 2)
    models("rollback", "shop")
    (repository / "shop/state.json").write_text('{"format_vers')

    server = start()

    assert server.predict(request())["version"] == 1 and "models repair shop" in described(server)["problem"]
    assert "models repair shop" in mistake("models", "rollback", "shop", "--repository", repository)
    assert "version 1 is served" in models("repair", "shop")
    eventually(lambda: described(server)["problem"] is None)
    (repository / "shop/state.json").unlink()
    assert "repaired; shop: version 1 is served" in models("repair", "shop")
    assert "pinned to 2" in models("repair", "shop", "--pin", 2)
    for file in ("state.json", ".state.backup.json"):
        (repository / "shop" / file).write_text("")
    assert "--pin VERSION" in mistake("models", "repair", "shop", "--repository", repository)
    assert "pinned to 1" in models("repair", "shop", "--pin", 1)


def test_a_killed_commands_lock_is_free_at_once_and_its_publication_is_pruned(repository, bundles, models):
    stalled = (
        "import sys, shutil, pathlib; from clickscore.registry.repository import Repository as R; r = R(sys.argv[1]); "
        "shutil.copyfile = lambda *_: (held := r.lock('shop'), held.__enter__(), print(flush=True), input()); "
        "r.publish('shop', pathlib.Path(sys.argv[2]))"
    )
    command = [sys.executable, "-c", stalled, repository, bundles[1]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as publisher:
        publisher.stdout.readline()
        assert Repository(repository).collect_garbage("shop", ()) == [] and (repository / "shop/2").exists()
        publisher.kill()
    for _ in range(6):
        models("promote", "shop", Repository(repository).publish("shop", bundles[2]))

    assert "kept 7, 8; deleted the unfinished 2" in models("prune", "shop", "--keep", 1)

    assert names_in(repository / "shop/.claims") == ["7", "8", "floor"]
    assert names_in(repository / "shop") == [".claims", ".state.backup.json", "7", "8", "state.json"]
    assert Repository(repository).rollout("shop").promoted == {7, 8}


def test_a_deleted_model_is_unloaded(start, repository, bundles):
    Repository(repository).publish("other", bundles[2])
    server = start()
    server.predict(request(model="other"))
    shutil.rmtree(repository / "other")
    eventually(lambda: server.post(request(model="other")).status_code == 404, 40)
    assert not [sample for sample in server.samples() if sample.labels.get("model") == "other"]
    assert server.predict(request())["version"] == 1


def test_a_version_whose_entity_is_not_in_redis_takes_no_traffic_until_it_is(start, redis, repository, bundles, models):
    renamed = (bundles[2] / "manifest.json").read_text().replace('"ad_live', '"ad_stats')
    newer = copy_version(bundles[2], repository.parent / "staging", 2)
    for file in ("golden.json", "encoder.json"):
        (newer / file).write_text((newer / file).read_text().replace('"ad_live', '"ad_stats'))
    (newer / "manifest.json").write_text(renamed)
    reseal(newer)
    newer.rename(repository / "shop/2")
    models("canary", "shop", 2, 100)
    server = start("--redis", redis.url)

    assert "features load ad_stats" in server.wait_for("shop", 2, "refused")["reason"]
    models("promote", "shop", 2)
    eventually(lambda: "served version" in described(server)["problem"])
    assert versions_answering(server) == {1}
    for _ in range(3):
        Repository(repository).publish("shop", repository / "shop/2")
    assert "deleted 2, 3; kept 1, 4, 5" in models("prune", "shop", "--keep", 1)

    redis.client.mset({"features:ad_stats": "{}", "features:ad_stats:0": "{}"})
    server.wait_for("shop", 5)
