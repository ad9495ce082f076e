"""Ten minutes under load, with swaps, commands, faults and 5% bad requests: python -m load_tests.soak

Every 200 reply is checked against PyTorch's scores for the version that it names, and against the commands so far.
"""

import argparse
import json
import random
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np

from clickscore.registry.operations import RolloutCommands
from clickscore.registry.repository import Repository
from clickscore.runtime.session import probabilities
from clickscore.values.chunks import Chunk
from clickscore_training.evaluation.predict import predict
from tests.support.generator import closed_loop, open_loop, wire
from tests.support.processes import Redis, Server, eventually
from tests.support.serving import workers_of
from tests.support.workloads import SMALL_XDEEPFM, InMemoryRows, Workload

SEEDS, SWAPS_PER_ROUND = 3, 20
SECONDS_TO_OBEY = 1  # after a command, for a version that was already answering
SECONDS_IN_FLIGHT = 0.1  # after a command, in which a first reply may still come from a swap made before it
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
    rows = InMemoryRows(workload.encoder.encode_chunk(Chunk(columns, "requests", np.arange(len(pairs)))))
    ends = np.cumsum([len(body["candidates"]) for body in bodies])[:-1]
    return [np.split(probabilities(predict(workload.random_model(seed), rows)), ends) for seed in range(SEEDS)]


