"""Attention and vectors in PyTorch: what the fields hold, and that every model takes them."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.parsing import parse_features
from clickscore.encoding.vectors import Scaling
from clickscore.errors import BadValue, InputError
from clickscore.experiment.settings import ExperimentData
from clickscore.runtime.batch_limits import CPU_CELLS, BatchLimits
from clickscore.schema import Feature
from clickscore.tables.dtypes import plain_column, vector_column
from clickscore.tables.joins import JoinedChunk
from clickscore.values.chunks import Chunk
from clickscore.values.hashing import value_hash
from clickscore.values.vectors import read_vectors, vector
from clickscore_training.data.click_log import LogChunk
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.data.shards import Labels
from clickscore_training.evaluation.predict import split_batch, tensors
from clickscore_training.layers.embedding import EmbeddingBase, FieldEmbedding
from clickscore_training.models import MODELS, parse_model_config
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer.warm_start import _same_fields

CONTEXT = {"user": "category", "ads": {"type": "list", "shares": "ad"}, "topics": {"type": "list", "max_length": 3}}
CANDIDATE = {"ad": "category", "title": {"type": "vector", "size": 2}, "topic": "category", "tags": "list"}
ATTENTION = {
    "interest": {"type": "attention", "over": ["ads", "topics"], "query": ["ad", "topic"]},
    "liked_tags": {"type": "attention", "over": "tags", "query": "user"},
}
HISTORIES = [
    {"ads": [1, 2, 3, 4, 5], "topics": [1, 2, 3, 4, 5]},
    {"ads": [2, None, 9], "topics": [None, 1]},
    {"ads": [], "topics": [3, 3]},
    {"ads": [], "topics": None},
    {"ads": [None, None], "topics": [None]},
]
AD = {"ad": 2, "title": [0.5, -1], "topic": 1, "tags": [1, 2]}


def schema_of(**candidate):
    sections = {"name": "m", "data": {"train": "log.csv", "label": "click", "time": "time"}, "context": CONTEXT}
    return ExperimentData.parse(sections | {"candidate": CANDIDATE | candidate}, "m.yaml").features


def encoder_of(**candidate):
    known = np.sort(np.array(list(map(value_hash, range(1, 6))), np.uint64))
    scalings = {"title": Scaling(np.zeros(2), np.ones(2))}
    return Encoder(schema_of(**candidate), dict.fromkeys(CONTEXT | CANDIDATE, known), {}, scalings)


ENCODER = encoder_of(**ATTENTION)


def batch(histories, ads, padding=0):
    inputs = ENCODER.encode_rows([{"user": 1} | each for each in histories], "context")
    inputs |= ENCODER.encode_rows(ads, "candidate")
    return {name: np.pad(each, [(0, 0), (0, padding * ("list" in name))]) for name, each in inputs.items()}


def run(module, *arguments, **options):
    return module(tensors(batch(*arguments, **options), torch.device("cpu")))


def randomized(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for table in module.modules():
        if isinstance(table, EmbeddingBase):
            table.weight.data[0] = 0
    return module


@pytest.fixture(scope="module")
def interest():
    fields = randomized(FieldEmbedding(ENCODER, 4)).eval()
    return lambda history, **ad: run(fields, [history], [AD | ad])[1][0, -2].detach()


@pytest.mark.parametrize("model_type", [name for name in MODELS if name != "gbdt"])
def test_every_model_scores_a_row_the_same_alone_in_a_padded_batch_and_in_a_slate(model_type):
    model = randomized(ClickModel(parse_model_config(model_type), ENCODER)).eval()
    ads = [AD | {"ad": index, "tags": [3] * index, "title": [index, 1] if index else None} for index in range(5)]
    alone = torch.cat([run(model, [history], [ad]) for history, ad in zip(HISTORIES, ads, strict=True)])
    torch.testing.assert_close(run(model, HISTORIES, ads, padding=7), alone)
    torch.testing.assert_close(run(model, HISTORIES[1:2], ads), run(model, HISTORIES[1:2] * 5, ads))
    run(model, HISTORIES, ads).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    assert all(gradient.any() for name, gradient in gradients.items() if "projections" in name or "sharpness" in name)
    assert any("attention." in name for name in gradients) == (model_type not in ("lr", "poly2"))


def test_sparse_tables_get_sparse_gradients_and_padding_gets_none():
    for is_sparse in (False, True):
        fields = FieldEmbedding(ENCODER, 4)
        fields.sparse = is_sparse
        run(fields, HISTORIES, [AD] * 5, padding=2)[1].sum().backward()
        assert fields.weight.grad.is_sparse == is_sparse and not fields.weight.grad.to_dense()[0].any()


def test_an_empty_history_gives_zeros(interest):
    assert not interest(HISTORIES[3]).any() and not interest(HISTORIES[4]).any() and interest(HISTORIES[2]).all()


def test_lists_are_aligned_at_their_ends_and_a_null_keeps_its_place(interest):
    short = interest({"ads": [1, 2, 3], "topics": [4]})
    torch.testing.assert_close(interest({"ads": [None, 1, 2, 3], "topics": [None, None, 4]}), short)
    assert not torch.allclose(interest({"ads": [1, 2, 3], "topics": [4, None]}), short)
    assert not torch.allclose(interest({"ads": [1, 2, None, 3], "topics": [4]}), short)


def test_a_new_ad_does_not_match_another_unseen_one(interest):
    history = {"ads": [77, 78], "topics": None}
    torch.testing.assert_close(interest(history, ad=79), interest(history, ad=1))


def test_limits_count_each_row_times_each_member():
    config = parse_model_config("dnn")
    plain, attending = (BatchLimits(each, config.model_dump(), CPU_CELLS) for each in (encoder_of(), ENCODER))
    short, long = ({"context_list_0": length, "context_list_1": 1, "candidate_list_0": 1} for length in (1, 1000))
    assert plain.rows_that_fit(long, slate=True) == plain.rows_that_fit(short, slate=True)
    assert attending.rows_that_fit(long) < attending.rows_that_fit(long, slate=True) < CPU_CELLS / 1000
    model, inputs = ClickModel(config, ENCODER), batch([{"ads": [1] * 1000, "topics": []}, *HISTORIES * 3], [AD] * 16)
    assert model.batch_bytes(inputs) > 16 * 1000 * config.dim * 4
    inputs["candidate_vector_0"][:, 0] = 0
    assert {part["candidate_vector_0"].shape[1] for part in split_batch(inputs, lambda _: False)} == {2}


@pytest.mark.parametrize(
    ("feature", "words"),
    [
        ({"type": "attention", "over": "adz", "query": "ad"}, "'adz' is not a feature.*did you mean 'ads'"),
        ({"type": "attention", "over": "user", "query": "ad"}, "'over' takes a list, and 'user' is a category"),
        ({"type": "attention", "over": "ads", "query": "tags"}, "'tags' is a list"),
        ({"type": "attention", "over": ["ads", "topics"], "query": "ad"}, "a query for each list"),
        ({"type": "attention", "over": "ads", "query": "user"}, "the same for all ads"),
        ("vector", "size: 384"),
        ({"type": "number", "size": 3}, "'size' needs type: vector"),
        ({"type": "vector", "size": 3, "from": "map", "at": "ad"}, "'from' needs"),
    ],
)
def test_a_bad_setting_is_refused(feature, words):
    with pytest.raises(InputError, match=words):
        schema_of(field=feature)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"type": "vector", "size": 3}, {"size": 4}),
        ({"type": "attention", "over": "ads", "query": "ad"}, {"query": "topic"}),
        ({"type": "impressions", "by": "ad"}, {"window": "1d"}),
    ],
)
def test_a_warm_start_needs_fields_that_mean_the_same(one, other):
    assert _same_fields(schema_of(field=one), schema_of(field=one))
    assert not _same_fields(schema_of(field=one), schema_of(field=one | other))


def test_history_features_are_left_out_of_the_leakage_counts():
    schema = schema_of(seen={"type": "impressions", "by": "ad"}, past={"type": "clicked", "by": "ad", "of": "topic"})
    chunk = JoinedChunk({name: pl.Series(["1", "2"]) for name in schema.features}, "a file", np.arange(2), {})
    chunk.columns["title"] = pl.Series(["1 2", None])
    stats = ClickStats(schema, SimpleNamespace(tables={}), negative_rate=1)
    rows = LogChunk("train", chunk, Labels(np.array([True, False]), np.ones(2), np.zeros(2)), np.array([0.1, 0.2]))
    stats.add(rows, parse_features(chunk, schema, schema.features))
    counted = {*stats.by_column.tallies[()].features, *(name for name, _ in stats.by_pair.tallies)}
    assert counted == schema.features.keys() - {"seen", "past"}


PAIR = Feature(type="vector", size=2)


@pytest.mark.parametrize(
    "value",
    [
        [0.5, -2], ["0.5", "-2"], "[0.5, -2]", "[ 0.5\n -2. ]", "0.5 -2", "0.5;-2", "0,5;-2", "0.5, -2", "(0.5, -2.0)",
        "{0.5,-2}", "array([ 0.5, -2. ], dtype=float32)", "tensor([ 0.5000, -2.0000])", "c(0.5, -2)",
        "[np.float32(0.5), np.float32(-2.0)]", "[ 5.e-01 -2.e+00]",
    ],
)  # fmt: skip
def test_a_vector_is_read_however_it_was_saved(value):
    assert vector(value, PAIR).tolist() == [0.5, -2]


@pytest.mark.parametrize("value", [None, "", "NULL", "[]", [], float("nan")])
def test_a_vector_may_be_missing(value):
    assert vector(value, PAIR) is None


@pytest.mark.parametrize(
    "value",
    [
        1, [1], "1,2,3", "1,,2", [[1, 2]], [[1], [2]], [1, 1e39], [1, 10**400], "[1 nan]", "1 inf", "[1 ... 2]",
        "[1, 2", "a b", {},
    ],
)  # fmt: skip
def test_a_bad_vector_is_refused(value):
    with pytest.raises(BadValue):
        vector(value, PAIR)


@pytest.mark.parametrize("dtype", [pl.Float16, pl.Float32, pl.Float64, pl.Int8])
def test_a_file_gives_a_vector_the_floats_that_its_stored_record_does(dtype):
    column = pl.Series([[0.1, 77.7], None, [-3.3, 1e-3]]).cast(pl.List(dtype)).list.to_array(2)
    matrix, codes = read_vectors(Chunk({"v": vector_column(column)}, "a file", np.arange(3)), "v", PAIR)
    stored = [vector(value, PAIR) if value else [np.nan] * 2 for value in plain_column(column).to_list()]
    np.testing.assert_array_equal(matrix[codes], stored)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-20), (1e4, 1), (0, 1e30)])
def test_scaling_undoes_any_units_and_ignores_a_wild_vector(offset, scale):
    values = np.random.default_rng(0).normal(size=(500, 3)) * [1, 100, 0]
    sample = (offset + scale * values).astype(np.float32)
    sample[0] = 3e38
    scaled = Scaling.fit(sample).apply(sample)
    assert np.abs(scaled).max() <= 8
    np.testing.assert_allclose(scaled[1:], values[1:] / [1, 100, 1], rtol=0.1, atol=0.2)
