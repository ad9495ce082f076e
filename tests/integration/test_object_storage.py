"""A repository, logs and tables on a real S3-compatible server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
import torch

from clickscore.registry.repository import Repository
from clickscore.storage import open_storage
from clickscore.storage import s3 as s3_storage
from clickscore_service.lifecycle import poller
from clickscore_training.export.restore import restore
from tests.support import shop
from tests.support.helpers import mistake, ok, train
from tests.support.processes import Process, Server, eventually, free_port
from tests.support.serving import close

pytestmark = [
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS; `make tools` installs it"),
    pytest.mark.xdist_group("s3"),
]


class SeaweedFS(Process):
    def __init__(self, folder):
        ports = {
            f"-{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.url, self._filer = (f"http://127.0.0.1:{ports[f'-{part}.port']}" for part in ("s3", "filer"))
        options = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={folder}",
            "-master.volumeSizeLimitMB=16",
            "-volume.max=100",
        ]
        options += [
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-volume.preStopSeconds=0",
            "-master.raftHashicorp",
        ]
        super().__init__(
            ["weed", "server", "-s3", *options, *(f"{name}={port}" for name, port in ports.items())], cwd=folder
        )

    def answers(self):
        with suppress(httpx.TransportError):
            made = httpx.post(f"{self._filer}/buckets/ads/ready", files={"file": b"x" * 5000}, trust_env=False)
            return made.is_success and httpx.get(self.url, trust_env=False)

    def stop(self):
        self.process.kill()
        super().stop()


@pytest.fixture(scope="module", autouse=True)
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        with SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
            patch.setenv("AWS_ENDPOINT_URL", server.url)
            yield server


def test_training_publishing_serving_and_rollouts(running, trained, bundles, expected, tmp_path):
    bucket, repository = open_storage("s3://ads"), "s3://ads/models"
    for entity in shop.KEYS:
        bucket.write(f"tables/{entity}.csv", trained / f"{entity}.csv")
    for at, part in enumerate(shop.tables()["log"].iter_slices(1000)):
        bucket.write(f"logs/day={at}/part.csv", part.write_csv().encode())
    bucket.write("logs/_SUCCESS", b"")
    tables = {entity: f"s3://ads/tables/{entity}.csv" for entity in shop.KEYS}
    sources = [f"entities.{entity}.table={table}" for entity, table in tables.items()]
    train(shop.write(tmp_path), repository, *(f"--set={each}" for each in [*sources, "data.train=s3://ads/logs/day=*"]))
    weights = [restore(Repository(own), "shop", 1).model.state_dict() for own in (repository, trained / "models")]
    torch.testing.assert_close(*weights)

    server = running(Server(repository, *(f"--table={entity}={table}" for entity, table in tables.items())))
    close(server.predict(shop.request())["scores"], expected[1][7, :6])
    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(lambda _: Repository(repository).publish("shop", bundles[2]), range(6))) == [
            2,
            3,
            4,
            5,
            6,
            7,
        ]
    server.wait_for("shop", 7)
    close(server.predict(shop.request())["scores"], expected[2][7, :6])
    ok("models", "rollback", "shop", "--repository", repository)
    server.wait_for("shop", 6)
    ok("models", "prune", "shop", "--keep", 1, "--repository", repository)
    listed = json.loads(ok("models", "list", "--json", "--repository", repository).out)
    assert [(row["version"], row["state"]) for row in listed] == [(7, "withdrawn"), (6, "served"), (5, "standby")]
    eventually(lambda: 2 not in server.states("shop"))
    assert not bucket.walk("models/shop/1")
    ok(
        "score",
        "shop",
        "s3://ads/logs",
        "--out",
        tmp_path / "s.csv",
        "--repository",
        repository,
        *shop.table_options(trained),
    )
    assert len((tmp_path / "s.csv").read_text().splitlines()) == 1 + shop.ROWS


def test_an_idle_server_makes_one_cheap_read_a_poll_for_all_its_workers(bundles, tmp_path, monkeypatch):
    repository, calls, now = Repository("s3://ads/idle"), [], [1000.0]
    for name in ("a", "a", "b"):
        repository.publish(name, bundles[1])
    monkeypatch.setattr(poller, "monotonic", lambda: now[0])
    workers = [poller.RepositoryPoller(repository, tmp_path / "models", (), None) for _ in range(3)]
    first, store = workers[0].poll(), repository._storage._store
    counted = {name: lambda *given, own=name: calls.append(own) or getattr(store, own)(*given) for name in dir(store)}
    monkeypatch.setattr(repository._storage, "_store", SimpleNamespace(**counted))

    for _ in range(40):
        now[0] += 0.25
        assert [worker.poll() for worker in workers] == [first] * 3

    assert calls == ["get"] * 10
    ok("models", "pin", "a", 1, "--repository", "s3://ads/idle")
    now[0] += 1
    assert [worker.poll().models["a"].rollout.pinned for worker in workers] == [1] * 3


def test_a_lock_is_kept_while_its_holder_lives_and_lapses_after(monkeypatch):
    monkeypatch.setattr(s3_storage, "_RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(s3_storage, "_LEASE_SECONDS", 2)
    storage = open_storage("s3://ads/locks")
    storage.create("of a killed command")
    unlock = storage.try_lock("of a live command")
    eventually(lambda: storage.try_lock("of a killed command"))()
    assert storage.try_lock("of a live command") is None
    unlock()
    assert not storage.walk("")


def test_a_delta_table_is_refused_from_within():
    bucket = open_storage("s3://ads")
    for path in ("delta/_delta_log/0.json", "delta/day=1/0.parquet"):
        bucket.write(path, b"PAR1")
    for address in ("s3://ads/delta", "s3://ads/delta/day=1/*.parquet"):
        assert "Delta Lake" in mistake("init", address, "--label", "y", "--name", "x")


def test_mistakes_are_one_line_without_the_secret(monkeypatch):
    assert "no file matches" in mistake("init", "s3://ads/nothing.csv", "--label", "y")
    assert "gs:// is not supported" in mistake("models", "list", "--repository", "gs://ads")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    line = mistake("models", "list", "--repository", "s3://ads/models")
    assert "s3://ads/models" in line and "wrong-secret" not in line
