"""Seven days of daily retraining against a live server: python -m load_tests.week

Each day brings new ads, keeps 5% of its non-clicks, and updates counters in Redis. On one day the
click feed loses most clicks. Each night a version is trained on the last day, from the served one.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.support.ad_world import KEYS, World, experiment, live_a_day
from tests.support.processes import Redis, Server, clickscore

DAYS = 7
BROKEN_DAY = 4  # when the click feed loses most clicks
TOLERANCE = 0.10  # of predicted over true clicks; less catches smaller faults, and fails more often by chance


def simulate(folder, seed):
    """Runs the week, prints a line for each day, and returns the checks that failed."""
    world, repository, failures = World(DAYS + 1, seed=seed), folder / "models", []
    repository.mkdir()
    (folder / "ads.yaml").write_text(
        experiment(data={"window": "1d", "label_delay": "1h"}, training={"warm_start": True})
    )
    print("day  served version  all ads  new ads  that night's version")
    with Redis(folder / "redis") as redis, Server(repository, "--redis", redis.url) as server:
        expected = None
        for day in range(1, DAYS + 2):
            ratios, versions = {"all": [], "new": []}, set()

            def serve(half, day=day, ratios=ratios, versions=versions):
                for entity in ["ad_live"] if half else KEYS:
                    redis.load(entity, folder / (entity if entity == "ad_live" else f"{entity}.csv"), KEYS[entity])
                if day == 1:  # nothing is published yet
                    return
                ads = world.live_ads(day)
                for group, group_ads in {"all": ads, "new": ads[world.launch_day[ads] == day]}.items():
                    ratio, replied_versions = world.served_over_true(server, "ads", group_ads)
                    ratios[group].append(ratio)
                    versions.update(replied_versions)

            live_a_day(world, folder, day, clicks_reported=0.3 if day == BROKEN_DAY else 1, at_each_update=serve)
            means = {group: np.mean(values) for group, values in ratios.items() if values}
            failures += [
                f"day {day}: {group} ads at {mean:.3f}" for group, mean in means.items() if abs(mean - 1) > TOLERANCE
            ]
            if expected and versions != {expected}:
                failures.append(f"day {day}: versions {versions} answered, not {expected}")
            night = ""
            if day <= DAYS:
                options = ["--repository", repository, "--work", folder / "work", "--json"]
                result = json.loads(clickscore("train", folder / "ads.yaml", *options, check=False).stdout)
                server.wait_for("ads", result["version"], "held" if result["held"] else "served")
                night = f"{result['version']} " + (f"held: {result['reasons'][0]}" if result["held"] else "live")
                if result["held"] != (day == BROKEN_DAY):
                    failures.append(f"day {day}: version {night}")
                expected = expected if result["held"] else result["version"]
            figures = [f"{means[group]:7.3f}" if means else "      -" for group in ("all", "new")]
            print(f"{day:3}  {', '.join(map(str, versions)) or '-':>14}  {'  '.join(figures)}  {night}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    with TemporaryDirectory() as folder:
        failures = simulate(Path(folder), seed)
    print("The figures are predicted over true clicks.", *failures or ["Every check passed."], sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
