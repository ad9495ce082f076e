"""A batch's memory follows its lists' real members, and a batch that is too large is run in parts."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from clickscore.errors import TooLarge
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation import predict
from clickscore_training.evaluation.predict import micro_batches, tensors
from clickscore_training.export import quantize
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import EmbeddingBase
from clickscore_training.models import parse_model_config
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer import loop, position_bias
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.feature_dropout import FeatureDropout
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from tests.support.small_models import small_encoder
from tests.support.tensor_sizes import LargestTensor

CROSSED = {"type": "wide_deep", "mlp": [4], "crosses": [["h", "t"], ["u", "t", "a", "h"], ["h", "u"], ["n", "a"]]}


def inputs_of(encoder, lengths):
    """A row for each pair of lengths of its two lists."""
    members = "xyzw" * 250
    rows = [
        {"u": members[at % 4], "n": at % 2, "a": members[at % 3], "h": list(members[:h]), "t": list(members[-t:])}
        for at, (h, t) in enumerate(lengths)
    ]
    return encoder.encode_rows(rows, "context") | encoder.encode_rows(rows, "candidate")


def random_model(given, encoder, sparse=False):
    torch.manual_seed(0)
    model = ClickModel(parse_model_config(given), encoder).double()
    for table in (each for each in model.modules() if isinstance(each, EmbeddingBase)):
        table.weight.data[1:].normal_()
        table.sparse = sparse
    return model


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("given", ["poly2", "ffm", CROSSED], ids=["poly2", "ffm", "crosses"])
def test_ragged_lists_give_the_logits_and_gradients_of_padded_ones(given, sparse, monkeypatch):
    model = random_model(given, encoder := small_encoder(), sparse)
    rows = tensors(inputs_of(encoder, [(3, 1), (1, 5), (7, 2), (1, 1)]), "cpu")
    slate = {name: own[:1] if name.startswith("context") else own for name, own in rows.items()}

    def results(ids):
        gradients = torch.autograd.grad((logits := model(ids)).square().sum(), [*model.parameters()])
        return logits, [each.is_sparse for each in gradients], [each.to_dense() for each in gradients]

    ragged = results(rows), results(slate)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    torch.testing.assert_close(ragged, (results(rows), results(slate)))
    assert any(ragged[0][1]) == sparse


@pytest.mark.parametrize(("given", "most"), [("xdeepfm", 256 * 1000), ("ffm", 256 * 1000), ("poly2", 1_010_000)])
def test_one_long_row_costs_only_its_own_members(given, most):
    model = random_model(given, encoder := small_encoder())
    ids = tensors(inputs_of(encoder, [(1000, 1000), *[(2, 2)] * 255]), "cpu")
    with LargestTensor() as largest:
        model(ids).sum().backward()
    assert largest.values <= most


def test_a_million_combinations_sum_to_the_same_float32_ragged_or_padded(monkeypatch):
    layer = Crosses(encoder := small_encoder(), [("h", "t")], 100)
    layer.weight.data[1:].normal_(0.01, 0.01)
    ragged = layer(ids := tensors(inputs_of(encoder, [(1000, 1000), (2, 2)]), "cpu"))
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert torch.equal(ragged, layer(ids)) and torch.equal(ragged, layer.double()(ids).float())


def test_micro_batches_count_real_combinations_and_drop_their_padding():
    model = random_model("poly2", encoder := small_encoder())
    assert len(list(micro_batches(model, inputs_of(encoder, [(1000, 1000), *[(2, 2)] * 255])))) == 1
    inputs = inputs_of(encoder, [*[(1000, 1000)] * 32, *[(2, 3)] * 32])
    shapes = [part["candidate_list_0"].shape for part in micro_batches(model, inputs)]
    assert shapes == [(16, 1000), (16, 1000), (32, 3)]


def test_a_row_with_too_many_combinations_is_refused_by_name():
    encoder = small_encoder()
    with pytest.raises(TooLarge, match=r"'h' and 't' and 'h' gives 1,000,000,000 combinations .* max_length"):
        Crosses(encoder, [("h", "t", "h")], 100)(tensors(inputs_of(encoder, [(1000, 1000)]), "cpu"))


def test_calibration_does_not_pad_a_batch_to_one_long_row():
    inputs = inputs_of(small_encoder(), [*[(2, 2)] * 77, (1000, 1000), *[(2, 2)] * 178])
    declared = [SimpleNamespace(name=name, shape=["rows", "length" if "list" in name else 1]) for name in inputs]
    graph = SimpleNamespace(session=SimpleNamespace(get_inputs=lambda: declared))
    source = SimpleNamespace(inputs=lambda rows: {name: ids[rows] for name, ids in inputs.items()})
    batches = list(quantize._batches(source, graph, np.arange(256)))
    assert sum(each["context_list_0"].size for each in batches) < 3000
    assert np.array_equal(np.concatenate([each["candidate"] for each in batches]), inputs["candidate"])


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("lists"), np.random.default_rng(0)
    tags = [",".join(map(str, random.integers(9, size=size))) for size in random.integers(1, 6, size=1500)]
    columns = {name: random.integers(count, size=1500) for name, count in {"ad": 40, "slot": 3, "y": 2}.items()}
    pl.DataFrame(columns | {"tags": tags}).write_csv(folder / "log.csv")
    (config := folder / "e.yaml").write_text(
        "name: e\ndata: {train: log.csv, label: y}\ncontext: {tags: list}\ncandidate: {ad: category}\n"
        "bias: {slot: {default: 0}}\nmodel: {type: deepfm, mlp: [8]}\ntraining: {epochs: 1, batch_size: 128, hide: 0.2}"
    )
    experiment = read_experiment(config)
    return config, preprocess(experiment, ClickLog(experiment, folder), folder / "shards", {})


def learn(prepared, scratch, *overrides):
    scratch.mkdir(exist_ok=True)
    experiment = read_experiment(prepared[0], overrides)
    return Trainer(
        experiment, prepared[1], WarmStartAndTeacher(), DistributedContext(torch.device("cpu")), scratch
    ).fit()


def train_set_of(prepared):
    config, dataset = prepared
    nothing = np.zeros(dataset.encoder.num_embeddings, bool)
    return TrainSet(dataset.encoder, [dataset.shards["train"]], read_experiment(config).training, nothing)


@pytest.mark.parametrize("sparse", [False, True])
def test_micro_batches_learn_and_predict_what_whole_batches_do(prepared, tmp_path, monkeypatch, sparse):
    whole = learn(prepared, tmp_path / "whole", f"training.sparse={sparse}")
    sizes, forward = [], ClickModel.forward
    monkeypatch.setattr(predict, "_MICRO_BATCH_BYTES", 40_000)
    monkeypatch.setattr(ClickModel, "forward", lambda model, ids: sizes.append(len(ids["bias"])) or forward(model, ids))
    parts = learn(prepared, tmp_path / "parts", f"training.sparse={sparse}")
    assert max(sizes) <= 64
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())
    np.testing.assert_allclose(parts.logits["valid"], whole.logits["valid"], atol=1e-5)
    assert parts.history.epochs[0] == pytest.approx(whole.history.epochs[0], abs=1e-4)


def test_feature_dropout_draws_for_members_alone_and_keeps_them_in_front_of_the_padding(prepared):
    train_set = train_set_of(prepared)
    inputs, tags = train_set.inputs(np.arange(1000)), train_set.encoder.fields["tags"]
    padded = {name: np.pad(ids, [(0, 0), (0, 50 * ("list" in name))]) for name, ids in inputs.items()}
    short, long = (
        FeatureDropout(train_set, 0.2).apply(each, np.random.default_rng(0))[0]["context_list_0"][:1000]
        for each in (inputs, padded)
    )
    assert np.array_equal(long[:, :5], short) and not long[:, 5:].any()
    assert (np.diff((short != 0).astype(int)) <= 0).all()
    assert (short[:, 0] == tags.missing).mean() == pytest.approx(0.05, abs=0.02)
    assert 0.15 < (short == tags.unseen).sum() / np.count_nonzero(short) < 0.3


def test_the_bias_terms_read_their_sample_a_batch_at_a_time(prepared, monkeypatch):
    train_set, sizes, inputs = train_set_of(prepared), [], TrainSet.inputs
    monkeypatch.setattr(TrainSet, "inputs", lambda own, rows: sizes.append(len(rows)) or inputs(own, rows))
    position_bias.PositionBiasEstimator(train_set, 0, 0)
    assert max(sizes) <= 1024 < sum(sizes) == len(train_set)


def test_a_resumed_fit_draws_the_same_dropout_with_no_generator_in_its_checkpoint(prepared, tmp_path, monkeypatch):
    options = "model.dropout=0.5", "model.batch_norm=true"
    unbroken, steps, step = learn(prepared, tmp_path / "unbroken", *options), [], loop.Optimizer.step

    def interrupted(optimizer):
        steps.append(None)
        if len(steps) == 5:
            raise KeyboardInterrupt
        step(optimizer)

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop.Optimizer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        learn(prepared, tmp_path / "resumed", *options)
    assert set(torch.load(tmp_path / "resumed/fit.pt")) == {"optimizer", "history", "best"}
    resumed = learn(prepared, tmp_path / "resumed", *options)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
