"""Keeping an ad's towers changes no score."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickscore.bundle.bundle import Bundle
from clickscore.bundle.manifest import Manifest
from clickscore.errors import BundleError
from clickscore.registry.repository import Repository
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.inference.hash_index import HashIndex
from clickscore_service.inference.tower_cache import TowerCache
from tests.support.helpers import copy_version, edit_manifest, reseal
from tests.support.processes import Redis, Server, eventually
from tests.support.serving import close
from tests.support.workloads import Workload

pytestmark = pytest.mark.xdist_group("towers")

MODEL = {"type": "xdeepfm", "dim": 8, "cin": [40, 8, 8], "mlp": [64]}


def workload_of(folder, model=MODEL):
    return Workload(folder, model, users=50, ads=300, user_columns=4, ad_columns=9, user_x_ad=1, lists=2)


@pytest.fixture(scope="module")
def workload(shared):
    return workload_of(shared("towers", lambda folder: [workload_of(folder).bundle(seed) for seed in (0, 1)]))


@pytest.fixture(scope="module")
def bundle(workload):
    return Bundle(workload.bundle(), RuntimeOptions())


def candidates_of(workload, rows, seed):
    inputs = workload.encoder.encode_chunk(workload.sample(rows, seed))
    return {name: ids for name, ids in inputs.items() if name.startswith("candidate")}


@given(st.integers(1, 6), st.lists(st.lists(st.integers(-12, 12).filter(bool), min_size=1, max_size=9), max_size=12))
def test_slots_hold_the_latest_hashes_each_in_its_own(capacity, batches):
    slots, held = HashIndex(capacity), {}
    for batch in batches:  # numbers this small share two hints
        found, lacking = slots.find(np.array(batch))
        assert [None if at in lacking else slot for at, slot in enumerate(found)] == list(map(held.get, batch))
        for own, slot in zip(batch, slots.insert(np.array(batch)), strict=True):
            held = {other: place for other, place in held.items() if place != slot} | {own: slot}
        assert len(slots) == len(held) <= capacity


@pytest.mark.parametrize("most_bytes", [1, 20_000, 10**7])
def test_kept_towers_equal_fresh_ones_whatever_the_room_and_the_padding(workload, bundle, most_bytes):
    ads, random = candidates_of(workload, 60, 0), np.random.default_rng(0)
    cache = TowerCache(bundle.tower_split.tower, ads, most_bytes, seconds_saved=1)
    for _ in range(40):
        rows, padding = random.integers(60, size=random.integers(1, 50)), [(0, 0), (0, random.integers(3))]
        slate = {name: np.pad(ids[rows], padding) if "list" in name else ids[rows] for name, ids in ads.items()}
        fresh = bundle.tower_split.tower.outputs(slate)
        for name, kept in cache.get(slate).items():
            np.testing.assert_allclose(kept, fresh[name], atol=1e-6)
    assert 0 < cache.bytes < max(most_bytes, 5000) and len(cache._slots) <= 60


def test_ads_that_never_repeat_stay_on_the_slate_graph(workload, bundle, monkeypatch):
    now, slates = [0], [candidates_of(workload, 20, seed) for seed in range(8)]

    def slow_towers(inputs):
        now[0] += 0.008
        return bundle.tower_split.tower.outputs(inputs)

    monkeypatch.setattr("clickscore_service.inference.tower_cache.monotonic", lambda: now[0])
    cache = TowerCache(SimpleNamespace(outputs=slow_towers), slates[0], 10**7, seconds_saved=0.00001)
    assert [cache.get(slate) is not None for slate in slates] == [True] * 2 + [False] * 6
    now[0] += 1
    assert all(cache.get(slates[0]) for _ in range(50))


@pytest.mark.parametrize(
    ("model", "has_towers"),
    [
        ({"type": "dnn", "mlp": [16]}, False),
        ({"type": "dcnv2", "mlp": [700]}, True),
        ({"type": "ipnn", "mlp": [700]}, False),  # its first layer also reads products with the context
    ],
    ids=str,
)
def test_only_what_depends_on_the_candidate_alone_becomes_a_tower(tmp_path, model, has_towers):
    assert ("head" in Manifest.read(workload_of(tmp_path, model).bundle()).graphs) == has_towers


def test_a_head_from_other_weights_is_refused(workload, tmp_path):
    folder = copy_version(workload.bundle(0), tmp_path, 1)
    (folder / "head.onnx").write_bytes((workload.bundle(1) / "head.onnx").read_bytes())
    reseal(folder)
    with pytest.raises(BundleError, match="head graph"):
        Bundle(folder, RuntimeOptions())


def test_a_server_scores_alike_with_and_without_towers_through_changes_and_a_swap(workload, running, tmp_path):
    redis, bodies = running(Redis(tmp_path / "redis")), workload.bodies(30, candidates=20)
    workload.load_into(redis)
    plain = copy_version(workload.bundle(0), tmp_path / "plain", 1, "bench")
    edit_manifest(plain, graphs={"rows": "model.onnx", "slate": "slate.onnx"})
    Repository(tmp_path / "models").publish("bench", workload.bundle(0))
    ours, other = (running(Server(tmp_path / name, "--redis", redis.url)) for name in ("models", "plain"))

    def scores(server):
        return np.array([server.predict(body)["scores"] for body in bodies])

    close(before := scores(ours), scores(other))
    assert ours.metric("tower_rows_total", outcome="kept") > 0 == other.metric("tower_rows_total")

    redis.client.set("features:ad:0", json.dumps(json.loads(redis.client.get("features:ad:0")) | {"f2": 1e6}))
    eventually(lambda: np.abs(scores(ours) - before).max() > 1e-4 and np.allclose(scores(ours), scores(other), 0, 1e-6))

    for name, server in (("models", ours), ("plain", other)):
        Repository(tmp_path / name).publish("bench", workload.bundle(1))
        server.wait_for("bench", 2)
    kept = ours.metric("tower_rows_total", outcome="kept")
    ours.predict(bodies[0])
    assert ours.metric("tower_rows_total", outcome="kept") > kept + 10
    close(scores(ours), scores(other))