class Soak:
    def __init__(self, workload, redis, server):
        self.workload, self.redis, self.server = workload, redis, server
        self.repository, self.random = Repository(workload.repository), random.Random(0)
        bodies = [body for size in (1, 10, 100) for body in workload.bodies(1000, candidates=size, seed=size)]
        self.random.shuffle(bodies)
        self.truth = true_scores(workload, bodies)
        # A connection stays with its worker, so some are closed, to reach all workers.
        self.requests = [wire(body, headers="connection: close\r\n" * (at % 50 == 1)) for at, body in enumerate(bodies)]
        for turn, at in enumerate(range(0, len(bodies), 20)):
            bad = BAD[turn % len(BAD)]
            self.requests[at] = wire(bad if isinstance(bad, bytes) else bodies[at] | bad)
        heavy = workload.bodies(50, candidates=1000, timeout_ms=50)
        self.heavy_truth, self.heavy_requests = true_scores(workload, heavy), list(map(wire, heavy))
        self.counts, self.events, self.memory, self.peak = Counter(), Counter(), [], 0
        self.after_overloads = []
        self.counting = threading.Lock()
        self.seeds = {1: 0}  # by version
        self.first_replies = {}  # by version
        self.ruled_out = {}  # by version: since when
        self.faults = defaultdict(list)  # by what happens and the statuses that it excuses: each start and end

    def check(self, exchange):
        is_bad = exchange.request % 20 == 0
        if is_bad and 400 <= exchange.status < 500:
            self.count("bad requests refused")
        elif is_bad or exchange.status != 200:
            self.count(self.excuse(exchange))
        else:
            self.count(self.judge(exchange, self.truth))

    def check_heavy(self, exchange):
        self.count(self.judge(exchange, self.heavy_truth) if exchange.status == 200 else self.excuse(exchange))

    def count(self, outcome):
        with self.counting:
            self.counts[outcome] += 1

    def judge(self, exchange, truth):
        reply = json.loads(exchange.body)
        version = reply["version"]
        first = self.first_replies.setdefault(version, exchange.ended)
        ruled_out = self.ruled_out.get(version, np.inf)
        if first > ruled_out + SECONDS_IN_FLIGHT or exchange.due > ruled_out + SECONDS_TO_OBEY:
            return "WRONG: a version that a command had ruled out"
        is_right = (
            len(reply) == 3 and np.abs(reply["scores"] - truth[self.seeds[version]][exchange.request]).max() < 1e-5
        )
        return "right replies" if is_right else "WRONG scores"

    def excuse(self, exchange):
        for (what, statuses), periods in list(self.faults.items()):
            if exchange.status in statuses and any(a <= exchange.ended and exchange.due <= b for a, b in periods):
                return f"failed while {what}"
        return f"WRONG: status {exchange.status} with no cause"

    @contextmanager
    def fault(self, what, *statuses):
        self.faults[what, statuses].append(period := [perf_counter(), np.inf])
        yield
        period[1] = perf_counter()
        self.events[f"times {what}"] += 1

    def workers(self):
        """The oldest first. That one is never killed, so that its memory shows any leak."""
        return sorted(workers_of(self.server), key=lambda worker: (worker.create_time(), worker.pid))

    def publish(self):
        version = max(self.seeds) + 1
        self.seeds[version] = version % SEEDS
        assert self.repository.publish("bench", self.workload.bundle(version % SEEDS)) == version
        return version

    def swap(self):
        version = self.publish()
        eventually(lambda: version in self.first_replies and self.server.metric("model_version") == version)
        self.events["swaps"] += 1
        return version

    def command_during_a_load(self, served, command):
        operations, version = RolloutCommands(self.repository, "bench"), self.publish()
        sleep(self.random.uniform(0, 1))
        operations.rollback() if command == "rollback" else operations.pin(served)
        self.ruled_out[version] = perf_counter()
        self.events[
            f"commands {'after' if version in self.first_replies else 'before'} a new version's first reply"
        ] += 1
        sleep(3)  # the longest that a load may fill its caches
        if command == "pin":
            self.repository.change_rollout("bench", lambda rollout: rollout.withdraw(version).pin(None))

    def restart_redis(self):
        with self.fault("Redis was down", 503, 504):
            self.redis.process.kill()
            self.redis.process.wait()
            sleep(0.5)
            self.redis.start()  # from its snapshot

    def kill_a_worker(self):
        starts = self.server.log.count("worker started")
        with self.fault("a worker was killed", 0):
            self.workers()[-1].kill()
            sleep(0.2)
        eventually(lambda: self.server.log.count("worker started") > starts, 60)

    def overload(self):
        with self.fault("400 connections sent all they could", 503, 504):
            closed_loop(self.server.port, self.heavy_requests, 3, 400, sink=self.check_heavy)

    def disturb(self, swaps, seconds):
        started, oldest = perf_counter(), self.workers()[0]
        for swap in range(1, swaps + 1):
            sizes, due = [], max(started + swap * seconds / swaps, perf_counter() + 1.5)
            while perf_counter() < due:
                sizes.append(oldest.memory_info().rss / 1e6)
                sleep(0.1)
            # Its level between swaps: during one, two versions are loaded. What an overload took is freed by the next.
            (self.after_overloads if swap % SWAPS_PER_ROUND == 3 else self.memory).append(min(sizes))
            self.peak = max(self.peak, *sizes)
            served = self.swap()
            match swap % SWAPS_PER_ROUND:
                case 2:
                    self.overload()
                case 6:
                    self.command_during_a_load(served, "rollback")
                case 10:
                    self.restart_redis()
                case 14:
                    self.command_during_a_load(served, "pin")
                case 18:
                    self.kill_a_worker()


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
        with Server(workload.repository, "--redis", redis.url, "--workers", 2) as server:
            eventually(lambda: server.log.count("worker started") == 2, 60)
            soak = Soak(workload, redis, server)
            (disturbing := threading.Thread(target=soak.disturb, args=(arguments.swaps, arguments.seconds))).start()
            open_loop(
                server.port,
                soak.requests,
                3 * arguments.seconds,
                arguments.rate,
                until=lambda: not disturbing.is_alive(),
                sink=soak.check,
            )
    tenth = max(1, arguments.swaps // 10)
    warm, later = np.median(soak.memory[tenth : 2 * tenth]), np.array(soak.memory[2 * tenth :])
    for outcome, count in [*soak.counts.most_common(), *soak.events.most_common()]:
        print(f"{count:9,} {outcome}")
    print(
        f"a worker's memory: {warm:.0f} MB after warm-up; "
        f"then from {later.min():.0f} to {later.max():.0f} MB, and {later[-1]:.0f} at the end; "
        f"{max(soak.after_overloads, default=0):.0f} after an overload, and {soak.peak:.0f} at most during a swap"
    )
    failed = (
        any("WRONG" in outcome for outcome in soak.counts)
        or soak.events["swaps"] < arguments.swaps
        or later.max() > 1.1 * warm
    )
    if later.max() > 1.1 * warm:
        print("before each swap:", *(f"{size:.0f}" for size in soak.memory))
    print("FAILED" if failed else "passed")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
