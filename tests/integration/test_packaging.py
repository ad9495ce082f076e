"""What users install and start: the Dockerfile's serving image, the demo, and a bundle stored by format 1."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import chain

import polars as pl
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import clickscore
from clickscore.registry.repository import Repository
from clickscore_training.export.restore import restore
from tests.support.processes import CLICKSCORE, ROOT, Http, Redis, eventually, free_port


def instructions(*stages):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    chosen = [
        part
        for part in re.split(r"^(?=FROM )", text, flags=re.MULTILINE)
        if re.match(rf"FROM \S+ AS ({'|'.join(stages)})\n", part)
    ]
    return re.findall(r"^([A-Z]+) (.*)", "".join(chosen), re.MULTILINE)


def test_the_serving_images_commands_work_on_just_the_files_that_it_copies(tmp_path, running):
    source, venv, port = tmp_path / "src", tmp_path / "venv", free_port()
    source.mkdir()
    for keyword, rest in instructions("source", "build-serve"):
        if keyword == "COPY":
            *paths, target = rest.split()
            for path in paths:
                (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, source / target)
        if keyword == "RUN":
            command = rest.replace("/opt/venv", str(venv)).replace("python -m", f"{sys.executable} -m")
            subprocess.run(
                command.replace("pip install", "pip install --no-compile"),
                shell=True,
                cwd=source,
                check=True,
                capture_output=True,
            )
    shutil.rmtree(source)
    assert list(venv.glob("lib/*/site-packages/clickscore_training/reports/page.html")) and not list(
        venv.glob("lib/*/site-packages/torch")
    )

    redis, serving = running(Redis(tmp_path / "redis")), dict(instructions("base", "serving"))
    environment = {
        "PATH": f"{venv}/bin:/usr/bin:/bin",
        "PYTHONPATH": "",
        "CLICKSCORE_PORT": str(port),
        "CLICKSCORE_REDIS": redis.url,
    }
    models = shutil.copytree(ROOT / "models/demo/1", tmp_path / "models/demo/1").parent.parent
    environment |= {"CLICKSCORE_REPOSITORY": str(models), "CLICKSCORE_DRAIN_SECONDS": "0"}

    def in_image(*command):
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert [name for name, own in services.items() if "build" in own and "profiles" not in own] == ["clickscore"]
    start = [*services["clickscore"]["entrypoint"], *services["clickscore"]["command"]]
    start = [each.replace("/demo/", f"{ROOT}/deploy/demo/") for each in start]
    assert start[-1:] == json.loads(serving["CMD"]) and json.loads(serving["ENTRYPOINT"]) == ["clickscore"]
    (tmp_path / "users.csv").write_text("user_id,interest,age,town\n17,food,70,Oslo\n")
    (tmp_path / "ads.csv").write_text("ad_id,topic,format,price,tags\n5,food,text,1,new\n")
    manual = (ROOT / "docs/deployment.md").read_text()
    for arguments in re.findall(r"^docker compose run --rm features (.*)", manual, re.MULTILINE):
        assert in_image(*services["features"]["entrypoint"], *arguments.split()).returncode == 0
    stored = {key: redis.client.get(key) for key in redis.client.scan_iter()}

    health = json.loads(serving["HEALTHCHECK"].partition("CMD ")[2])
    assert in_image(*health).returncode != 0
    server = running(Http(start, port, env=environment, cwd=tmp_path))
    assert in_image(*health).returncode == 0
    body = json.loads(re.search(r"-d '(.*)'", manual)[1])
    assert server.http.post("/predict", json=body).json().keys() == {"model", "version", "scores"}

    shutil.copytree(models / "demo", models / "ads")
    server.stop()
    server.start()
    assert server.http.post("/predict", json=body | {"model": "ads"}).json()["missing"] == {"ad": [9]}
    assert len(stored) == 4 and stored == {key: redis.client.get(key) for key in redis.client.scan_iter()}
    refusal = in_image("clickscore", "train", "x.yaml")
    assert refusal.returncode == 2 and "pip install '.[train]'" in refusal.stderr


def test_the_lock_file_pins_every_dependency_within_its_range():
    pins = dict(line.lower().split("==") for line in (ROOT / "requirements.lock").read_text().splitlines()[1:])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        if needed.name != "clickscore":
            (version,) = [
                pin for name, pin in pins.items() if canonicalize_name(name) == canonicalize_name(needed.name)
            ]
            assert version in needed.specifier, needed


def test_the_demo_prints_a_request_that_works_and_leaves_nothing_behind(tmp_path, running):
    port, folders = free_port(), [tmp_path / "here", tmp_path / "scratch"]
    for folder in folders:
        folder.mkdir()
    settings = {"TMPDIR": str(folders[1]), "CLICKSCORE_REPOSITORY": "a-real-one"}
    demo = running(Http([*CLICKSCORE, "demo", "--port", port], port, cwd=folders[0], env=settings))
    curl = shlex.split(eventually(lambda: re.search(r"^curl .*", demo.log, re.MULTILINE))[0])
    assert len(demo.http.post(curl[2], content=curl[-1]).json()["scores"]) == 3
    assert demo.http.get("/models/demo").json()["metrics"]["valid"]["auc"] > 0.74
    demo.stop()
    assert not [path for folder in folders for path in folder.glob("*") if not path.name.startswith("torchinductor")]


def test_a_bundle_of_format_1_opens_whole():
    """Never regenerate models/demo/1: it stands for what users have stored."""
    rows = ROOT / "deploy/demo"
    tables = {"user": rows / "users.csv", "ad": rows / "ads.csv"}
    frame = pl.DataFrame({"user_id": 17, "device": "phone", "ad_id": [5, 9, 12]})
    scores = clickscore.load("demo", 1, ROOT / "models").score(frame, tables)
    assert scores.tolist() == pytest.approx([0.058187, 0.132497, 0.031534], abs=1e-5)
    assert restore(Repository(ROOT / "models"), "demo", 1).experiment.model.type == "xdeepfm"
