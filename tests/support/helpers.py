import io
import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass

import polars as pl

from clickscore import cli
from clickscore.bundle.manifest import FileEntry


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments):
    """A command in this process, which spares importing PyTorch each time."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = cli.run(list(map(str, arguments)))
    return Outcome(status, out.getvalue(), err.getvalue())


def ok(*arguments):
    outcome = run(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def mistake(*arguments):
    """The last line of a command that must fail as a user's mistake."""
    outcome = run(*arguments)
    assert outcome.status == 2, outcome
    assert outcome.err.splitlines()[-1].startswith("error: ") and "Traceback" not in outcome.err
    return outcome.err.splitlines()[-1]


def train(config, repository, *options, status=0):
    outcome = run("train", config, "--repository", repository, "--json", *options)
    assert outcome.status == status, outcome.err
    return outcome


def peak_mb(*command):
    """A command's peak memory and its output. A child's peak starts from its parent's size, so one stands between."""
    measured = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measured += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", measured, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stderr.split()[-1]) / 2**10, done.stdout


def offline_scores(name, rows, repository, *options):
    out = repository.parent / "scores.csv"
    ok("score", name, rows, "--out", out, "--repository", repository, *options)
    return pl.read_csv(out)["score"].to_numpy()


def copy_version(source, repository, version, name="shop"):
    """As a person would: file by file, with the manifest in no special place."""
    return shutil.copytree(source, repository / name / str(version))


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reseal(folder):
    """Make the checksums fit the files as they now are."""
    files = json.loads((folder / "manifest.json").read_text())["files"]
    edit_manifest(folder, files={name: FileEntry.of(folder / name).model_dump() for name in files})


class Proxy:
    """Passes bytes to a local port. Replies to MGET can be delayed, held or cut short."""

    def __init__(self, port):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.delay, self.cuts = 0, False
        self.reply_arrived, self.may_reply = threading.Event(), threading.Event()
        self.may_reply.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, reads = self._listener.accept()[0], []
                server = socket.create_connection(("127.0.0.1", self._target))
                for arguments in ((client, server, reads, False), (server, client, reads, True)):
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, reads, is_reply):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if b"MGET" in data:
                    reads.append(True)
                if is_reply and reads:
                    self.reply_arrived.set()
                    self.may_reply.wait()
                    time.sleep(self.delay)
                    if self.cuts:
                        sink.sendall(data[: len(data) // 2])
                        break
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.may_reply.set()
        self._listener.close()
