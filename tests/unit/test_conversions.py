"""The conversion label, its split, its network and its loss, with nothing trained."""

import numpy as np
import polars as pl
import pytest
import torch

from clickscore.errors import InputError
from clickscore.tables.labels import read_conversions
from clickscore.values.chunks import Chunk
from clickscore_training.config import Experiment
from clickscore_training.data.conversion_split import ConversionSplit
from clickscore_training.data.shards import IMMATURE, Labels
from clickscore_training.evaluation.predict import tensors
from clickscore_training.layers.crosses import Crosses
from clickscore_training.layers.embedding import FirstOrder
from clickscore_training.models import MODELS, parse_model_config
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer.loss import joint_logits
from tests.support.small_models import small_encoder


def read(cells, clicks):
    chunk = Chunk({"bought": pl.Series(cells)}, "log.csv", 2 + np.arange(len(cells)))
    return read_conversions(chunk, "bought", np.array(clicks, bool), set()).tolist()


@pytest.mark.parametrize("cells", [["1", "", None, "0"], [1.0, float("nan"), None, 0.0], [True, None, None, False]])
def test_an_empty_cell_is_no_conversion(cells):
    assert read(cells, [1, 1, 0, 0]) == [True, False, False, False]


@pytest.mark.parametrize(("cells", "problem"), [([1, 1], "a conversion with no click"), ([0, 2], "a label is 0/1")])
def test_a_bad_conversion_names_its_row(cells, problem):
    with pytest.raises(InputError, match=f"log.csv, row 3, column 'bought': {problem}"):
        read(cells, [1, 0])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"conversion": "AD"}, "cannot also be a feature"),
        ({"conversion": "click"}, "a column of its own"),
        ({"conversion": "bought", "conversion_delay": "7d"}, "needs 'conversion' and 'time'"),
        ({"time": "time", "conversion_delay": "7d"}, "needs 'conversion' and 'time'"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, problem):
    given = {"name": "ads", "data": {"train": "log.csv", "label": "click"} | data, "candidate": {"ad": "category"}}
    with pytest.raises(InputError, match=problem):
        Experiment.parse(given | {"model": "lr"}, "ads.yaml")


@pytest.mark.parametrize(
    ("mature_until", "learned_until", "held_out"),
    [(99, -1, range(90, 100)), (94, -1, range(85, 95)), (49, -1, range(45, 50)), (49, 47, [48, 49])],
)
def test_the_latest_mature_clicks_that_no_ancestor_learned_validate(mature_until, learned_until, held_out):
    times = np.arange(100)
    labels = Labels(np.ones(100, bool), np.ones(100), times, np.where(times <= mature_until, 0, IMMATURE))
    train, valid = labels.take(times < 90), labels.take(times >= 90)
    assert ConversionSplit.choose(train, valid, learned_until).validating(train, valid).times.tolist() == [*held_out]


def test_the_joint_logit_is_the_products_even_far_out():
    a, b = torch.cartesian_prod(*[torch.tensor([-200.0, -3, 0, 5, 200], dtype=torch.float64)] * 2).T
    joint = joint_logits(a, b)
    assert joint.isfinite().all()
    torch.testing.assert_close(joint.sigmoid().log(), a.sigmoid().log() + b.sigmoid().log())


@pytest.mark.parametrize("model_type", sorted(MODELS.keys() - {"gbdt"}))
def test_every_model_gets_a_second_network_on_the_same_embeddings(model_type):
    encoder, config = small_encoder(), parse_model_config(model_type)
    models = []
    for has_conversions in (False, True):
        torch.manual_seed(0)
        models.append(ClickModel(config, encoder, has_conversions).eval())
    plain, model = models
    context = encoder.encode_rows([{"u": "x", "n": 1, "h": ["y", "z"]}], "context")
    candidates = encoder.encode_rows([{"a": value, "t": [value]} for value in "xyz"], "candidate")
    slate = tensors(context | candidates, "cpu")
    rows = slate | {name: slate[name].repeat(3, 1) for name in context}
    assert all(isinstance(table, FirstOrder | Crosses) for table in set(model.tables) - set(model.body.modules()))

    for weight in model.conversion.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * (weight.data != 0).any()
    outputs = model.outputs(rows)
    torch.testing.assert_close(outputs["logit"], plain(rows))
    torch.testing.assert_close(model.outputs(slate), outputs, atol=1e-4, rtol=1e-4)
    outputs["conversion_logit"].sum().backward()
    assert all(weight.grad is not None for weight in model.conversion.parameters())
