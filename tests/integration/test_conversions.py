"""A model with conversions, from a synthetic log with late conversions to every way of scoring it."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from tritonclient import http

import clickscore
from clickscore.bundle.bundle import Bundle
from clickscore.errors import BundleError
from clickscore.runtime.session import RuntimeOptions
from clickscore_training import pipeline
from tests.support.helpers import copy_version, mistake, ok
from tests.support.late_conversions import DAY, EXPERIMENT, START, as_logged, impressions, predicted_over_true
from tests.support.processes import Server, eventually

pytestmark = pytest.mark.xdist_group("conversions")

WORLD = {"seed": 0, "users": 20, "ads": 24, "click_logit": -1.0, "conversion_logit": -1.0}
ROWS = impressions(60_000, 24, **WORLD)
LATER = impressions(3000, 1, first_day=24, **WORLD)
SAMPLED = {"data.negative_rate": 0.3, "training.negative_rate": 0.7, "training.batch_size": 512}
# Just large enough for towers and for float16.
MODEL = {"type": "wide_deep", "dim": 96, "mlp": [128]}
SETTINGS = SAMPLED | {"model": MODEL, "training.epochs": 2, "training.learning_rate": 0.003}
CONTEXT = {"user_id": 3, "segment": 3}


def log_until(day):
    return as_logged(ROWS.filter(pl.col("time") < START + day * DAY), negative_rate=0.3)


def write(folder, log):
    log.write_parquet(folder / "log.parquet")
    (folder / "ads.yaml").write_text(EXPERIMENT)
    return folder / "ads.yaml"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversions")
    settings = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    config = write(folder, log_until(21))
    printed = ok("train", config, "--repository", folder / "models", *settings, "--set=serving.precision=float16").out
    assert "conversions: " in printed and "mature clicks, AUC 0." in printed
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return clickscore.load("ads", repository=folder / "models")


@pytest.fixture(scope="module")
def server(folder):
    repository = shutil.copytree(folder / "models", folder / "served")
    copy_version(repository / "ads/1", repository, 2, "ads")
    ok("models", "shadow", "ads", 2, "--repository", repository)
    with Server(repository, "--timeout-ms", 20_000, "--workers", 1) as server:
        yield server


@pytest.fixture
def retrain(folder, tmp_path, monkeypatch):
    """Trains against the served version, up to the export. Returns what would have gone into the bundle."""

    class NotExported(Exception):
        pass

    def stop(model, *_, **bundle):
        raise NotExported(bundle | {"model": model})

    def run(log, **settings):
        settings = SETTINGS | {"training.epochs": 1, "training.refit": False} | settings
        with pytest.raises(NotExported) as stopped:
            clickscore.train(write(tmp_path, log), settings, repository=folder / "models")
        return stopped.value.args[0]

    monkeypatch.setattr(pipeline, "write_bundle", stop)
    return run


def ads(count):
    return [{"ad_id": index % 30, "topic": index % 30 % 8} for index in range(count)]


def offline(model, candidates):
    return model.score_frame(pl.DataFrame([CONTEXT | ad for ad in candidates]))


def close(values, expected):
    np.testing.assert_allclose(values, expected, atol=1e-5, rtol=0)


def test_conversions_are_calibrated_although_they_are_late_and_non_clicks_are_sampled(model):
    scores = model.score_frame(LATER)
    assert predicted_over_true(LATER, scores["conversion"]) == pytest.approx(1, abs=0.05)
    assert np.corrcoef(scores["conversion"], LATER["true_conversion"])[0, 1] > 0.85
    assert scores["score"].sum() / LATER["true_click"].sum() == pytest.approx(1, abs=0.05)
    assert (model.score(LATER) == scores["score"].to_numpy()).all()


def test_mature_clicks_are_held_out_although_every_validation_row_is_too_young(folder, model):
    log, metrics = log_until(21), model.manifest.metrics
    mature = log.filter(pl.col("click") == 1, pl.col("time") <= log["time"].max() - 7 * DAY)
    held_out = mature.tail(round(len(mature) / 10))
    assert metrics.valid.conversion.clicks == len(held_out)
    assert metrics.valid.conversion.conversions == held_out["bought"].sum()
    assert metrics.conversion_rate.mean == pytest.approx(mature.head(-len(held_out))["bought"].fill_null(0).mean())
    assert "Calibration of conversions" in (folder / "models/ads/1/report.html").read_text()


def test_score_writes_a_conversion_column(folder, model, tmp_path):
    LATER.with_columns(conversion=0).write_csv(tmp_path / "rows.csv")
    command = ["score", "ads", tmp_path / "rows.csv", "--out", tmp_path / "out.csv", "--repository", folder / "models"]
    ok(*command, "--keep", "ad_id")
    written = pl.read_csv(tmp_path / "out.csv")
    assert written.columns == ["ad_id", "score", "conversion"]
    close(written.drop("ad_id"), model.score_frame(LATER))
    assert "its own column" in mistake(*command, "--keep", "conversion")


@pytest.mark.parametrize("count", [1, 30, 1500])  # on the rows graph, on the slate graph, and in slices
def test_predict_returns_the_conversions_that_score_gives(model, server, count):
    reply = server.predict({"model": "ads", "context": CONTEXT, "candidates": ads(count)})
    close(np.transpose([reply["scores"], reply["conversions"]]), offline(model, ads(count)))


def test_the_server_describes_and_counts_conversions(server):
    assert server.predict({"model": "ads", "context": CONTEXT, "candidates": []})["conversions"] == []
    detail = server.http.get("/models/ads").json()
    assert detail["outputs"] == ["scores", "conversions"] and detail["metrics"]["valid"]["conversion"]["auc"] > 0.6
    server.wait_for("ads", 2, "shadow")
    eventually(lambda: server.predict(detail["example"]) and server.metric("shadow_conversion_difference_count"))
    assert server.metric("conversion_scores_total", le="+Inf") == server.metric("scores_total", le="+Inf") > 0
    assert 0 < server.metric("training_conversion_rate") < 1


def test_the_inference_protocol_has_a_second_output(model, server):
    client, expected = http.InferenceServerClient(f"127.0.0.1:{server.port}"), offline(model, ads(5))
    columns = {name: [value] for name, value in CONTEXT.items()} | pl.DataFrame(ads(5)).to_dict(as_series=False)
    inputs = [
        http.InferInput(name, [len(values)], "INT64").set_data_from_numpy(np.array(values))
        for name, values in columns.items()
    ]
    assert [output["name"] for output in client.get_model_metadata("ads")["outputs"]] == ["scores", "conversions"]
    mixed = [http.InferRequestedOutput("conversions"), http.InferRequestedOutput("scores", binary_data=False)]
    for outputs in (None, mixed):
        result = client.infer("ads", inputs, outputs=outputs)
        close(np.transpose([result.as_numpy("scores"), result.as_numpy("conversions")]), expected)
    assert client.infer("ads", inputs, outputs=mixed[:1]).as_numpy("scores") is None


def test_explain_shows_the_conversion(folder, model, tmp_path):
    (tmp_path / "request.json").write_text(json.dumps({"context": CONTEXT, "candidates": ads(2)}))
    command = ["explain", tmp_path / "request.json", "--repository", folder / "models"]
    candidates = ok(*command, "--json").json["candidates"]
    close([candidate["conversion"] for candidate in candidates], offline(model, ads(2))["conversion"])
    assert ", conversion 0." in ok(*command).out


@pytest.mark.parametrize("padded", [False, True])
def test_every_graph_is_verified_on_both_outputs(folder, padded):
    bundle = Bundle(folder / "models/ads/1", RuntimeOptions(padded=padded))
    assert {"head", "rows_float16"} <= bundle.manifest.graphs.keys()
    assert abs(bundle.manifest.metrics.reduced.conversions_changed) < 0.01
    golden = bundle.golden[0]
    wrong = golden.model_copy(update={"conversion_logits": [logit + 0.001 for logit in golden.conversion_logits]})
    with pytest.raises(BundleError, match="conversion_logits differ"):
        bundle.check([wrong])


def test_a_warm_start_validates_on_conversions_that_matured_since(retrain):
    log = log_until(22)
    bundle = retrain(log, **{"training.warm_start": True, "training.sparse": True, "training.learning_rate": 0.001})
    since = pl.col("time").is_between(log_until(21)["time"].max() - 7 * DAY + 1, log["time"].max() - 7 * DAY)
    assert bundle["metrics"].warm_start == 1 and not bundle["held"]
    assert bundle["metrics"].valid.conversion.clicks == log.filter(since)["click"].sum()


def test_a_teacher_teaches_conversions(retrain):
    log = log_until(24)
    shuffled = log.with_columns(pl.col("bought").shuffle(0).over("click"))
    cut = pl.col("time") < START + 14 * DAY
    log = pl.concat([shuffled.filter(cut), log.filter(~cut)])  # so that the labels teach next to nothing
    bundle = retrain(log, model="lr", **{"training.teacher": "ads", "training.teacher_share": 1})
    assert bundle["metrics"].teacher == 1 and bundle["metrics"].valid.conversion.auc > 0.62


def test_a_version_that_drops_conversions_is_held(retrain):
    bundle = retrain(
        log_until(24), **{"data.conversion": None, "data.conversion_delay": None, "training.warm_start": True}
    )
    assert bundle["metrics"].warm_start == 1 and bundle["model"].conversion is None
    assert bundle["held"] == ["it has no conversions, which the served version 1 returns; set data.conversion"]


@pytest.mark.parametrize(
    ("bought", "reasons"),
    [
        (pl.when(pl.col("time") < START + 15 * DAY).then("bought"), ["its conversion output cannot be checked"]),
        (
            pl.when((pl.col("time") < START + 15 * DAY) | (pl.col("time") % 3 == 0)).then("bought"),
            ["its conversion output is miscalibrated", "the log's conversion rate jumped"],
        ),
        (
            pl.when(pl.col("time") < START + 15 * DAY)
            .then(pl.col("bought").is_null() * pl.col("click"))
            .otherwise("bought"),
            ["its conversion output is worse than a constant", "its conversion output is worse than the served"],
        ),
    ],
    ids=["stopped", "mostly lost", "inverted"],
)
def test_a_broken_conversion_feed_is_held(retrain, bought, reasons):
    held = retrain(log_until(24).with_columns(bought=bought), model="lr")["held"]
    assert all(any(line.startswith(reason) for line in held) for reason in reasons), held


def test_a_feature_that_counts_the_logs_conversions_is_held(retrain):
    log = log_until(24).with_columns(visitor=pl.col("time") % 1500)
    mature = pl.col("time") <= pl.col("time").max() - 7 * DAY
    log = log.with_columns(orders=pl.col("bought").filter(mature).sum().over("visitor"))
    held = retrain(log, model="lr", context={"visitor": "category", "orders": "number"})["held"]
    assert any(line.startswith("'orders' was computed from this log's conversions") for line in held), held


def test_a_log_with_no_mature_conversions_is_refused(tmp_path):
    error = mistake("train", write(tmp_path, log_until(6)), "--repository", tmp_path / "models")
    assert "0 conversions in the 0 training clicks that are older than conversion_delay 7d" in error


def test_init_proposes_the_conversion_in_a_comment(tmp_path):
    log_until(3).write_csv(tmp_path / "log.csv")
    ok("init", tmp_path / "log.csv", "--label", "click", "--out", tmp_path / "ads.yaml")
    text = (tmp_path / "ads.yaml").read_text()
    assert "\n  # conversion: bought  #" in text and "\n  # conversion_delay: " in text
