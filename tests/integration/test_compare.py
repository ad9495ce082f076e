"""`clickscore compare`, the pages, distillation, reduced precision and training on several processes."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from clickscore.registry.repository import Repository
from clickscore_training.compare import runner
from clickscore_training.evaluation.metrics import Outcomes, per_user_auc
from clickscore_training.export import quantize
from tests.support import shop
from tests.support.generator import closed_loop, wire
from tests.support.helpers import mistake, offline_scores, ok, train
from tests.support.processes import CLICKSCORE, Server, free_port
from tests.support.serving import close
from tests.support.small_models import write_pairs


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [
            value for name, value in attributes if name.endswith(("src", "href")) and not value.startswith("#")
        ]

    def handle_data(self, data):
        self.text += data


def test_compare_ranks_models_on_rows_that_are_encoded_once_and_publishes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepared = []
    monkeypatch.setattr(runner, "preprocess", lambda *given, own=runner.preprocess: prepared.append(1) or own(*given))

    shown = ok(
        "compare", write_pairs(tmp_path), "--models", "lr,fm,gbdt", "--seeds", 3, "--set", "training.epochs=3"
    ).out

    found = json.loads((tmp_path / "pairs-comparison.json").read_text())
    best, (lr,) = found["models"][0], [each for each in found["models"] if each["name"] == "lr"]
    assert len(found["models"]) == 3
    assert (found["best"], lr["name"], found["split"], len(prepared)) == (best["name"], "lr", "test", 1)
    assert best["auc"]["mean"] > 0.8 > 0.56 > lr["auc"]["mean"] and best["user_auc"]["mean"] > 0.8
    differences = np.subtract(lr["auc"]["by_seed"], best["auc"]["by_seed"])
    t = differences.mean() / differences.std(ddof=1) * np.sqrt(3)
    assert lr["p_value"] == pytest.approx(2 * stats.t.sf(abs(t), 2)) and best["p_value"] is None
    assert all(
        each["latency_ms"] > 0 and 0.9 < each["predicted_over_observed"]["mean"] < 1.1 for each in found["models"]
    )
    page = Page(tmp_path / "pairs-comparison.html")
    assert f"{lr['auc']['mean']:.4f} ±" in shown and f"{lr['auc']['mean']:.4f} ±" in page.text
    assert "svg" in page.tags and not page.links and not (tmp_path / "models").exists()


def test_a_grid_tries_every_combination(tmp_path):
    options = ["--grid", "model.cin=[2],[]", "--grid", "training.epochs=1", "--seeds", 1, "--out", tmp_path / "g.html"]
    found = ok("compare", write_pairs(tmp_path, rows=500), *options, "--json").json
    assert {each["name"]: each["settings"]["model"]["cin"] for each in found["models"]} == {
        "xdeepfm cin=[2] epochs=1": [2],
        "xdeepfm cin=[] epochs=1": [],
    }
    assert "did you mean 'fm'" in mistake("compare", tmp_path / "pairs.yaml", "--models", "lr,fmm")
    assert "cannot be served" in mistake("train", tmp_path / "pairs.yaml", "--set", "model=gbdt")


def test_per_user_auc_is_the_weighted_mean_of_each_users_own():
    random = np.random.default_rng(0)
    users, logits = random.integers(1, 40, 400).astype(np.uint64), random.integers(5, size=400).astype(float)
    clicks, weights = random.random(400) < 0.2, random.random(400)
    own = [users == user for user in set(users) if len(set(clicks[users == user])) == 2]
    each = [roc_auc_score(clicks[rows], logits[rows], sample_weight=weights[rows]) for rows in own]
    expected = np.average(each, weights=[weights[rows].sum() for rows in own])
    assert per_user_auc(Outcomes(clicks, weights), logits, users) == pytest.approx(expected)


def test_a_student_learns_from_its_teacher_what_its_labels_do_not_show_and_names_stay_text(tmp_path):
    config, repository, name = write_pairs(tmp_path), tmp_path / "models", "<script>$x^$</script>"
    train(config, repository, "--set", "name=teacher")
    for split in ("train", "valid", "test"):
        rows = pl.read_csv(tmp_path / f"{split}.csv").with_columns(pl.col("a").alias(name))
        noise = pl.Series("click", np.random.default_rng(1).random(len(rows)) < 0.45)
        (rows.with_columns(noise) if split == "train" else rows).write_csv(tmp_path / f"{split}.csv")
    student = ["--set", "model=fm", "--set", f"context={{'{name}': category}}", "--force"]

    assert train(config, repository, *student, "--set", "training.teacher=teacher@1").json["test"]["auc"] > 0.8

    page = Page(repository / "pairs/1/report.html")
    assert name in page.text and "script" not in page.tags and page.tags.count("svg") == 2 and not page.links
    assert "no model 'nobody'" in mistake(
        "train", config, "--repository", repository, "--set", "training.teacher=nobody"
    )


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_reduced_precision_is_checked_and_no_score_depends_on_its_batch(tmp_path, running, precision):
    config = write_pairs(tmp_path, model="{type: dnn, mlp: [128, 128]}", more=f"serving: {{precision: {precision}}}")
    result, repository = train(config, tmp_path / "models").json, tmp_path / "models"
    manifest = Repository(repository).manifest("pairs", 1)
    assert {f"rows_{precision}", f"slate_{precision}"} < manifest.graphs.keys()
    assert 0 < manifest.metrics.reduced.largest_logit_error < 0.1

    scores, rows = offline_scores("pairs", tmp_path / "test.csv", repository), pl.read_csv(tmp_path / "test.csv")
    assert roc_auc_score(rows["click"], scores) == pytest.approx(result["test"]["auc"], abs=0.005)
    server, own = running(Server(repository, "--timeout-ms", 20_000)), (rows["a"] == 1).to_numpy()
    candidates = rows.filter(own).select("b", "only").to_dicts()
    for count in (1, len(candidates)):
        reply = server.predict({"model": "pairs", "context": {"a": 1}, "candidates": candidates[:count]})
        np.testing.assert_allclose(reply["scores"], scores[own][:count], atol=2e-3)


def test_a_precision_that_fails_its_check_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "MAX_CLICKS_CHANGED", 0)
    config = write_pairs(tmp_path, rows=500, model="{type: dnn, mlp: [128, 128]}", more="serving: {precision: int8}")
    assert "stays float32" in train(config, tmp_path / "models", "--force").err
    assert not list((tmp_path / "models").glob("**/*int8*"))


def test_padded_batches_join_whole_requests_and_give_the_same_scores(serve, expected):
    server = serve("--padded")
    sizes = [1, 17, 40, 129, 2049, 5000]
    bodies = [shop.request([ad % shop.ADS for ad in range(size)], user=user) for user, size in enumerate(sizes)]
    load = closed_loop(server.port, list(map(wire, bodies[:4] * 8 + bodies[4:])), seconds=1, connections=34)
    assert load.statuses().keys() == {200}
    for exchange in load.exchanges:
        user = exchange.request % 4 if exchange.request < 32 else exchange.request - 28
        close(json.loads(exchange.body)["scores"], expected[1][user, bodies[user]["candidates"]])
    assert server.metric("batch_size_count", graph="slate") == 0
    assert server.metric("batch_size_count", graph="rows") < len(load.exchanges)
    long = server.predict(shop.request([{"ad_id": 1, "ad.tags": ["1"] * 70}, 2]))
    close(long["scores"][1], expected[1][7, 2])


@pytest.mark.parametrize("sparse", [False, True])
def test_two_processes_publish_one_bundle_as_accurate_as_one(tmp_path, sparse):
    config = write_pairs(tmp_path, more=f"training: {{epochs: 4, sparse: {sparse}}}")
    alone = train(config, tmp_path / "alone").json
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port()), "--no-python"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *CLICKSCORE, "train", config, "--json"]

    done = subprocess.run(
        [*command, "--repository", tmp_path / "both"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )

    assert done.returncode == 0, done.stderr[-3000:]
    assert Repository(tmp_path / "both").versions("pairs") == [1] and done.stderr.count("epoch 1:") == 1
    assert json.loads(done.stdout)["test"]["log_loss"] == pytest.approx(alone["test"]["log_loss"], abs=0.005)
