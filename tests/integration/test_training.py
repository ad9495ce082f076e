"""`clickscore train`, from files to a published bundle."""

import json
import os
import pty
import socket
import subprocess

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss, roc_auc_score

from clickscore.registry.repository import Repository
from clickscore.tables.formats import delimited
from clickscore.values.hashing import value_hash
from clickscore_training.config import read_experiment
from clickscore_training.export import graphs
from clickscore_training.export.restore import restore
from clickscore_training.trainer import loop
from tests.support import definitions, shop
from tests.support.helpers import mistake, offline_scores, run, train
from tests.support.processes import CLICKSCORE, ROOT, clickscore
from tests.support.small_models import write_pairs


def parameters(repository, version=1, name="shop"):
    return load_file(repository / name / str(version) / "parameters.safetensors")


@pytest.mark.parametrize("model", ["xdeepfm", "fgcnn"])
def test_defaults_learn_an_interaction_and_the_reported_figures_are_the_bundles(tmp_path, model):
    config, repository = write_pairs(tmp_path, model=f"{{type: {model}}}"), tmp_path / "models"

    result = train(config, repository).json

    assert (result["version"], result["held"]) == (1, False) and result["rows_per_second"] > 0
    for split in ("valid", "test"):
        scores = offline_scores("pairs", tmp_path / f"{split}.csv", repository)
        clicks = pl.read_csv(tmp_path / f"{split}.csv")["click"]
        assert result[split]["auc"] == pytest.approx(roc_auc_score(clicks, scores), abs=2e-3)
        assert result[split]["log_loss"] == pytest.approx(log_loss(clicks, scores), abs=1e-5)
        assert result[split]["auc"] > 0.8
    restored = restore(Repository(repository), "pairs", 1)
    epochs = [epoch["log_loss"] for epoch in restored.manifest.metrics.epochs]
    assert result["valid"]["log_loss"] == pytest.approx(min(epochs))
    assert restored.encoder.fields["only"].hashes.tolist() == [value_hash("train")]

    ids = {
        "context": np.array([[3], [4], [5]], np.int32),
        "candidate": np.array([[11, 17], [12, 18], [9, 19]], np.int32),
    }
    logit, probability = onnxruntime.InferenceSession(repository / "pairs/1/model.onnx").run(
        ["logit", "probability"], ids
    )
    plain = definitions.Plain(restored.model, context_fields=1)(torch.from_numpy(np.hstack(list(ids.values()))))
    np.testing.assert_allclose(logit, plain.detach(), atol=1e-4)
    np.testing.assert_allclose(probability, plain.detach().sigmoid(), atol=1e-4)


def test_a_seed_gives_the_same_model_in_another_process_from_files_saved_another_way(trained, tmp_path):
    config = shop.write(tmp_path, data={"train": "log/"})
    (tmp_path / "log").mkdir()
    log = shop.tables()["log"].cast({"ad_id": pl.Float64, "click": pl.Boolean})
    log[:1000].write_parquet(tmp_path / "log/0.parquet")
    log[1000:2000].write_ndjson(tmp_path / "log/1.jsonl")
    log[2000:].rename(str.upper).write_csv(
        tmp_path / "log/2.csv", separator=";", include_bom=True, line_terminator="\r\n"
    )

    done = clickscore("train", config, "--repository", tmp_path / "models")

    torch.testing.assert_close(parameters(tmp_path / "models"), parameters(trained / "models"), atol=0, rtol=0)
    assert "join ad: matched 2,700 of 2,700 rows" in done.stderr and "\x1b" not in done.stderr
    assert "published shop version 1" in done.stdout


def test_small_chunks_and_an_interruption_change_nothing_and_no_socket_is_opened(trained, tmp_path, monkeypatch):
    config, steps, step = shop.write(tmp_path), [], loop.Optimizer.step

    def interrupted(optimizer):
        steps.append(None)
        if len(steps) == 60:
            raise KeyboardInterrupt
        step(optimizer)

    monkeypatch.setattr(delimited, "BLOCK_BYTES", 9000)
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Optimizer, "step", interrupted)
    monkeypatch.setattr(socket, "socket", None)
    options = ["--repository", tmp_path / "models", "--work", tmp_path / "work"]

    assert run("train", config, *options).status == 130
    assert not (tmp_path / "models").exists()
    assert "resuming from the checkpoint after epoch 1" in run("train", config, *options).err

    torch.testing.assert_close(parameters(tmp_path / "models"), parameters(trained / "models"), atol=0, rtol=0)
    assert not list((tmp_path / "work").iterdir())


def test_every_weight_and_the_embeddings_of_unseen_and_missing_are_learned(trained):
    restored = restore(Repository(trained / "models"), "shop", 1)
    torch.manual_seed(0)
    fresh = type(restored.model)(restored.experiment.model, restored.encoder).state_dict()
    assert not [name for name, weight in restored.model.state_dict().items() if torch.equal(weight, fresh[name])]
    first_order = restored.model.body.first_order.weight
    assert first_order[0] == 0 and not restored.model.body.deep.fields.weight[0].any()
    for name in [*restored.encoder.schema.context, *restored.encoder.schema.candidate]:
        field = restored.encoder.fields[name]
        assert first_order[field.missing] != 0 and (field.feature.type == "number" or first_order[field.unseen] != 0)


