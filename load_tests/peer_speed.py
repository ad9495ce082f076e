"""Benchmarks against Triton, mosec, FuxiCTR and pandas, which are installed in throwaway environments."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

from clickscore.values.chunks import Chunk
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from load_tests.bench import SERVER_CORE, check_agreement, figure, row
from tests.support.generator import closed_loop, wire
from tests.support.processes import ROOT, Http, clickscore, free_port
from tests.support.workloads import PAPER_XDEEPFM, SMALL_XDEEPFM

SCRIPTS, CRITEO = Path(__file__).with_name("peers"), ROOT / "training/configs/criteo_xdeepfm.yaml"
SMALL_FGCNN = {
    "type": "fgcnn",
    "dim": 10,
    "channels": [6, 8, 10, 12],
    "kernel": 7,
    "new_maps": 2,
    "mlp": [400, 400],
    "dropout": 0,
}
# Makes glibc keep freed memory, so that the peers do not pay for page faults.
_ALLOCATOR = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], "4000000000")


# Two environments: PyTriton needs NumPy 1, and FuxiCTR's dependencies need NumPy 2.
_PACKAGES = {
    "servers": [["nvidia-pytriton", "mosec", "onnxruntime"]],
    "trainers": [["torch==2.13.0"], ["fuxictr", "pandas", "pyarrow", "scikit-learn"]],
}


def peer_python(bench, kind):
    """Returns the interpreter of the `servers` or `trainers` environment, which the first call installs."""
    folder = (bench.peers or bench.folder) / kind
    if not (folder / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in _PACKAGES[kind]:
            subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder / "bin/python"


def _run_for_number(*command, **environment):
    """Runs a command, and returns the last number that it prints."""
    return float(
        subprocess.run(
            list(map(str, command)), env=os.environ | environment, stdout=subprocess.PIPE, check=True
        ).stdout.split()[-1]
    )


def _peer_request(kind, ids):
    if kind == "mosec":
        return wire(ids.tobytes(), "/inference")
    tensor = {"name": "ids", "shape": ids.shape, "datatype": "INT32", "parameters": {"binary_data_size": ids.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return wire(head + ids.tobytes(), "/v2/models/bench/infer", f"Inference-Header-Content-Length: {len(head)}\r\n")


def _encode_request(workload, body):
    ads = np.array(body["candidates"])
    columns = workload.columns_at({"user": np.full(len(ads), body["context"]["user_id"]), "ad": ads})
    return np.hstack(list(workload.encoder.encode_chunk(Chunk(columns, "requests", ads)).values()))


def servers(bench):
    """Compares serving throughput with Triton's and mosec's.

    Each peer gets the better of two batch sizes, binary tensors, and no features to look up.
    """
    workload, python = bench.workload(), peer_python(bench, "servers")
    graphs = {
        "the by-the-definition export": workload.usual_build / "model.onnx",
        "our model.onnx": workload.bundle() / "model.onnx",
    }
    # Triton's Python backend needs the interpreter's shared library.
    environment = _ALLOCATOR | {
        "LD_LIBRARY_PATH": str(Path(sys.base_prefix) / "lib"),
        "PATH": f"{python.parent}:{os.environ['PATH']}",
    }
    with bench.server(workload.repository) as server:
        for size, connections, limits in [(100, 4, [2]), (1, 64, [16, 64])]:
            bodies = workload.bodies(100, candidates=size)
            ids, clickscore_rate = [_encode_request(workload, body) for body in bodies], None
            for (exported, graph), kind in [(entry, kind) for entry in graphs.items() for kind in ("triton", "mosec")]:
                rates, requests = [], [_peer_request(kind, request_ids) for request_ids in ids]
                for limit in limits:
                    port, max_batch = free_port(), limit * size if kind == "triton" else limit
                    command = [python, SCRIPTS / "servers.py", kind, graph, port, ids[0].shape[1], max_batch]
                    probe = "/v2/models/bench/ready" if kind == "triton" else "/"
                    with Http(command, port, probe, core=SERVER_CORE, env=environment):
                        replies = closed_loop(port, requests, 1, 1).exchanges[:10]
                        peer_scores = np.concatenate(
                            [np.frombuffer(reply.body[-4 * size :], np.float32) for reply in replies]
                        )
                        check_agreement(
                            np.ravel([server.predict(bodies[reply.request])["scores"] for reply in replies]),
                            peer_scores.astype(float),
                        )
                        rates.append(bench.rates((port, requests, connections))[0])
                clickscore_rate = (
                    clickscore_rate
                    or bench.rates((server.port, workload.requests(20_000, candidates=size), max(32, connections)))[0]
                )
                row(
                    f"Reference model, {size} candidate{'s' * (size > 1)}",
                    f"{kind.title() if kind == 'triton' else kind}, {exported}",
                    clickscore_rate,
                    max(rates),
                )


def write_criteo_shaped(path, rows):
    """Writes a synthetic log like Criteo's: skewed counts, and hashed categories with 3 to 10,000,000 values."""
    random = np.random.default_rng(0)
    sizes = np.geomspace(3, 10_000_000, 26).astype(int)
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)
    with path.open("wb") as file:
        for start in range(0, rows, 500_000):
            count = min(500_000, rows - start)
            columns = [pl.Series((random.random(count) < 0.03).astype(np.int8))]
            columns += [pl.Series(random.lognormal(1 + index / 3, 1.5, count).astype(np.int64)) for index in range(13)]
            for index, size in enumerate(sizes):
                codes = (size ** random.random(count)).astype(np.int64) * 2_654_435_761 + index
                letters = digits[codes[:, None] >> np.arange(0, 32, 4) & 15]
                columns.append(pl.Series(letters.view("S8")[:, 0]).cast(pl.String))
            table = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
            with_nulls = [
                pl.when(pl.Series(random.random(count) > 0.2)).then(pl.col(str(index))) for index in range(1, 40, 3)
            ]
            table.with_columns(with_nulls).write_csv(file, separator="\t", include_header=False)
    return path


