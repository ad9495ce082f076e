"""Requests a second on one core, beside the usual build."""

import json
import threading
import time
from contextlib import contextmanager, nullcontext

import numpy as np

from load_tests.bench import check_agreement, on_load_core, row
from tests.support.workloads import PAPER_FGCNN, SMALL_XDEEPFM


def compare(
    bench, work, workload, *options, connections=32, requests=20_000, during=nullcontext, tolerance=1e-4, **shape
):
    with bench.server(workload.repository, *options) as ours, bench.usual(workload) as usual:
        bodies = workload.bodies(10, seed=2, **shape)
        check_agreement(
            *(
                np.ravel([own.http.post("/predict", json=body).json()["scores"] for body in bodies])
                for own in (ours, usual)
            ),
            tolerance,
        )
        wires = workload.requests(requests, **shape)
        with during():
            rates = bench.rates((ours.port, wires), (usual.port, wires), connections=connections)
    row(work, "the usual build", *rates)


def reference(bench):
    compare(bench, "Reference workload", bench.workload())


def single(bench):
    compare(bench, "1 candidate, 64 connections", bench.workload(), connections=64, requests=100_000, candidates=1)


def inline(bench):
    compare(bench, "100 candidates with inline features", bench.workload(), requests=6000, inline=True)


def small(bench):
    compare(bench, "Small xDeepFM", bench.workload(SMALL_XDEEPFM))


def fgcnn(bench):
    compare(bench, "FGCNN at the paper's size", bench.workload(PAPER_FGCNN), connections=2, requests=500)


def int8(bench):
    workload = bench.workload(PAPER_FGCNN, int8=True)
    manifest = json.loads((workload.bundle() / "manifest.json").read_text())
    figures = manifest["metrics"]["reduced"]
    if "slate_int8" not in manifest["graphs"]:
        raise RuntimeError(f"int8 failed its check: {figures}")
    work = f"The same in int8 (AUC changes by {-figures['auc_lost']:+.4f})"
    compare(bench, work, workload, connections=2, requests=500, tolerance=figures["logit_tolerance"])


def wide(bench):
    """Shapes and models that nothing was tuned for."""
    compare(bench, "10 context and 30 candidate fields", bench.workload(user_columns=9, ad_columns=29))
    compare(bench, "Reference model, 1,000 candidates", bench.workload(), connections=2, requests=2000, candidates=1000)
    compare(bench, "Reference model, 10 candidates", bench.workload(), candidates=10, requests=50_000)
    compare(bench, "FGCNN at its defaults", bench.workload({"type": "fgcnn"}), connections=4)


def cold(bench):
    compare(
        bench, "1,000,000 ads drawn uniformly, cache off", bench.workload(ads=1_000_000, zipf=0), "--cache-bytes", 0
    )
    compare(bench, "1,000,000 ads drawn uniformly, cache cold", bench.workload(ads=1_000_000, zipf=0))


def updates(bench):
    workload = bench.workload(user_x_ad=2)
    compare(
        bench, "1,000 ad updates a second, 2 user x ad features", workload, during=lambda: _updating(bench, workload)
    )


@contextmanager
def _updating(bench, workload, rate=1000):
    """Each update gives a uniformly drawn ad a new number."""
    ads, random, done = workload.tables["ad"].to_dicts(), np.random.default_rng(0), threading.Event()

    def write():
        started, written = time.monotonic(), 0
        with on_load_core():
            while not done.wait(0.01):
                pipeline = bench.redis.client.pipeline(transaction=False)
                while written < rate * (time.monotonic() - started):
                    ad = ads[random.integers(len(ads))] | {"f2": round(random.lognormal(3, 1), 2)}
                    pipeline.set(f"features:ad:{ad['ad_id']}", json.dumps(ad))
                    written += 1
                pipeline.execute()

    (writer := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        done.set()
        writer.join()
