"""The benchmark: python -m load_tests.benchmark [PART ...]

Each ratio is measured side by side in this one run, after checking that both sides' scores agree.
"""

import argparse
import platform
from pathlib import Path
from tempfile import TemporaryDirectory

from load_tests import history_speed, peer_speed, serving_speed, timeliness
from load_tests.bench import CORES, LOAD_CORE, Bench
from tests.support.processes import Redis

TABLES = {
    "| Work | Beside | clickscore | The other | Unit | Ratio |\n| --- | --- | --: | --: | --- | --: |": [
        serving_speed.reference,
        serving_speed.single,
        serving_speed.inline,
        serving_speed.small,
        serving_speed.fgcnn,
        serving_speed.int8,
        serving_speed.wide,
        serving_speed.updates,
        serving_speed.cold,
        peer_speed.servers,
        peer_speed.training,
        peer_speed.encoding,
    ],
    "| What | Measured |\n| --- | --- |": [
        timeliness.latency,
        timeliness.overload,
        timeliness.freshness,
        timeliness.scaling,
        timeliness.large,
        timeliness.commands,
        peer_speed.sparse,
        peer_speed.long_log,
        history_speed.history,
    ],
}
NAMES = [part.__name__ for parts in TABLES.values() for part in parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--seconds", type=float, default=8, help="of load for each figure")
    parser.add_argument("--plot", type=Path, default=Path("latency.png"), help="where `latency` draws")
    parser.add_argument("--peers", type=Path, help="keep the peers' environments here; default: temporary ones")
    parser.add_argument("--criteo", type=Path, help="rows in Criteo's format for `training`; default: synthetic ones")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(NAMES):
        parser.error(f"no part {unknown.pop()}")
    if len(CORES) < 2:
        parser.error("this needs two cores: one for the server, one for the load")
    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    print(f"{processor.partition(': ')[2]}, {len(CORES)} cores, Python {platform.python_version()}")
    with TemporaryDirectory() as folder, Redis(Path(folder) / "redis", core=LOAD_CORE) as redis:
        bench = Bench(Path(folder), redis, arguments.seconds, arguments.plot, arguments.peers, arguments.criteo)
        for headings, parts in TABLES.items():
            if chosen := [part for part in parts if part.__name__ in (arguments.parts or NAMES)]:
                print(f"\n{headings}")
            for part in chosen:
                part(bench)


if __name__ == "__main__":
    main()
