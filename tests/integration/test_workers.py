"""Several workers: their deaths, their metrics, what they share, and CUDA as far as a CPU can show it."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import onnxruntime
import polars as pl
import psutil
import pytest

from clickscore.bundle.bundle import Bundle, repeat_context
from clickscore.runtime.session import RuntimeOptions
from clickscore_service import worker as service
from clickscore_service.features.drift import DriftCounter, publish_drift
from clickscore_service.http.scrape import MetricsCollector
from clickscore_service.lifecycle import servable
from clickscore_service.observability import aggregation, metrics
from clickscore_service.observability.aggregation import Family, MetricTotals
from clickscore_service.settings import CacheSettings
from clickscore_service.shared_table import SharedTable
from tests.support import shop
from tests.support.helpers import copy_version, mistake
from tests.support.processes import CLICKSCORE, Http, Server, clickscore, eventually, free_port
from tests.support.serving import close, refused, workers_of
from tests.support.shop import request

# As the GPU build does, this gives CUDA only to a process that has preloaded the libraries.
FAKE_CUDA = """
import os, onnxruntime as ort

providers, make_value = ["CPUExecutionProvider"], ort.OrtValue.ortvalue_from_shape_and_type

class Session(ort.InferenceSession):
    def __init__(self, path, options, _, **more):
        super().__init__(path, options, ["CPUExecutionProvider"], **more)

    def get_providers(self):
        return providers

ort.InferenceSession = Session
ort.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
ort.preload_dlls = lambda: providers.insert(0, "CUDAExecutionProvider")
ort.OrtValue.ortvalue_from_shape_and_type = lambda shape, kind, *_: make_value(shape, kind, "cpu", 0)
"""

FAILING_START = """
import sys

if "--multiprocessing-fork" in sys.argv:
    from clickscore_service.worker import Worker

    Worker.start = None
"""


def with_startup_code(folder, code):
    """The environment in which each Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def logged(server, event):
    lines = [json.loads(line) for line in server.log.splitlines() if line.endswith("}")]
    return [line for line in lines if line["event"].startswith(event)]


def wait_for_starts(server, count):
    eventually(lambda: len(logged(server, "worker started")) == count, 60)


