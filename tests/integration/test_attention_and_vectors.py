"""A model with attention and vectors, from its files to every way of scoring it."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import clickscore
from clickscore.bundle.bundle import Bundle
from clickscore.errors import InputError
from clickscore.runtime.session import RuntimeOptions
from clickscore_service.inference.tower_cache import TowerCache
from clickscore_training.config import TrainingConfig, read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.data.train_set import TrainSet
from clickscore_training.trainer.feature_dropout import FeatureDropout
from tests.support.helpers import mistake, ok
from tests.support.processes import Redis, Server
from tests.support.serving import refused

pytestmark = pytest.mark.xdist_group("attention and vectors")

SIZE, OLD_ADS, ADS = 24, 200, 260
EXPERIMENT = """
name: both
data: {train: train.parquet, test: test.parquet, label: click}
entities: {ad: {key: ad_id, table: ads.parquet}}
context:
  clicked: {type: list, shares: ad_id}
  topics: {type: list, shares: ad.topic, max_length: 6}
  taste: {type: vector, size: 3}
candidate:
  ad.title: {type: vector, size: 24}
  ad_id: category
  ad.topic: category
  interest: {type: attention, over: [clicked, topics], query: [ad_id, ad.topic]}
model: {type: dnn, dim: 8, mlp: [128, 128]}
training: {epochs: 3, batch_size: 128}
serving: {precision: float16}
"""
TITLES = (5000 + 300 * np.random.default_rng(0).normal(size=(ADS, SIZE))).astype(np.float32)


def write_log(path, num_rows, ads, seed):
    """Clicks rise with the title's first number, and when the ad is in the history. Every tenth ad has no title."""
    random = np.random.default_rng(seed)
    rows = []
    for ad in random.integers(*ads, size=num_rows).tolist():
        clicked = random.integers(OLD_ADS, size=random.integers(30)).tolist()
        if clicked and random.random() < 0.3:
            clicked[random.integers(len(clicked))] = ad
        chance = 0.05 + 0.45 * (ad in clicked) + 0.4 * (ad % 10 and TITLES[ad, 0] > 5000)
        topics = [None if random.random() < 0.1 else each % 7 for each in clicked]
        taste = None if random.random() < 0.1 else (1e-6 * random.normal(size=3)).tolist()
        rows.append((ad, clicked, topics, taste, bool(random.random() < chance)))
    pl.DataFrame(rows, ["ad_id", "clicked", "topics", "taste", "click"], orient="row").write_parquet(path)


def ads_table(titles):
    return pl.DataFrame({"ad_id": range(len(titles)), "topic": np.arange(len(titles)) % 7, "title": titles})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    titles = [title.tolist() if ad % 10 else None for ad, title in enumerate(TITLES)]
    ads_table(pl.Series(titles, dtype=pl.Array(pl.Float32, SIZE))).write_parquet(folder / "ads.parquet")
    write_log(folder / "train.parquet", 12_000, (0, OLD_ADS), 1)
    write_log(folder / "test.parquet", 1500, (OLD_ADS, ADS), 2)
    write_log(folder / "mixed.parquet", 60, (0, ADS), 3)
    (folder / "both.yaml").write_text(EXPERIMENT)
    assert not clickscore.train(folder / "both.yaml", repository=folder / "models").held
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return clickscore.load("both", repository=folder / "models")


@pytest.fixture(scope="module")
def service(folder):
    with Redis(folder / "redis") as redis:
        ok("features", "load", "ad", folder / "ads.parquet", "--key", "ad_id", "--redis", redis.url)
        with Server(folder / "models", "--redis", redis.url, "--timeout-ms", 20_000) as server:
            yield redis, server


def offline(model, folder, context, ads, table="ads.parquet"):
    rows = pd.DataFrame([context | {"ad_id": ad} for ad in ads], dtype=object)
    return model.score(rows, {"ad": folder / table if isinstance(table, str) else table})


def close(scores, expected):
    np.testing.assert_allclose(scores, expected, atol=1e-5, rtol=0)


CONTEXT = {"clicked": [3, None, 7, 11], "topics": [3, 0, None, 4], "taste": [1e-6, 0, -2e-6]}


def test_attention_finds_the_ad_in_the_history_and_a_vector_ranks_new_ads(folder, model):
    scores = [offline(model, folder, CONTEXT | {"clicked": [first, *range(50, 70)]}, [20])[0] for first in (20, 21)]
    assert scores[0] > 2 * scores[1]
    assert model.manifest.metrics.test.auc > 0.65
    assert model.manifest.coverage["ad.title"].missing == pytest.approx(0.1, abs=0.03)