def training(bench):
    """Compares training speed with FuxiCTR's, on the same encoded rows."""
    log = bench.criteo or write_criteo_shaped(bench.folder / "small.tsv", 10_000)
    settings = [f"data.train={log.resolve()}", "training.batch_size=1024"]
    experiment = read_experiment(CRITEO, settings)
    shard = preprocess(experiment, ClickLog(experiment, CRITEO.parent), bench.folder / "shards", {}).shards["train"]
    ids = np.hstack(list(shard.inputs(np.arange(len(shard))).values()))
    np.savez(bench.folder / "ids.npz", ids=ids, clicks=shard.labels.clicks)
    for name, model in [
        ("the paper's xDeepFM", PAPER_XDEEPFM),
        ("a small xDeepFM", SMALL_XDEEPFM),
        ("a small FGCNN", SMALL_FGCNN),
    ]:
        options = [
            f"--set={setting}"
            for setting in [*settings, f"model={json.dumps(model)}", "training.epochs=6", "training.patience=6"]
        ]
        two_threads = {"OMP_NUM_THREADS": "2"}
        done = clickscore(
            "train",
            CRITEO,
            *options,
            "--json",
            "--force",
            "--repository",
            bench.folder / "trained",
            env=os.environ | two_threads,
        )
        script = [SCRIPTS / "fuxictr_speed.py", bench.folder / "ids.npz", json.dumps(model), bench.seconds]
        peer_rate = _run_for_number(peer_python(bench, "trainers"), *script, **_ALLOCATOR, **two_threads)
        row(f"Training {name}, two threads", "FuxiCTR", json.loads(done.stdout)["rows_per_second"], peer_rate, "rows/s")


def _time_encoding(bench, log):
    """Encodes a log in a process of its own. Returns the seconds and the peak resident megabytes."""
    command = [sys.executable, "-m", "load_tests.encode", CRITEO, log, bench.folder / "encoded"]
    seconds, megabytes = map(
        float, subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=ROOT).stdout.split()
    )
    shutil.rmtree(bench.folder / "encoded")
    return seconds, megabytes


def encoding(bench, rows=5_000_000):
    """Compares the speed of reading and encoding a log with that of pandas and scikit-learn."""
    log = write_criteo_shaped(bench.folder / "criteo.tsv", rows)
    seconds, _ = _time_encoding(bench, log)
    peer_seconds = _run_for_number(peer_python(bench, "trainers"), SCRIPTS / "pandas_speed.py", log)
    row(
        f"Reading and encoding {rows:,} Criteo-shaped rows",
        "pandas and scikit-learn",
        rows / seconds,
        rows / peer_seconds,
        "rows/s",
    )
    log.unlink()


def long_log(bench, rows=50_000_000):
    """Measures the time and memory to encode a long log. It takes 13 GB of disk, and its encoded rows 9 GB."""
    log = write_criteo_shaped(bench.folder / "criteo.tsv", rows)
    seconds, megabytes = _time_encoding(bench, log)
    figure(
        f"Reading and encoding {rows:,} Criteo-shaped rows", f"{seconds:.0f} s, at most {megabytes:,.0f} MB resident"
    )
    log.unlink()


def sparse(bench, rows=1_000_000):
    """Measures training speed as the vocabulary grows. Each row has four ids."""
    config, speeds = bench.folder / "ids.yaml", []
    features = dict.fromkeys("abcd", "category")
    content = {"name": "ids", "data": {"train": "ids.parquet", "label": "click"}, "candidate": features, "model": "dnn"}
    config.write_text(json.dumps(content | {"training": {"epochs": 1, "min_count": 1, "batch_size": 4096}}))
    for values, is_sparse in [(50_000, True), (10**12, True), (10**12, False)]:
        random = np.random.default_rng(0)
        columns = {name: random.integers(values, size=rows) for name in features}
        pl.DataFrame(columns | {"click": random.random(rows) < 0.1}).write_parquet(bench.folder / "ids.parquet")
        options = [
            "--set",
            f"training.sparse={is_sparse}",
            "--json",
            "--force",
            "--repository",
            bench.folder / "trained",
        ]
        speeds.append(f"{json.loads(clickscore('train', config, *options).stdout)['rows_per_second']:,.0f}")
    figure(
        "Training with sparse updates, at 200,000 and 3,600,000 table rows",
        f"{speeds[0]} and {speeds[1]} rows/s; dense at the latter, {speeds[2]}",
    )
