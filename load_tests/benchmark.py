"""The benchmark: python -m load_tests.benchmark [PART ...]

Each ratio is measured side by side in this one run, after checking that both sides' scores agree.
"""

import argparse
import platform
from pathlib import Path
from tempfile import TemporaryDirectory

from load_tests import serving_speed
from load_tests.bench import CORES, LOAD_CORE, Bench
from load_tests.processes import Redis

PARTS = {
    part.__name__: part
    for part in [
        serving_speed.reference,
        serving_speed.single,
        serving_speed.inline,
        serving_speed.small,
        serving_speed.fgcnn,
        serving_speed.int8,
        serving_speed.wide,
        serving_speed.updates,
        serving_speed.cold,
    ]
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--seconds", type=float, default=8, help="of load for each figure")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no part {unknown.pop()}")
    if len(CORES) < 2:
        parser.error("this needs two cores: one for the server, one for the load")
    processor = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    print(f"{processor.partition(': ')[2]}, {len(CORES)} cores, Python {platform.python_version()}\n")
    print("| Work | Beside | clickscore | The other | Unit | Ratio |\n| --- | --- | --: | --: | --- | --: |")
    with TemporaryDirectory() as folder, Redis(Path(folder) / "redis", core=LOAD_CORE) as redis:
        bench = Bench(Path(folder), redis, arguments.seconds)
        for name in arguments.parts or PARTS:
            PARTS[name](bench)


if __name__ == "__main__":
    main()