def test_a_row_scores_the_same_alone_in_a_file_and_served(folder, model, service):
    rows = pl.read_parquet(folder / "mixed.parquet").drop("click")
    scores = model.score(rows, {"ad": folder / "ads.parquet"})
    for row, score in zip(rows.to_dicts(), scores, strict=True):
        ad = row.pop("ad_id")
        for others in ([], range(0, ADS, 9)):  # on the rows graph, and on the slate graph
            reply = service[1].predict({"model": "both", "context": row, "candidates": [ad, *others]})
            close(reply["scores"][0], score)
    assert service[1].metric("feature_values_total", feature="ad.title", state="missing") > 0


def test_a_large_request_mixes_stored_and_inline_vectors(folder, model, service):
    ads = [index % ADS for index in range(1500)]
    inline = [{"ad_id": ad, "ad.title": TITLES[ad].tolist()} if ad % 10 == 3 else ad for ad in ads]
    reply = service[1].predict({"model": "both", "context": CONTEXT, "candidates": inline})
    close(reply["scores"], offline(model, folder, CONTEXT, ads))


def test_padded_batches_and_float16_give_pytorchs_logits(folder):
    bundle = Bundle(folder / "models/both/1", RuntimeOptions(padded=True))  # which checks its golden requests
    assert "rows_float16" in bundle.manifest.graphs
    plain = Bundle(folder / "models/both/1", RuntimeOptions())
    contexts = pl.read_parquet(folder / "mixed.parquet").to_dicts()
    ads = [{"ad_id": 3, "ad.topic": 3, "ad.title": title.tolist()} for title in TITLES[: len(contexts)]]
    inputs = plain.encoder.encode_rows(contexts, "context") | plain.encoder.encode_rows(ads, "candidate")
    close(bundle.rows_session.logits(inputs), plain.rows_session.logits(inputs))


def test_the_tower_cache_tells_ads_apart_by_their_vectors():
    class Tower:
        @staticmethod
        def outputs(inputs):
            return {"tower": inputs["candidate_vector_0"].copy()}

    vectors = np.array([[1, 1], [-1, -1], [1, -1], [1, 1.0000001]], np.float32)
    ads = {"candidate": np.ones((4, 1), np.int32), "candidate_vector_0": vectors}
    cache = TowerCache(Tower, ads, 10**6, seconds_saved=1)
    assert all((cache.get(ads)["tower"] == vectors).all() for _ in range(2))


TEXTS = {
    "json": lambda title: json.dumps(title.tolist()),
    "numpy": str,
    "numpy repr": repr,
    "spaces": lambda title: " ".join(map(str, title)),
    "bars": lambda title: "|".join(map(str, title)),
    "postgres": lambda title: "{" + ",".join(map(str, title)) + "}",
}


def test_a_vector_scores_the_same_from_every_format(folder, model, tmp_path):
    titles = TITLES[1:5]
    tables = [ads_table(pl.Series(titles).cast(dtype)) for dtype in (pl.List(pl.Float64), pl.Array(pl.Float32, SIZE))]
    tables.append(pd.DataFrame({"ad_id": range(4), "topic": range(4), "title": list(titles)}))
    tables[0].write_ndjson(tmp_path / "ads.jsonl")
    for name, as_text in TEXTS.items():
        ads_table(list(map(as_text, titles))).write_csv(tmp_path / f"{name}.csv")
    tables += map(str, tmp_path.iterdir())
    first, *others = (offline(model, folder, CONTEXT, range(4), table) for table in tables)
    close(others, [first] * (3 + len(TEXTS)))
    assert len(set(first)) == 4


@pytest.mark.parametrize(
    ("title", "words"),
    [([1.0] * 23, "24 numbers, got 23"), ([1.0] * 23 + [1e39], "index 23"), ([None] + [1.0] * 23, "index 0")],
)
def test_a_bad_vector_is_an_error_in_a_file_or_a_request_and_invalid_in_a_record(
    folder, model, service, tmp_path, title, words
):
    (redis, server), key = service, words.replace(" ", "")
    ads_table([[1.0] * SIZE, title]).write_parquet(tmp_path / "ads.parquet")
    with pytest.raises(InputError, match=f"row 2, column 'title'.*{words}"):
        offline(model, folder, CONTEXT, [0], str(tmp_path / "ads.parquet"))
    body = {"model": "both", "context": CONTEXT}
    refused(server.post(body | {"candidates": [1, {"ad_id": 2, "ad.title": title}]}), 422, "candidates[1]", words)
    redis.client.set(f"features:ad:{key}", json.dumps({"topic": 1, "title": title}))
    reply = server.predict(body | {"candidates": [key, {"ad_id": "new", "ad.topic": 1, "ad.title": None}]})
    assert reply["invalid"] == {"ad": [key]}
    close(*reply["scores"])


