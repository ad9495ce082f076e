"""`clickscore demo`: trains and serves a model on a synthetic log, by running the commands that a user would."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

from clickscore.errors import InputError
from clickscore.progress import say
from clickscore_training.synthetic import write_demo

_EXAMPLE_REQUEST = {"model": "demo", "context": {"user_id": 17, "device": "phone"}, "candidates": [5, 9, 12]}
_POLL_SECONDS = 0.1  # between checks of the server's readiness; less announces it sooner, and takes CPU from its start


def run_demo(port: int, folder: Path | None) -> int:
    """Train, then serve until interrupted, and return the exit status. Call it on the main thread: it handles SIGTERM.

    The files go in `folder`, which must be new or empty. Without one, they go in a temporary folder that is deleted.
    """
    try:  # find a busy port now, and not after training
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose one with --port"
        ) from None
    if folder and folder.exists() and any(folder.iterdir()):
        raise InputError(f"--folder {folder} is not empty; name a new one")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        nullcontext(folder) if folder else TemporaryDirectory(prefix="clickscore-demo-") as location,
        suppress(KeyboardInterrupt),
    ):
        workdir = Path(location)
        workdir.mkdir(parents=True, exist_ok=True)
        say(f"writing a synthetic ad log to {workdir}")
        status = _run_command(workdir, "train", write_demo(workdir).name, "--work", "work")
        tables = ["--table", "user=users.csv", "--table", "ad=ads.csv"]
        return status or _run_command(
            workdir, "serve", *tables, "--port", str(port), "--drain-seconds", "0", announce_port=port
        )
    return 0


def _run_command(workdir: Path, *arguments: str, announce_port: int | None = None) -> int:
    """Run a clickscore command in `workdir` and return its exit status. An interrupt stops the command too."""
    say(f"\n$ clickscore {' '.join(arguments)}")
    # Settings meant for a real deployment, such as its repository, must not reach the demo.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CLICKSCORE_")}
    with subprocess.Popen([sys.executable, "-m", "clickscore", *arguments], cwd=workdir, env=environment) as process:
        try:
            if announce_port:
                _announce_when_ready(process, f"http://127.0.0.1:{announce_port}")
            return process.wait()
        finally:
            process.terminate()
            process.wait()  # after an interrupt, leaving the block would wait only a quarter of a second


def _announce_when_ready(server: "subprocess.Popen[bytes]", url: str) -> None:
    """Print a request to try, once the server is ready. If it exits first, print nothing."""
    while server.poll() is None:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/readyz", timeout=1):
            print("\nThe model is served. Try this in another terminal:\n")
            print(f"curl -s {url}/predict -H 'Content-Type: application/json' -d '{json.dumps(_EXAMPLE_REQUEST)}'")
            print(f"\nThe API is described at {url}/docs. Ctrl-C stops the server.", flush=True)
            return
        time.sleep(_POLL_SECONDS)