def test_a_bundle_holds_no_pickle_no_user_and_no_path(trained, bundles):
    manifest = json.loads((bundles[1] / "manifest.json").read_text())
    assert {file.name for file in bundles[1].iterdir()} == {"manifest.json", *manifest["files"]}
    assert {file.suffix for file in bundles[1].iterdir()} == {".json", ".html", ".onnx", ".bin", ".npy", ".safetensors"}
    assert manifest["format_version"] == 2 and manifest["config"]["training"]["seed"] == 0
    assert {each["context"]["user_id"] for each in json.loads((bundles[1] / "golden.json").read_text())} == {"example"}
    for file in bundles[1].iterdir():
        assert not any(str(path).encode() in file.read_bytes() for path in (trained, ROOT)), file


def test_a_bundle_whose_graph_disagrees_with_pytorch_is_not_published(tmp_path, monkeypatch):
    def trace_wrongly(served, *arguments, trace=graphs.trace, **options):
        served.intercept += 0.001
        return trace(served, *arguments, **options)

    monkeypatch.setattr(graphs, "trace", trace_wrongly)
    line = mistake("train", write_pairs(tmp_path, rows=300), "--repository", tmp_path / "models")
    assert "nothing was published" in line and not (tmp_path / "models").exists()


def test_rare_clicks_batch_norm_no_context_and_a_file_without_a_header(tmp_path):
    random = np.random.default_rng(0)
    rows = pl.DataFrame({"y": np.where(np.arange(4097) % 1000 == 1, 1, -1), "n": random.normal(size=4097), "c": "x"})
    rows.write_csv(tmp_path / "log.tsv", separator="\t", include_header=False)
    rows.drop("y").write_csv(tmp_path / "unlabelled.tsv", separator="\t", include_header=False)
    (tmp_path / "e.yaml").write_text(
        "name: rare\ndata: {train: log.tsv, label: y, columns: [y, n, c]}\ncandidate: {n: number, c: category}\n"
        "model: {type: fgcnn, classifier: xdeepfm, channels: [2], kernel: 2, cin: [3, 3, 3, 3], mlp: [4]}\n"
    )
    train(tmp_path / "e.yaml", tmp_path / "models", "--force", "--set", "training.epochs=2")
    scores = offline_scores("rare", tmp_path / "log.tsv", tmp_path / "models")
    assert len(scores) == 4097 and 0 < scores.mean() < 0.01
    assert scores.tolist() == offline_scores("rare", tmp_path / "unlabelled.tsv", tmp_path / "models").tolist()


def test_a_terminal_gets_progress_bars(tmp_path):
    screen, terminal = pty.openpty()
    command = [*CLICKSCORE, "train", write_pairs(tmp_path), "--repository", tmp_path / "models"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        while b"valid log loss" not in shown:
            shown += os.read(screen, 4096)
        process.kill()
    assert "━".encode() in shown


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dimm=3", "unknown key 'dimm' (did you mean 'dim'?)"),
        ("trainig.epochs=3", "did you mean 'training'"),
        ("model.type=xdeepfn", "did you mean 'xdeepfm'"),
        ("model={type: fgcnn, mpl: [3]}", "did you mean 'mlp'"),
        ("model={type: fgcnn, kernel: [3]}", "one for each of the 4 channels"),
        ("model.cin=[0]", "model.cin.0"),
        ("training.epochs", "KEY=VALUE"),
        ("name=../up", "name"),
        ("candidate.ad.price.type=float", "candidate.ad.price.type"),
        ("candidate.click=category", "cannot also be a feature"),
        ("candidate.user.interest=category", "both context and candidate"),
        ("candidate.ad.colour=category", "ad.csv has no column 'colour'"),
        ("context.devise=category", "no column 'devise' (did you mean 'device'?)"),
        ("candidate.ad.topic=number", "ad.csv, row 2, column 'topic': 'sport' is not a number"),
        ("entities.ad.cache=often", "not a duration"),
        ("entities.ad_live.time=null", "have the same ad_id"),
        ("entities.advertiser.table=other.csv", "join advertiser: matched 0 of"),
        ("data.train=nowhere*.csv", "no file matches"),
        ("data.valid=log.csv", "both data.train and data.valid"),
        ("data.label=hour", "cannot also be a feature"),
        ("data.label=third", "row 3, column 'third'"),
        ("data.label=never", "one class only"),
        ("data.label=mixed", "both 0 and -1"),
        ("data.weight=mixed", "a weight is a number, 0 or more"),
        ("data.label_delay=1d", "leaves no rows"),
        ("bias.position.default=9", "never"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(tmp_path, override, words):
    config, at = shop.write(tmp_path), pl.int_range(shop.ROWS)
    shop.tables()["log"].with_columns(third=at % 3 + 1, never=0, mixed=at % 3 - 1).write_csv(tmp_path / "log.csv")
    (tmp_path / "other.csv").write_text("advertiser_id,tier\nzzz,gold\n")
    assert words in mistake("train", config, "--repository", tmp_path / "models", "--set", override)


def test_yaml_keeps_odd_column_names_and_refuses_a_repeated_one(tmp_path):
    start = "name: 7\ndata: {train: a.csv, label: y}\nmodel: xdeepfm\ntraining: {learning_rate: 1e-2}\ncandidate:\n"
    (config := tmp_path / "e.yaml").write_text(start + "  no: category\n  007: number\n")
    assert list(read_experiment(config).candidate) == ["no", "007"]
    config.write_text(start + "  a: category\n  a: number\n")
    assert "line 7: 'a' appears twice" in mistake("train", config)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_is_never_quietly_replaced(tmp_path):
    assert "--device cuda" in mistake("train", shop.write(tmp_path), "--device", "cuda")


@pytest.mark.parametrize("path", sorted((ROOT / "training/configs").glob("**/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_experiment_files_are_valid(path):
    assert read_experiment(path).name == path.stem