@contextmanager
def stopped(*processes):
    for process in processes:
        process.suspend()
    try:
        eventually(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


def clients_of(server):
    """A client for each worker, whose connection that worker accepted."""
    workers, clients = workers_of(server), {}
    for worker in workers:
        with stopped(*set(workers) - {worker}):
            clients[worker] = httpx.Client(base_url=server.url, timeout=30, trust_env=False)
            assert clients[worker].get("/healthz").status_code == 200
    return clients


def scores_from(client):
    return client.post("/predict", json=request()).raise_for_status().json()["scores"]


def test_a_replaced_worker_is_logged_and_agrees_with_its_sibling_and_no_count_falls(
    running, repository, trained, bundles, expected, tmp_path
):
    for folder in (tables := tmp_path / "tables", scratch := tmp_path / "scratch"):
        folder.mkdir()
    for entity in shop.KEYS:
        shutil.copy(trained / f"{entity}.csv", tables)
    options = [*shop.table_options(tables), "--workers", 2, "--timeout-ms", 20_000]
    env = {"TMPDIR": str(scratch), "PROMETHEUS_MULTIPROC_DIR": str(scratch)}
    server = running(Server(repository, *options, env=env))
    wait_for_starts(server, 2)
    (victim, doomed), (_, server.http) = clients_of(server).items()
    for client in (doomed, server.http):
        scores_from(client)
    refused(doomed.post("/predict", json=request(version=9)), 404)
    eventually(lambda: server.metric("scores_total", le="+Inf") == 12)
    assert server.metric("model_version") == 1

    pl.read_csv(tables / "ad.csv").with_columns(topic=pl.lit("opera")).write_csv(tables / "ad.csv")
    (tables / "user.csv").unlink()
    victim.kill()
    wait_for_starts(server, 3)
    (death,) = logged(server, "worker died")
    assert (death["level"], death["worker"], death["cause"]) == ("warning", victim.pid, "signal 9 (Killed)")
    clients = clients_of(server)
    for client in clients.values():
        close(scores_from(client), expected[1][7, :6])
    for server.http in clients.values():
        eventually(lambda: server.metric("scores_total", le="+Inf") == 24)
        assert server.metric("requests_total", outcome="ok") == 4
        assert server.metric("requests_total", outcome="not_found") == 1
        assert server.metric("request_duration_seconds_bucket", le="+Inf") == 5

    copy_version(bundles[2], repository, 2)
    eventually(lambda: server.metric("model_version") == 2)
    assert {each.labels["version"] for each in server.samples() if each.name == "clickscore_scores_total"} == {"2"}

    assert not list(scratch.rglob("*.db"))
    for folder in scratch.iterdir():
        shutil.rmtree(folder, ignore_errors=True)
    for client in clients.values():
        close(scores_from(client), expected[2][7, :6])
    assert server.metric("requests_total", outcome="ok") == 6

    with stopped(next(iter(clients))):  # a hung sibling keeps its last values
        assert server.metric("requests_total", outcome="ok") == 6


def test_a_full_tmpdir_kills_no_worker(running, repository, trained, expected, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    mount = 'mount -t tmpfs -o size=8m none "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, scratch]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and user namespaces")
    port = free_port()
    options = ["--repository", repository, "--port", port, "--workers", 2, "--drain-seconds", 0, "--timeout-ms", 20_000]
    command = [*on_small_disk, *CLICKSCORE, "serve", *options, *shop.table_options(trained)]
    server = running(Http(command, port, env={"TMPDIR": str(scratch)}))
    wait_for_starts(server, 2)
    with pytest.raises(OSError, match="No space"):
        Path(f"/proc/{server.process.pid}/root{scratch}/filler").write_bytes(bytes(9 * 2**20))

    workers_of(server)[0].kill()  # its successor makes every series anew
    wait_for_starts(server, 3)
    for client in clients_of(server).values():
        close(scores_from(client), expected[1][7, :6])
    assert 'clickscore_requests_total{model="shop",outcome="ok"} 2.0' in client.get("/metrics").text
    assert len(logged(server, "worker died")) == 1


def test_every_worker_loads_cuda_and_none_outlives_a_killed_parent(serve, expected, tmp_path):
    env = with_startup_code(tmp_path, FAKE_CUDA)
    server = serve("--device", "cuda", "--cuda-graphs", "--workers", 2, env=env, drain_seconds=600)
    wait_for_starts(server, 2)
    clients = clients_of(server)
    for client in clients.values():
        assert client.get("/models/shop").json()["device"] == "cuda"
        close(scores_from(client), expected[1][7, :6])

    def has_ended(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    server.process.kill()
    eventually(lambda: all(map(has_ended, clients)))
    socket.create_server(("127.0.0.1", server.port)).close()
    assert len(logged(server, "the parent process died")) == 2


def test_workers_that_cannot_start_are_a_failure(repository, tmp_path):
    env = os.environ | with_startup_code(tmp_path, FAILING_START)
    done = clickscore(
        "serve", "--repository", repository, "--port", 0, "--workers", 2, check=False, env=env, timeout=60
    )
    assert done.returncode == 3 and "failed to start" in done.stderr


def test_with_cuda_graphs_scoring_goes_on_while_a_session_opens_and_nothing_is_captured_then(bundles, monkeypatch):
    runs, is_opening, may_open = [], threading.Event(), threading.Event()

    class Session(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            is_opening.set()
            assert may_open.wait(20)
            super().__init__(*arguments, **options)

        def run_with_iobinding(self, binding, options):
            runs.append((threading.current_thread().name, options.get_run_config_entry("gpu_graph_id")))
            super().run_with_iobinding(binding, options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    with ThreadPoolExecutor(1, "model") as device_thread, ThreadPoolExecutor(1, "loader") as loader:
        runtime = RuntimeOptions(padded=True, cuda_graphs=True)
        resources = SimpleNamespace(runtime=runtime, cache=CacheSettings(), device_thread=device_thread)
        may_open.set()
        served = servable._open(bundles[1], resources)[0]
        context, candidates = served.encode(served.golden[0])
        warmed = repeat_context(context, len(served.golden[0].candidates)) | candidates
        unwarmed = {name: np.resize(ids, (200, ids.shape[1])) for name, ids in warmed.items()}
        unwarmed |= {name: np.zeros((200, 20), np.int32) for name in served.batch_limits.max_lengths}

        def graph_id_of(inputs):
            logits = device_thread.submit(served.rows_session.logits, inputs).result(10)
            return runs[-1][1], logits.tolist()

        for event in (is_opening, may_open):
            event.clear()
        loading = loader.submit(servable._open, bundles[2], resources)
        assert is_opening.wait(20)
        replayed, put_off = graph_id_of(warmed), graph_id_of(unwarmed)
        may_open.set()
        loading.result()
        captured = graph_id_of(unwarmed)
    assert replayed[0] != "-1" == put_off[0] != captured[0] and put_off[1] == captured[1]
    assert {thread for thread, _ in runs} == {"model_0"}


def series_of(report, model):
    return {series for values in report.values() for series in values if ("model", model) in series[1]}


def test_series_do_not_grow_with_versions_or_workers_and_go_with_their_model(bundles):
    encoder, totals, sizes = Bundle(bundles[1], RuntimeOptions()).encoder, MetricTotals(), set()
    metrics.request_series("passing", "ok")[0].inc()
    for version in range(1, 30):
        metrics.feature_values.labels("passing", f"only_in_{version - 1}", "known").inc()
        totals.add(version - 1, aggregation.report())
        totals.remove(version - 1)  # each version also gets a new worker
        twin, drift = (
            DriftCounter("passing", version, encoder, ["logit"]),
            DriftCounter("passing", version, encoder, ["logit"]),
        )
        twin.flush()
        drift.observe(None, {"logit": np.array([0.5])})
        publish_drift([drift])
        totals.add(version, aggregation.report())
        totals.prune()
        sizes |= {len(series_of(report, "passing")) for report in (aggregation.report(), totals.report())}
        assert metrics.score_sums["logit"].labels("passing", version)._value.get() == 0.5
    assert len(sizes) == 1

    metrics.keep_models([])
    totals.add(version, aggregation.report())
    totals.prune()
    assert not series_of(aggregation.report(), "passing") | series_of(totals.report(), "passing")
    metrics.request_series("passing", "ok")[0].inc()  # it comes back, or a last request ends
    assert series_of(aggregation.report(), "passing")
    metrics.keep_models([])
    assert not series_of(aggregation.report(), "passing")


def test_totals_keep_a_dead_workers_counts_but_not_its_gauges():
    families = [
        Family("count", "", "counter", True),
        Family("sum", "", "gauge", True),
        Family("min", "", "gauge", False),
    ]
    series, totals = ("", (("model", "shop"),)), MetricTotals()

    def after(**values):
        for worker, value in values.items():
            if value is None:
                totals.remove(worker)
            else:
                totals.add(worker, {family: {series: value} for family in families})
        totals.prune()
        return [totals.report().get(family, {}).get(series) for family in families]

    assert after(a=2, b=5) == [7, 7, 2]
    assert after(a=3) == [8, 8, 3]
    assert after(a=None) == [8, 5, 5]
    assert after(b=1) == [9, 1, 1]  # its series began again
    assert after(b=None) == [9, None, None]
    assert after(c=4) == [13, 4, 4]


def test_a_scrape_shows_only_the_newest_versions_in_each_state():
    statuses = [SimpleNamespace(version=number, state="held", reason="why") for number in range(500, 1, -1)]
    statuses.append(SimpleNamespace(version=1, state="served", reason=None))
    model = SimpleNamespace(statuses=statuses, routing=SimpleNamespace(served=None))
    families = MetricsCollector(SimpleNamespace(servables=list, models={"shop": model})).collect()
    (states,) = [family for family in families if family.name == "clickscore_version_state"]
    assert [int(each.labels["version"]) for each in states.samples] == [*range(500, 490, -1), 1]


def test_a_snapshot_is_built_once_unless_its_writer_was_cut_short():
    snapshot, kind = SharedTable(), dict[str, bytes]
    assert snapshot.get(kind, lambda: {"a": b"first"}) == snapshot.get(kind, dict) == {"a": b"first"}
    os.ftruncate(snapshot._descriptor, 6)
    assert snapshot.get(kind, lambda: {"b": b""}) == snapshot.get(kind, dict) == {"b": b""}


def test_the_upkeep_logs_a_lasting_failure_once_and_goes_on(monkeypatch):
    outcomes, events = iter([OSError(), OSError(), None, OSError(), asyncio.CancelledError()]), []

    def update_metrics():
        if error := next(outcomes):
            raise error

    no_models = SimpleNamespace(servables=list)
    monkeypatch.setattr(service, "_UPKEEP_SECONDS", 0)
    monkeypatch.setattr(service.logs, "exception", events.append)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(service.Worker._keep_up(SimpleNamespace(update_metrics=update_metrics, manager=no_models)))
    assert len(events) == 2


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_poll_seconds_must_be_above_zero(seconds, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert "--poll-seconds" in mistake("serve", "--repository", tmp_path / "none", f"--poll-seconds={seconds}")
