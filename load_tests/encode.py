"""Read and encode a log as `train` does; print the seconds and the peak resident megabytes.

python -m load_tests.encode CONFIG LOG SCRATCH
"""

import re
import sys
import time
from pathlib import Path

from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess

if __name__ == "__main__":
    config, log, scratch = map(Path, sys.argv[1:])
    experiment, started = read_experiment(config, [f"data.train={log}"]), time.perf_counter()
    preprocess(experiment, ClickLog(experiment, config.parent), scratch, {})
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(time.perf_counter() - started, int(peak[1]) * 1024 / 1e6)
