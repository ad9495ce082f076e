"""Latency, overload and memory on the reference workload. Times are as the client measures them."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import psutil

from clickscore.registry.repository import Repository
from load_tests.bench import figure, on_load_core
from load_tests.plots import plot_latency
from tests.support.generator import Run, closed_loop, open_loop
from tests.support.processes import CLICKSCORE, clickscore, eventually

_SWAP_SECONDS = 2.5  # at most, from a version's discovery to its first request


def _peak(bench, server, requests):
    return bench.rates((server.port, requests))[0]


def _redis_seconds(bench):
    used = bench.redis.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def latency(bench):
    workload = bench.workload()
    requests, repository = workload.requests(20_000), bench.fresh_repository(workload)
    with bench.server(repository) as server:
        peak, shares = _peak(bench, server, requests), [0.1, 0.3, 0.5, 0.7, 0.85]
        redis_seconds = _redis_seconds(bench)
        with on_load_core():
            runs = [
                open_loop(server.port, requests, bench.seconds * (1 if share == 0.5 else 0.4), share * peak)
                for share in shares
            ]
            redis_seconds = (_redis_seconds(bench) - redis_seconds) / sum(len(run.exchanges) for run in runs)
            publishing = f"from clickscore.registry.repository import *\nfor _ in range({int(bench.seconds // 4)}): "
            publishing += (
                f"time.sleep(3); Repository({str(repository)!r}).publish('bench', Path({str(workload.bundle())!r}))"
            )
            with subprocess.Popen(["nice", "-n", "19", sys.executable, "-c", publishing]):
                swapped = open_loop(server.port, requests, bench.seconds + 2, peak / 2)
        versions = [(each.ended, json.loads(each.body)["version"]) for each in swapped.exchanges]
        swaps = [ended for (_, before), (ended, after) in pairwise(versions) if after > before]
        near = Run(
            exchanges=[each for each in swapped.exchanges if any(-_SWAP_SECONDS < each.due - at < 0.5 for at in swaps)]
        )
        figure(
            f"p50 and p99 at half of peak ({peak / 2:,.0f} requests/s)",
            f"{runs[2].milliseconds(50):.2f} and {runs[2].milliseconds(99):.2f} ms",
        )
        at_each = (
            f"{run.milliseconds(99):.1f} ms at {share * peak:,.0f}" for share, run in zip(shares, runs, strict=True)
        )
        figure("p99 by requests/s", ", ".join(at_each))
        figure(f"p99 through {len(swaps)} swaps", f"{near.milliseconds(99):.2f} ms")
        memory = psutil.Process(server.process.pid).memory_info().rss - server.metric("cache_bytes")
        figure("A worker's resident memory beside its cache", f"{memory / 1e6:.0f} MB")
        cached = server.metric("cache_bytes")
        figure("Its cache", f"{cached / 1e6:.0f} MB")
    record_bytes = bench.redis.client.memory_usage("features:user:1"), bench.redis.client.memory_usage("features:ad:1")
    figure(
        "Redis",
        f"{redis_seconds * 1e6:.0f} µs of CPU a request; {record_bytes[0]} bytes a user and {record_bytes[1]} an ad",
    )
    percentiles = {f"p{level}": [run.milliseconds(level) for run in runs] for level in (50, 90, 99)}
    plot_latency([share * peak for share in shares], percentiles, "Reference workload on one core", bench.plot)


def overload(bench, deadline_ms=50):
    workload = bench.workload()
    requests = workload.requests(20_000, timeout_ms=deadline_ms)
    with bench.server(workload.repository) as server:
        peak = _peak(bench, server, workload.requests(20_000))
        with on_load_core(), ThreadPoolExecutor() as threads:
            load, probes = threads.submit(open_loop, server.port, requests, bench.seconds, 2 * peak, 400), []
            while not load.done():
                probes += [server.http.get(path).status_code for path in ("/healthz", "/metrics")]
                time.sleep(0.5)
            run, after = load.result(), open_loop(server.port, requests, 1, peak / 2)
            figure(
                f"Twice the peak, {deadline_ms} ms deadline",
                f"answers {run.rate() / peak:.0%} of peak with p99 {run.milliseconds(99):.0f} ms; "
                f"refusals' p99 {run.milliseconds(99, 503):.0f} ms; "
                f"{run.statuses()[504] + run.statuses()[0]} timed out or lost; "
                f"{probes.count(200)} of {len(probes)} probes answered",
            )
            figure(
                "The second after it, at half of peak",
                f"{len(after.exchanges) - after.statuses()[200]} failed, p99 {after.milliseconds(99):.1f} ms",
            )
        for connections, milliseconds in [(400, deadline_ms), (2000, 1000)]:
            with on_load_core():
                fixed = workload.requests(20_000, timeout_ms=milliseconds)
                run = closed_loop(server.port, fixed, bench.seconds, connections)
            figure(
                f"A fixed pool of {connections:,} connections, {milliseconds:,} ms deadline",
                f"answers {run.rate() / peak:.0%} of peak with p99 {run.milliseconds(99):.0f} ms",
            )
        with on_load_core(), ThreadPoolExecutor() as threads:
            huge = [
                json.dumps(body | {"candidates": np.random.default_rng(n).permutation(20_000)[:10_000].tolist()})
                for n, body in enumerate(workload.bodies(20))
            ]
            small = threads.submit(open_loop, server.port, requests, bench.seconds / 2, peak / 4)
            while not small.done():
                bench.redis.client.client_kill_filter(_type="pubsub")  # which empties the cache
                server.http.post("/predict", content=huge.pop()).raise_for_status()
                time.sleep(bench.seconds / 16)
            run = small.result()
            figure(
                "Beside requests of 10,000 uncached candidates",
                f"{len(run.exchanges) - run.statuses()[200]} of {len(run.exchanges):,} small requests failed; "
                f"the slowest took {run.milliseconds(100):.0f} ms",
            )


def freshness(bench):
    """How soon a change in Redis, and a command, show in replies."""
    workload = bench.workload()
    body, repository = workload.bodies(1, candidates=1)[0], bench.fresh_repository(workload)
    key, delays = f"features:ad:{body['candidates'][0]}", []
    with bench.server(repository) as server:
        record = json.loads(bench.redis.client.get(key))
        for change in [{"f2": 0}, {"f2": 1000}] * 50 + [{}]:
            before = server.predict(body)["scores"]
            started = time.perf_counter()
            bench.redis.client.set(key, json.dumps(record | change))
            while change and server.predict(body)["scores"] == before:
                pass
            delays.append(time.perf_counter() - started)
        figure("A change in Redis shows in scores, slowest of 100", f"{1000 * max(delays):.1f} ms")
        Repository(repository).publish("bench", workload.bundle())
        delays = []
        for command, version in [
            (["pin", "bench", 1], 1),
            (["unpin", "bench"], 2),
            (["rollback", "bench"], 1),
            (["promote", "bench", 2], 2),
        ]:
            clickscore("models", *command, "--repository", repository)
            delays.append(
                _seconds(lambda version=version: eventually(lambda: server.predict(body)["version"] == version))
            )
        figure("pin, unpin, rollback and promote take effect, slowest", f"{max(delays):.2f} s")


def _seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def scaling(bench):
    for name, workload in [
        ("", bench.workload),
        (" with 10 times the ads and users", lambda: bench.workload(users=1_000_000, ads=200_000)),
    ]:
        own = workload()
        with bench.server(own.repository) as server, on_load_core():
            costs = {}
            for size in [100] if name else [1, 10, 100, 1000, 10_000]:
                requests = own.requests(min(20_000, 2_000_000 // size), candidates=size)
                closed_loop(server.port, requests, bench.seconds / (1 if name else 8), 4)
                costs[size] = 1000 / closed_loop(server.port, requests[::-1], bench.seconds / 6, 1).rate()
        figure(
            f"One request at a time{name}",
            ", ".join(f"{size:,} candidates {cost:.2f} ms" for size, cost in costs.items()),
        )


def large(bench):
    """Big tables: how soon one goes live, whether workers share it, and one past ONNX's 2 GB limit."""
    small = bench.workload()
    body = small.bodies(1)[0]
    for dim in (10, 56):
        workload = type(small)(bench.folder / f"large-{dim}", small.model | {"dim": dim}, extra_ids=10_000_000)
        bundle, repository = workload.bundle(), bench.fresh_repository(small)
        with bench.server(repository, "--workers", 2 if dim == 10 else 1, pinned=False) as server:
            Repository(repository).publish("bench", bundle)
            seconds = _seconds(lambda server=server: eventually(lambda: server.metric("model_version") == 2, 120))
            server.predict(body)
            processes = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
            private = max(each.memory_info().rss - each.memory_info().shared for each in processes)
        size = (bundle / "weights.bin").stat().st_size
        figure(
            f"10,000,000 embedding rows, {size / 1e9:.2f} GB of weights",
            f"live after {seconds:.1f} s; {private / 1e6:.0f} MB unshared in a worker",
        )
        subprocess.run(["rm", "-r", workload.folder, repository], check=True)


