"""No figure comes from a row that the model, its parents or its teacher learned from."""

import shutil

import numpy as np
import polars as pl
import pytest

from clickscore.registry.repository import Repository
from clickscore_training.data import learned_rows
from clickscore_training.data.learned_rows import EMPTY_SAMPLE, RowSample
from clickscore_training.data.splitmix import mix_bits
from tests.support.helpers import mistake, train

pytestmark = pytest.mark.xdist_group("retraining")

START, WARM = 1_700_000_000, ["--set", "training.warm_start=true"]
EXPERIMENT = """
name: e
data: {train: log, label: click, %s}
context: {user: category}
candidate: {ad: category, price: number}
model: {type: lr}
training: {epochs: 3, learning_rate: 0.02}
"""


def impressions(first, count):
    """Users are many, so a model can memorise their luck; only the ad says anything about a click."""
    random = np.random.default_rng(first)
    ad = random.integers(10, size=count)
    columns = {"time": START + first + np.arange(count), "user": random.integers(1500, size=count), "ad": ad}
    return pl.DataFrame(columns | {"price": random.random(count), "click": random.random(count) < 0.1 + ad / 15})


def first_version(folder, time):
    (folder / "log").mkdir()
    impressions(0, 6000).write_csv(folder / "log/1.csv")
    (folder / "e.yaml").write_text(EXPERIMENT % time)
    return folder, train(folder / "e.yaml", folder / "models").json


@pytest.fixture(scope="module")
def firsts(tmp_path_factory):
    return {time: first_version(tmp_path_factory.mktemp("first"), time) for time in ("time: time", "")}


@pytest.fixture
def timed(firsts, tmp_path):
    return shutil.copytree(firsts["time: time"][0], tmp_path / "own"), firsts["time: time"][1]


@pytest.fixture
def untimed(firsts, tmp_path):
    return shutil.copytree(firsts[""][0], tmp_path / "own"), firsts[""][1]


def again(folder, *options, **more):
    return train(folder / "e.yaml", folder / "models", *options, **more)


def parents(folder, version):
    metrics = Repository(folder / "models").manifest("e", version).metrics
    return metrics.warm_start, metrics.teacher


def test_a_warm_start_on_the_same_log_trains_from_scratch_and_the_gate_still_measures(timed):
    folder, first = timed

    second = again(folder, *WARM)

    assert "from scratch" in second.err and parents(folder, 2) == (None, None)
    assert second.json["valid"] == first["valid"] and "not compared" not in second.err
    blind = again(folder, "--set", "candidate={ad: {min_count: 100000}}", status=3)
    assert f"against {first['valid']['log_loss']:.5f} on 600 validation rows" in blind.json["reasons"][0]


def test_a_warm_start_validates_only_on_rows_newer_than_every_ancestor(timed):
    folder, _ = timed
    impressions(6000, 300).write_csv(folder / "log/2.csv")

    second = again(folder, *WARM)

    assert parents(folder, 2) == (1, None) and second.json["valid"]["rows"] == 300
    assert "train: 6,000 rows" in second.err
    # A version that is trained on an older log still holds what its parents learned.
    (folder / "log/2.csv").rename(folder / "later.csv")
    impressions(9000, 400).write_csv(folder / "valid.csv")
    again(folder, *WARM, "--set", "data.valid=valid.csv")
    assert parents(folder, 3) == (2, None)
    assert "from scratch" in again(folder, *WARM, "--set", "data.valid=later.csv").err


def test_a_parents_last_time_says_nothing_of_another_time_column(timed):
    folder, _ = timed
    impressions(0, 6000).with_columns(later=pl.col("time") + 86_400).write_csv(folder / "log/1.csv")
    assert "from scratch" in again(folder, *WARM, "--set", "data.time=later").err


def test_validation_rows_that_are_training_rows_too_hold_a_version(untimed):
    folder, _ = untimed
    impressions(0, 6000).tail(1000).write_csv(folder / "valid.csv")
    reasons = again(folder, "--set", "data.valid=valid.csv", status=3).json["reasons"]
    assert "100% of the rows of data.valid are in data.train too" in reasons[0]


def test_test_rows_that_a_parent_learned_are_not_reported(timed):
    folder, _ = timed
    impressions(6000, 2000).write_csv(folder / "log/2.csv")
    pl.concat([impressions(0, 6000).tail(500), impressions(8000, 200)]).write_csv(folder / "test.csv")
    assert again(folder, *WARM, "--set", "data.test=test.csv").json["test"]["rows"] == 200


def test_a_teacher_teaches_only_with_weights_to_which_the_validation_rows_are_new(timed):
    folder, first = timed
    taught = ["--set", "training.teacher=e@1", "--set", "training.teacher_share=1", "--force"]

    second = again(folder, *taught)

    assert "before it learned from its validation rows" in second.err and parents(folder, 2) == (None, 1)
    assert second.json["valid"]["auc"] == pytest.approx(first["valid"]["auc"], abs=0.015)
    impressions(0, 6000).head(5000).write_csv(folder / "log/1.csv")
    assert "from scratch, without it" in again(folder, *taught).err and parents(folder, 3) == (None, None)
    assert "would judge its student" in mistake(
        "compare", folder / "e.yaml", *taught[:2], "--repository", folder / "models", "--out", folder / "c.html"
    )


def test_without_times_a_grown_log_keeps_its_validation_rows_and_a_reordered_one_has_none(untimed):
    folder, _ = untimed
    impressions(6000, 3000).write_csv(folder / "log/2.csv")
    assert "new to" not in again(folder, *WARM).err and parents(folder, 2) == (1, None)

    impressions(9000, 3000).write_csv(folder / "log/0.csv")  # in front, so every other row's draw changes
    third = again(folder, *WARM)
    assert parents(folder, 3) == (2, None) and 250 < third.json["valid"]["rows"] < 350

    pl.read_csv(folder / "log/*.csv").sample(fraction=1, shuffle=True, seed=0).write_parquet(folder / "all.parquet")
    fourth = again(folder, *WARM, "--set", "data.train=all.parquet")
    assert "from scratch" in fourth.err and "not compared with the served version 3" in fourth.err


@pytest.mark.parametrize("values", [2**62, 200_000])
def test_a_sample_tells_learned_rows_from_chance_repeats_in_bounded_space(monkeypatch, values):
    monkeypatch.setattr(learned_rows, "_SAMPLE_SIZE", 4096)
    random = np.random.default_rng(0)
    learned, held_out, new = (
        mix_bits(random.integers(values, size=n).astype(np.uint64)) for n in (100_000, 20_000, 20_000)
    )
    sample = EMPTY_SAMPLE.plus(learned[:50_000]).plus(learned[50_000:])
    sample = RowSample(sample.hashes, sample.matches(held_out).mean())

    assert len(sample.hashes) == 4096 and sample.excludes(new) and sample.excludes(held_out)
    assert not sample.excludes(np.concatenate([new[:14_000], learned[:6000]]))
    assert not sample.excludes(new[:50]), "too few rows to tell count as learned"
