"""Load-test a deployment of your own with requests drawn from your log. Needs k6.

python -m load_tests.replay http://127.0.0.1:8000 MODEL LOG --rates 200,400,800

A request takes its context from one row of the log and its candidates from others. If the server
has a token, set CLICKSCORE_TOKEN.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from clickscore.errors import ClickscoreError
from clickscore.progress import format_table
from clickscore.tables.reader import open_table
from load_tests.plots import plot_latency

_REQUESTS, _MOST_ROWS, _PERCENTILES = 5000, 1_000_000, ["p(50)", "p(90)", "p(99)"]


def draw_requests(example, log, candidates):
    """Shaped like the server's own example, from the log's first million rows."""
    sides, rows = [list(example["context"]), list(example["candidates"][0])], []
    for file in open_table(log, sides[0] + sides[1]):
        for chunk in file.chunks(sides[0] + sides[1]):
            rows += zip(*(column.to_list() for column in chunk.columns.values()), strict=True)
            if len(rows) >= _MOST_ROWS:
                break
        if len(rows) >= _MOST_ROWS:
            break
    if not rows:
        raise ClickscoreError(f"{log} has no rows")
    for user, *ads in np.random.default_rng(0).integers(len(rows), size=(_REQUESTS, 1 + candidates)).tolist():
        slate = [dict(zip(sides[1], rows[ad][len(sides[0]) :], strict=True)) for ad in ads]
        if len(sides[1]) == 1 and not isinstance(slate[0][sides[1][0]], list):
            slate = [each[sides[1][0]] for each in slate]
        yield {"model": example["model"], "context": dict(zip(sides[0], rows[user], strict=False)), "candidates": slate}


def run_k6(url, bodies, rates, seconds):
    with TemporaryDirectory() as folder:
        files = {"BODIES": Path(folder) / "bodies.jsonl", "SUMMARY": Path(folder) / "summary.json"}
        files["BODIES"].write_text("\n".join(map(json.dumps, bodies)))
        settings = files | {"URL": url, "RATES": rates, "SECONDS": seconds}
        options = [
            "--quiet",
            "--no-usage-report",
            "--address",
            "",
            *(f"--env={name}={value}" for name, value in settings.items()),
        ]
        subprocess.run(["k6", "run", *options, Path(__file__).with_suffix(".js")], check=True)
        return {name: metric["values"] for name, metric in json.loads(files["SUMMARY"].read_text()).items()}


def replay(arguments):
    url, token = arguments.url.rstrip("/"), os.environ.get("CLICKSCORE_TOKEN")
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"} if token else {}) as http:
        detail = http.get(f"/models/{arguments.model}").json()
        if not detail.get("example"):
            raise ClickscoreError(detail.get("detail", f"no version of {arguments.model} is served"))
        bodies = list(draw_requests(detail["example"], arguments.log, arguments.candidates))
        if (trial := http.post("/predict", json=bodies[0])).status_code != 200:
            raise ClickscoreError(f"the first request failed: {trial.text}")
    rates = sorted({int(rate) for rate in arguments.rates.split(",")})
    found = run_k6(url, [body | {"timeout_ms": arguments.timeout_ms} for body in bodies], rates, arguments.seconds)
    latencies = {
        name: [found.get(f"latency_at_{rate}", {}).get(name, np.nan) for rate in rates] for name in _PERCENTILES
    }
    table = [["requests/s", "answered", "failed", "not sent", *(f"{name} ms" for name in latencies)]]
    for step, rate in enumerate(rates):
        answered, failed = (found[f"answered_at_{rate}"][kind] for kind in ("passes", "fails"))
        counts = [rate, answered, failed, max(0, rate * arguments.seconds - answered - failed)]
        table.append([*map(str, counts), *(f"{own[step]:.2f}" for own in latencies.values())])
    plot_latency(rates, latencies, f"{arguments.model}, {arguments.candidates} candidates", arguments.out)
    print(format_table(table), f"wrote {arguments.out}", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("url", "model", "log"):
        parser.add_argument(name)
    parser.add_argument("--rates", default="100,200,400", help="requests a second, one step each")
    parser.add_argument("--seconds", type=int, default=15, help="for each step")
    parser.add_argument("--candidates", type=int, default=100)
    parser.add_argument("--timeout-ms", type=float, default=100)
    parser.add_argument("--out", default="latency.png")
    arguments = parser.parse_args()
    try:
        if not shutil.which("k6"):
            raise ClickscoreError("k6 is not on PATH; conda-forge and Homebrew have it")
        replay(arguments)
    except (ClickscoreError, httpx.HTTPError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
