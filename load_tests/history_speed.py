"""History on a long synthetic log: beside reading and encoding it, and a small refresh beside a full one."""

import json
import shutil
import sys
import time

import numpy as np
import polars as pl

from load_tests.bench import figure
from tests.support.helpers import peak_mb
from tests.support.processes import CLICKSCORE

ROWS_PER_SECOND = 20  # so 50,000,000 rows span 29 days
ROWS_PER_USER, ADS, TOPICS = 50, 100_000, 30
CONTEXT = dict.fromkeys(["user_id", "site", "device", "country"], "category")
CANDIDATE = dict.fromkeys(["ad_id", "topic", "advertiser"], "category") | {"price": "number"}
HISTORY = {
    "context": {
        "user_rate": {"type": "click_rate", "by": "user_id", "window": "1d"},
        "clicked": {"type": "clicked", "by": "user_id", "of": "ad_id", "max_length": 50},
    },
    "candidate": {
        "ad_rate": {"type": "click_rate", "by": "ad_id"},
        "topic_rate": {"type": "click_rate", "by": ["user_id", "topic"]},
        "seen": {"type": "impressions", "by": ["user_id", "ad_id"], "window": "1d"},
    },
}


def append_rows(log, first, count, users):
    """Adds rows to a CSV file. Ads follow Zipf's law, and some users are far more active than others."""
    with log.open("a") as file:
        for start in range(first, first + count, 10**6):
            random, size = np.random.default_rng(start), min(10**6, first + count - start)
            user, ad = (users * random.random(size) ** 2).astype(int), (ADS ** random.random(size)).astype(int)
            columns = {
                "time": 1_700_000_000_000 + np.arange(start, start + size) * 1000 // ROWS_PER_SECOND,
                "user_id": user,
                "site": random.integers(500, size=size),
                "device": user % 3,
                "country": user % 40,
                "ad_id": ad,
                "topic": ad % TOPICS,
                "advertiser": ad // 20,
                "price": (ad % 997) / 100,
                "click": (random.random(size) < 0.05).astype(int),
            }
            pl.DataFrame(columns).write_csv(file, include_header=not start)


def timed(*command):
    """Returns a command's seconds, its peak resident megabytes and its output."""
    started = time.perf_counter()
    megabytes, output = peak_mb(*command)
    return time.perf_counter() - started, megabytes, output


def history(bench, rows=50_000_000, more_rows=100_000):
    """It takes 3 GB of disk for the log, up to 15 GB for temporary files, and 2 GB in Redis."""
    folder = bench.folder / "history"
    folder.mkdir()
    log, config, users = folder / "log.csv", folder / "ads.yaml", rows // ROWS_PER_USER
    append_rows(log, 0, rows, users)
    plain = {"name": "ads", "data": {"train": "log.csv", "label": "click", "time": "time"}, "model": "dnn"}
    plain |= {"context": CONTEXT, "candidate": CANDIDATE}
    encoding = []
    for content in (plain, plain | {side: plain[side] | features for side, features in HISTORY.items()}):
        config.write_text(json.dumps(content))
        output = timed(sys.executable, "-m", "load_tests.encode", config, log, folder / "encoded")[2]
        encoding.append(list(map(float, output.split())))
        shutil.rmtree(folder / "encoded")
    (plain_seconds, _), (seconds, megabytes) = encoding
    figure(
        f"Reading and encoding {rows:,} rows with five history features",
        f"{seconds:.0f} s, {seconds / plain_seconds:.2f}x the time without them; at most {megabytes:,.0f} MB resident",
    )
    for option, destination in (("--redis", bench.redis.url), ("--out", folder / "stored")):
        refresh = [*CLICKSCORE, "features", "refresh", config, option, destination, "--work", folder / "work"]
        full_seconds, megabytes, _ = timed(*refresh)
        append_rows(log, rows, more_rows, users)
        rows += more_rows
        seconds, _, summary = timed(*refresh)
        figure(
            f"A refresh with `{option}` after {more_rows:,} more rows",
            f"{seconds:.1f} s, 1/{full_seconds / seconds:.1f} of a full one ({full_seconds:.0f} s, at most "
            f"{megabytes:,.0f} MB resident); {summary.strip().rpartition(': ')[2]}",
        )
    shutil.rmtree(folder)