def commands(bench):
    workload, rows = bench.workload(), 500_000
    tables = [f"--table={entity}={workload.folder / entity}.parquet" for entity in workload.tables]
    random = np.random.default_rng(0)
    np.savetxt(
        log := bench.folder / "rows.csv",
        random.integers(20_000, size=(rows, 2)),
        "%d",
        ",",
        header="user_id,ad_id",
        comments="",
    )
    workload.load_into(bench.redis)
    repository = ["--repository", workload.repository]
    seconds = _seconds(
        lambda: clickscore("score", "bench", log, "--out", bench.folder / "scores.csv", *tables, *repository)
    )
    figure("`score`, 500,000 rows, two cores", f"{rows / seconds:,.0f} rows/s")
    workload.tables["user"].write_csv(users := bench.folder / "users.csv")
    seconds = _seconds(lambda: bench.redis.load("user", users, "user_id", "--prefix", "timed"))
    figure("`features load`, 100,000 users of 26 columns", f"{seconds:.1f} s")
    figure("`--help`", f"{_seconds(lambda: subprocess.run([*CLICKSCORE, '--help'], capture_output=True)):.2f} s")
    server = bench.server(workload.repository)
    figure("`serve`, until it answers", f"{_seconds(server.start):.1f} s")
    server.stop()
    with_lists = bench.workload(lists=3)
    with bench.server(with_lists.repository) as server:
        figure(
            "Reference workload with three of the ad's fields as lists",
            f"{_peak(bench, server, with_lists.requests(20_000)):,.0f} requests/s",
        )
