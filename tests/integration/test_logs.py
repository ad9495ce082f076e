"""The log, with a reader who stalls."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from tests.support.generator import closed_loop, wire
from tests.support.processes import Server

PROGRAM = """
import logging.config, os, sys
from clickscore_service.observability import logs
os.set_blocking(2, sys.argv[1] == "blocking")
logging.config.dictConfig(logs.LOG_CONFIG)
for number in range(5000):
    logs.info("line", number=number)
print("done", flush=True)
"""


def test_a_stalled_reader_costs_only_lines_and_each_is_written_or_counted(tmp_path, running):
    os.mkfifo(pipe := tmp_path / "log")
    (tmp_path / "models").mkdir()
    server = Server(tmp_path / "models", "--log-requests", "all", "--workers", 2)
    server._command = ["sh", "-c", f'exec "$@" 2>{pipe}', "sh", *server._command]
    with ThreadPoolExecutor() as threads:
        opened = threads.submit(pipe.open)
        running(server)
        log, exchanges = running(opened.result()), []
        while not server.metric("log_lines_dropped_total"):
            assert len(exchanges) < 50_000
            exchanges += closed_loop(server.port, [wire({"candidates": [], "model": "none"})], 0.5).exchanges
        assert {each.status for each in exchanges} == {404} and server.http.get("/healthz").is_success
        dropped = server.metric("log_lines_dropped_total")
        server.process.terminate()
        lines = list(map(json.loads, threads.submit(log.readlines).result(60)))
    assert sum(line["lines"] for line in lines if line["event"] == "log lines were dropped") == dropped
    assert sum(line["event"] == "request" for line in lines) + dropped == len(exchanges)


@pytest.mark.parametrize("mode", ["blocking", "non-blocking"])
def test_an_exit_waits_for_a_late_reader(running, mode):
    program = running(subprocess.Popen([sys.executable, "-c", PROGRAM, mode], stdout=PIPE, stderr=PIPE))
    assert program.stdout.readline() == b"done\n"
    assert [json.loads(line)["number"] for line in program.stderr] == list(range(5000))


def test_an_exit_does_not_wait_for_ever(running):
    program = running(subprocess.Popen([sys.executable, "-c", PROGRAM, "blocking"], stdout=PIPE, stderr=PIPE))
    assert program.wait(60) == 0
