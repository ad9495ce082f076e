"""Ten minutes under load, with 200 swaps, Redis restarts and 5% bad requests: python -m load_tests.soak

Every 200 reply is checked against PyTorch's scores for the version that it names.
"""

import argparse
import json
import sys
import threading
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np
import psutil

from clickscore.bundles.repository import Repository
from clickscore.bundles.runtime import probabilities
from clickscore.data.chunks import Chunk
from clickscore_training.fitting.inference import predict
from load_tests.generator import open_loop, wire
from load_tests.processes import Redis, Server, eventually
from load_tests.workloads import SMALL_XDEEPFM, EncodedRows, Workload

SEEDS, SWAPS_PER_RESTART = 3, 20
BAD = [
    b"{",
    b'{"candidates": [NaN]}',
    {"model": "nothing"},
    {"context": {}},
    {"candidates": [[1]]},
    {"candidates": [1] * 10_001},
]


def true_scores(workload, bodies):
    """[seed][request]: the scores of the model with that seed."""
    pairs = np.array([(body["context"]["user_id"], ad) for body in bodies for ad in body["candidates"]])
    columns = workload.columns_at({"user": pairs[:, 0], "ad": pairs[:, 1]})
    rows = EncodedRows(workload.encoder.encode_chunk(Chunk(columns, "requests", np.arange(len(pairs)))))
    ends = np.cumsum([len(body["candidates"]) for body in bodies])[:-1]
    return [np.split(probabilities(predict(workload.random_model(seed), rows)), ends) for seed in range(SEEDS)]


class Soak:
    def __init__(self, workload, redis, server):
        self.workload, self.redis, self.server = workload, redis, server
        self.bodies = [body for size in (1, 10, 100) for body in workload.bodies(1000, candidates=size, seed=size)]
        np.random.default_rng(0).shuffle(self.bodies)
        self.truth, self.requests = true_scores(workload, self.bodies), list(map(wire, self.bodies))
        for turn, at in enumerate(range(0, len(self.bodies), 20)):
            bad = BAD[turn % len(BAD)]
            self.requests[at] = wire(bad if isinstance(bad, bytes) else self.bodies[at] | bad)
        self.counts, self.versions, self.outages, self.memory = Counter(), set(), [], []
        self.peak = 0

    def check(self, exchange):
        if exchange.request % 20 == 0:
            self.counts[
                "bad requests refused" if 400 <= exchange.status < 500 else "WRONG answers to bad requests"
            ] += 1
        elif exchange.status == 200:
            reply = json.loads(exchange.body)
            expected = self.truth[(reply["version"] - 1) % SEEDS][exchange.request]
            is_right = len(reply) == 3 and np.abs(reply["scores"] - expected).max() < 1e-5
            self.counts["right replies" if is_right else "WRONG scores"] += 1
            self.versions.add(reply["version"])
        elif exchange.status in (503, 504) and any(
            down <= exchange.ended and exchange.due <= up for down, up in self.outages
        ):
            self.counts["refused while Redis was down"] += 1
        else:
            self.counts[f"WRONG: status {exchange.status} while Redis was up"] += 1

    def disturb(self, swaps, seconds):
        started, repository = perf_counter(), Repository(self.workload.repository)
        for swap in range(1, swaps + 1):
            sizes, due = [], max(started + swap * seconds / swaps, perf_counter() + 1.5)
            while perf_counter() < due:
                sizes.append(psutil.Process(self.server.process.pid).memory_info().rss / 1e6)
                sleep(0.1)
            self.memory.append(min(sizes))  # its level between swaps: during one, two versions are loaded
            self.peak = max(self.peak, *sizes)
            version = repository.publish("bench", self.workload.bundle(swap % SEEDS))
            eventually(lambda version=version: version in self.versions)
            if swap % SWAPS_PER_RESTART == SWAPS_PER_RESTART // 2:
                self.outages.append(outage := [perf_counter(), np.inf])
                self.redis.process.kill()
                self.redis.process.wait()
                sleep(0.5)
                self.redis.start()  # from its snapshot
                outage[1] = perf_counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--rate", type=float, default=500, help="requests a second")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder, Redis(Path(folder) / "redis") as redis:
        workload = Workload(Path(folder), SMALL_XDEEPFM, users=20_000)
        workload.load_into(redis)
        redis.client.save()
        for seed in range(SEEDS):
            workload.bundle(seed)
        with Server(workload.repository, "--redis", redis.url) as server:
            soak = Soak(workload, redis, server)
            (disturbing := threading.Thread(target=soak.disturb, args=(arguments.swaps, arguments.seconds))).start()
            open_loop(
                server.port,
                soak.requests,
                2 * arguments.seconds,
                arguments.rate,
                until=lambda: not disturbing.is_alive(),
                sink=soak.check,
            )
    tenth = max(1, arguments.swaps // 10)
    warm, later = np.median(soak.memory[tenth : 2 * tenth]), np.array(soak.memory[2 * tenth :])
    for outcome, count in soak.counts.most_common():
        print(f"{count:9,} {outcome}")
    print(f"{len(soak.versions) - 1} swaps, {len(soak.outages)} Redis restarts")
    print(
        f"memory: {warm:.0f} MB after warm-up; "
        f"then from {later.min():.0f} to {later.max():.0f} MB, and {later[-1]:.0f} at the end; "
        f"{soak.peak:.0f} at most just after a swap"
    )
    failed = (
        any("WRONG" in outcome for outcome in soak.counts)
        or len(soak.versions) <= arguments.swaps
        or later.max() > 1.1 * warm
    )
    print("FAILED" if failed else "passed")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
