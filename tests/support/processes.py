"""Real Redis and clickscore processes on loopback, for tests and benchmarks alike."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx
import redis
from prometheus_client.parser import text_string_to_metric_families

CLICKSCORE = [sys.executable, "-m", "clickscore"]
ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(check, seconds=20.0):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{check} did not come true within {seconds} s")
        time.sleep(0.02)
    return result


def clickscore(*arguments, check=True, **options):
    done = subprocess.run([*CLICKSCORE, *map(str, arguments)], capture_output=True, text=True, **options)
    if check and done.returncode:
        raise RuntimeError(f"clickscore {arguments[0]} exited with {done.returncode}: {done.stderr[-2000:]}")
    return done


class Process:
    def __init__(self, command, core=None, env=None, cwd=None):
        pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
        self._command, self._env, self._cwd = [*pinned, *map(str, command)], os.environ | (env or {}), cwd
        self._log = NamedTemporaryFile("a")  # noqa: SIM115
        self.process = None

    def start(self, seconds=120):
        self.process = subprocess.Popen(
            self._command, stdout=self._log, stderr=self._log, env=self._env, cwd=self._cwd, start_new_session=True
        )
        try:
            eventually(lambda: self.process.poll() is not None or self.answers(), seconds)
        except TimeoutError:
            self.stop()
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command} exited with {self.process.returncode}: {self.log[-3000:]}")
        return self

    def answers(self):
        raise NotImplementedError

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Redis(Process):
    def __init__(self, folder, *options, core=None, password=None, port=None):
        if not shutil.which("redis-server"):
            raise RuntimeError("redis-server is not on PATH; `make test` installs one")
        self.port, self.folder = port or free_port(), Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        secured = ["--requirepass", password] if password else []
        own = ["--port", self.port, "--bind", "127.0.0.1", "--save", "", "--dir", self.folder]
        super().__init__(["redis-server", *own, *secured, *options], core)

    def answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()

    def load(self, entity, table, key, *options):
        clickscore("features", "load", entity, table, "--key", key, "--redis", self.url, *options)


class Http(Process):
    def __init__(self, command, port, probe="/healthz", **options):
        self.port, self.url, self._probe = port, f"http://127.0.0.1:{port}", probe
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)
        super().__init__(command, **options)

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get(self._probe).status_code == 200


class Server(Http):
    def __init__(self, repository, *options, drain_seconds=0, port=None, **process_options):
        port = port or free_port()
        own = ["--repository", repository, "--port", port, "--drain-seconds", drain_seconds]
        super().__init__([*CLICKSCORE, "serve", *own, *options], port, **process_options)

    def post(self, body, **options):
        return self.http.post("/predict", json=body, **options)

    def predict(self, body):
        reply = self.post(body)
        if reply.status_code != 200:
            raise AssertionError(f"{reply.status_code}: {reply.text}")
        return reply.json()

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"clickscore_{name}" and wanted <= sample.labels.items()
        )

    def states(self, model):
        versions = self.http.get(f"/models/{model}").json().get("versions", [])
        return {each["version"]: each for each in versions}

    def wait_for(self, model, version, state="served"):
        eventually(lambda: self.states(model).get(version, {}).get("state") == state)
        return self.states(model)[version]
