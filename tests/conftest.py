import gc
import os
import shutil
from contextlib import ExitStack

import polars as pl
import pytest
from filelock import FileLock
from hypothesis import settings

from clickscore.cli import GC_THRESHOLD
from tests.support import shop
from tests.support.helpers import copy_version, offline_scores, ok, train
from tests.support.processes import Redis, Server
from tests.support.redis_setup import load_shop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
gc.set_threshold(GC_THRESHOLD)  # most commands run in this process


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CLICKSCORE_")]:
            patch.delenv(name)
        patch.setenv("CLICKSCORE_WORK", str(tmp_path_factory.mktemp("work")))
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Build a folder once for all test processes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def built(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return built


@pytest.fixture(scope="session")
def trained(shared):
    """The shop's files, and under models/ two versions with different weights. Read only."""

    def build(folder):
        config = shop.write(folder)
        for seed in (0, 1):
            train(config, folder / "models", "--set", f"training.seed={seed}")

    return shared("shop", build)


@pytest.fixture(scope="session")
def bundles(trained):
    return {version: trained / "models" / "shop" / str(version) for version in (1, 2)}


@pytest.fixture
def repository(tmp_path, bundles):
    """A repository that holds version 1."""
    copy_version(bundles[1], tmp_path / "models", 1)
    return tmp_path / "models"


@pytest.fixture
def models(repository):
    return lambda *arguments: ok("models", *arguments, "--repository", repository).out


@pytest.fixture
def running():
    """Start a process, and stop it after the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def redis(running, tmp_path, trained):
    own = running(Redis(tmp_path / "redis"))
    load_shop(own.url, trained)
    own.client.config_resetstat()
    return own


@pytest.fixture
def serve(running, repository, trained):
    """Serve `repository` with the shop's tables, unless the options name Redis."""

    def start(*options, **process_options):
        store = [] if "--redis" in options else shop.table_options(trained)
        return running(Server(repository, *store, "--timeout-ms", 20_000, *options, **process_options))

    return start


@pytest.fixture(scope="session")
def expected(trained, bundles, tmp_path_factory):
    """Each version's scores for every user and ad, from `clickscore score`: [version][user, ad]."""
    folder = tmp_path_factory.mktemp("expected")
    pairs = [(user, ad) for user in range(shop.USERS) for ad in range(shop.ADS)]
    rows = pl.DataFrame(pairs, ["user_id", "ad_id"], orient="row")
    rows.with_columns(device=pl.lit("phone"), hour=9, time=1_800_000_000).write_csv(folder / "rows.csv")
    scores = {}
    for version, bundle in bundles.items():
        copy_version(bundle, folder / "models", version)
        own = offline_scores("shop", folder / "rows.csv", folder / "models", *shop.table_options(trained))
        scores[version] = own.reshape(shop.USERS, shop.ADS)
    return scores
