"""What the benchmarks share: one core for the server, the other for Redis and the load."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from clickscore.registry.repository import Repository
from tests.support.generator import closed_loop
from tests.support.processes import ROOT, Http, Redis, Server, free_port
from tests.support.workloads import PAPER_XDEEPFM, Workload

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, LOAD_CORE = CORES[0], CORES[-1]


@contextmanager
def on_load_core():
    os.sched_setaffinity(0, [LOAD_CORE])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


@dataclass
class Bench:
    folder: Path
    redis: Redis
    seconds: float
    plot: Path
    peers: Path | None  # the environment that has them
    criteo: Path | None  # a file of real rows to train on
    _workloads: dict = field(default_factory=dict)
    _loaded: dict | None = None

    def workload(self, model=PAPER_XDEEPFM, **shape):
        """Built once, and loaded into Redis."""
        key = json.dumps([model, shape])
        if key not in self._workloads:
            self._workloads[key] = Workload(self.folder / f"workload-{len(self._workloads)}", model, **shape)
        stored = {name: value for name, value in shape.items() if name != "int8"}
        if self._loaded != stored:
            self._workloads[key].load_into(self.redis)
            self._loaded = stored
        return self._workloads[key]

    def server(self, repository, *options, pinned=True):
        return Server(
            repository,
            "--redis",
            self.redis.url,
            "--timeout-ms",
            60_000,
            *options,
            core=SERVER_CORE if pinned else None,
        )

    def fresh_repository(self, workload):
        folder = Path(mkdtemp(dir=self.folder))
        Repository(folder).publish("bench", workload.bundle())
        return folder

    def usual(self, workload):
        port = free_port()
        command = [sys.executable, "-m", "load_tests.usual", workload.usual_build, self.redis.url, port]
        return Http(command, port, core=SERVER_CORE, cwd=ROOT)

    def rates(self, *contenders, connections=32):
        """Requests a second for each (port, requests): after a warm-up, in alternating rounds."""
        totals = np.zeros((len(contenders), 2))
        with on_load_core():
            for turn, share in enumerate([0.3, 0.5, 0.5]):
                for at, (port, requests, *fewer) in enumerate(contenders):
                    start = turn * len(requests) // 3  # so that no round repeats the one before
                    run = closed_loop(
                        port, requests[start:] + requests[:start], share * self.seconds, *fewer or [connections]
                    )
                    if run.statuses().keys() != {200}:
                        raise RuntimeError(f"requests failed: {run.statuses()}, {run.exchanges[-1].body[:300]}")
                    totals[at] += np.array([len(run.exchanges), run.seconds]) * (turn > 0)
        return totals[:, 0] / totals[:, 1]


def logits_of(scores):
    return np.log(scores) - np.log1p(-np.array(scores))


def check_agreement(ours, theirs, tolerance=1e-4):
    difference = np.abs(logits_of(ours) - logits_of(theirs)).max()
    if not difference <= tolerance or np.std(logits_of(ours)) < 0.01:
        raise RuntimeError(f"the logits differ by {difference:.2g}, or hardly vary")


def row(work, beside, ours, theirs, unit="requests/s"):
    print(f"| {work} | {beside} | {ours:,.1f} | {theirs:,.1f} | {unit} | {ours / theirs:.3g}x |", flush=True)


def figure(what, measured):
    print(f"| {what} | {measured} |", flush=True)
