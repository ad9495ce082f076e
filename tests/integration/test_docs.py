"""The manual's `sh` and `python` blocks, run in order on the demo's files. `console` blocks need other machines."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import yaml

from clickscore.experiment.settings import DataConfig
from clickscore.schema import Entity, Feature
from clickscore_training.config import Experiment, TrainingConfig
from clickscore_training.models import MODELS
from clickscore_training.synthetic import write_demo
from tests.support.helpers import ok
from tests.support.processes import CLICKSCORE, ROOT, Http, Redis, free_port

PAGES = [ROOT / "docs/quickstart.md", *sorted(set((ROOT / "docs").glob("*.md")) - {ROOT / "docs/quickstart.md"})]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_manuals_commands_work(tmp_path, running, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_demo(tmp_path)
    pl.read_csv("clicks.csv").gather_every(20).write_csv("clicks.csv")
    redis, port, servers = running(Redis(tmp_path / "redis")), free_port(), []
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}

    def run(command):
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and '"detail"' not in done.stdout, (command, done.stdout, done.stderr)

    for kind, text in [block for page in PAGES for block in blocks(page)]:
        text = text.replace(":6379", f":{redis.port}").replace(":8000", f":{port}")
        if kind == "python":
            run([sys.executable, "-c", text])
        if kind == "yaml" and "name" in yaml.safe_load(text):
            Experiment.model_validate(yaml.safe_load(text))
        for line in text.splitlines() if kind == "sh" else ():
            if line.startswith("clickscore serve"):
                while servers:
                    servers.pop().stop()
                options = [*shlex.split(line)[1:], "--port", port, "--drain-seconds", 0]
                servers.append(running(Http([*CLICKSCORE, *options], port, "/readyz")))
            elif line.startswith("clickscore"):
                ok(*shlex.split(line)[1:])
            else:
                run(["sh", "-c", line])
    assert len(pl.read_csv("scores.csv")) == len(pl.read_csv("clicks.csv"))


def test_every_setting_and_model_is_documented():
    configuration, models = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "models.md"))
    keys = [
        field.alias or name
        for kind in (DataConfig, Entity, Feature, TrainingConfig)
        for name, field in kind.model_fields.items()
    ]
    assert [key for key in keys if not re.search(rf"[`{{ ]{key}[`:]", configuration)] == []
    options = {name for kind in MODELS.values() for name in kind.model_fields}
    assert [name for name in [*MODELS, *options] if not re.search(rf"`{name}[`:]", models)] == []


def test_the_source_files_that_the_docs_name_exist():
    sources = [
        path.as_posix() for package in ("core", "service", "training", "tests") for path in (ROOT / package).rglob("*")
    ]
    for page in (ROOT / "CONTRIBUTING.md", ROOT / "docs/architecture.md"):
        for name in re.findall(r"`([a-z_/]+(?:\.py|/))`", page.read_text()):
            assert any(source.endswith(f"/{name.rstrip('/')}") for source in sources), (page.name, name)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "training/configs/README.md", *PAGES]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                    page,
                    anchor,
                )