def test_the_v2_protocol_takes_vectors_as_float_tensors(folder, model, service):
    http, titles = service[1].http, np.stack([TITLES[3], np.full(SIZE, np.nan, np.float32)])
    assert {"name": "taste", "datatype": "FP32", "shape": [1, 3]} in http.get("/v2/models/both").json()["inputs"]
    inputs = [
        {"name": name, "datatype": "FP64", "shape": [len(values)], "data": values}
        for name, values in (CONTEXT | {"ad_id": [3, 10]}).items()
    ]
    size = {"binary_data_size": titles.nbytes}
    inputs.append({"name": "ad.title", "datatype": "FP32", "shape": [2, SIZE], "parameters": size})
    head = json.dumps({"inputs": inputs}).encode()
    content = head + titles.tobytes()
    reply = http.post(
        "/v2/models/both/infer", content=content, headers={"Inference-Header-Content-Length": f"{len(head)}"}
    )
    close(reply.json()["outputs"][0]["data"], offline(model, folder, CONTEXT, [3, 10]))


def test_the_example_works_and_the_bundle_holds_no_real_vector(folder, service):
    examples = service[1].http.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    assert service[1].predict(examples["content"]["application/json"]["examples"]["both"]["value"])["scores"]
    golden = json.loads((folder / "models/both/1/golden.json").read_text())
    stored = np.array([ad["ad.title"] for request in golden for ad in request["candidates"]])
    assert np.abs(stored[:, None] - TITLES).max(axis=2).min() > 100


def test_explain_shows_each_vectors_state(folder, tmp_path):
    body = {"model": "both", "context": CONTEXT | {"clicked": [None, 3]}, "candidates": [3, 10]}
    (tmp_path / "request.json").write_text(json.dumps(body))
    options = "--repository", folder / "models", "--table", f"ad={folder / 'ads.parquet'}"
    lines = [line.split() for line in ok("explain", tmp_path / "request.json", *options).out.splitlines()]
    assert [line[2] for line in lines if line[:1] in (["clicked"], ["ad.title"])] == ["known", "known", "missing"]
    assert any(line[-2:] == ["(24", "numbers)"] for line in lines)


@pytest.fixture(scope="module")
def dataset(folder):
    experiment = read_experiment(folder / "both.yaml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clickscore.tables.formats.base.CHUNK_ROWS", 3000)
        return preprocess(experiment, ClickLog(experiment, folder), folder / "work", {})


def test_a_tables_vectors_are_stored_once_however_many_chunks_use_them(folder, dataset):
    assert (folder / "work/train/candidate_vector_0").stat().st_size <= OLD_ADS * SIZE * 4
    assert not list((folder / "work/spill").iterdir())


def test_feature_dropout_hides_a_vector_as_serving_would(dataset):
    encoder = dataset.encoder
    rows = TrainSet(encoder, [dataset.shards["train"]], TrainingConfig(), np.zeros(encoder.num_embeddings, bool))
    inputs, _ = FeatureDropout(rows, 0.25).apply(rows.inputs(np.arange(500)), np.random.default_rng(0))
    is_missing = inputs["candidate"][:, 0] == encoder.fields["ad.title"].missing
    assert is_missing.mean() > 0.2 and (inputs["candidate_vector_0"].any(axis=1) != is_missing).all()


@pytest.mark.parametrize("form", ["parquet", "numpy", "bars", "quantized"])
def test_init_recognises_a_vector_and_its_size(folder, tmp_path, form):
    titles = {"parquet": TITLES, "quantized": [str(list(map(int, title // 10 - 500))) for title in TITLES]}
    table = ads_table(titles[form] if form in titles else list(map(TEXTS[form], TITLES)))
    (table.write_parquet if form == "parquet" else table.write_csv)(tmp_path / "ads")
    pl.read_parquet(folder / "test.parquet", columns=["ad_id", "click"]).write_csv(tmp_path / "log.csv")
    options = "--label", "click", "--table", f"ad={tmp_path / 'ads'}", "--out", tmp_path / "new.yaml"
    ok("init", tmp_path / "log.csv", *options)
    assert "\n  ad.title: {type: vector, size: 24}\n" in (tmp_path / "new.yaml").read_text()


def test_a_vector_declared_as_a_list_is_pointed_to_its_type(folder, tmp_path):
    (folder / "list.yaml").write_text(EXPERIMENT.replace("{type: vector, size: 24}", "list"))
    assert "type: vector" in mistake("train", folder / "list.yaml", "--repository", tmp_path)
