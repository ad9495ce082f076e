"""Many features: the CIN's paths, the estimate of a model's memory, and the refusal past its limit."""

import re

import numpy as np
import polars as pl
import pytest
import torch

from clickscore.encoding.encoder import Encoder
from clickscore.errors import TooLarge
from clickscore.schema import Schema
from clickscore_training.config import read_experiment
from clickscore_training.layers.base import FieldShape, concat_sides
from clickscore_training.layers.cin.costs import CINCosts
from clickscore_training.layers.cin.layer import CIN, ActivatedCIN
from clickscore_training.layers.embedding import EmbeddingBase
from clickscore_training.layers.folding import constant_folds
from clickscore_training.models import MODELS, parse_model_config
from clickscore_training.models.base import ClickModel
from clickscore_training.models.memory import estimated_gb
from tests.support import definitions
from tests.support.helpers import offline_scores, train
from tests.support.processes import ROOT
from tests.support.small_models import fields_of
from tests.support.tensor_sizes import LargestTensor

SERVED = [name for name in MODELS if name != "gbdt"]


def schema_of(context, candidate, kind="number"):
    return Schema(context={f"c{n}": kind for n in range(context)}, candidate={f"a{n}": kind for n in range(candidate)})


def assert_same_with_gradients(one, other, inputs):
    torch.testing.assert_close(one, other)
    direction = torch.randn_like(one)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, direction) for each in (one, other)))


@pytest.mark.parametrize("shared", [False, True], ids=["rows", "slate"])
@pytest.mark.parametrize("shape", [FieldShape(0, 190, 2), FieldShape(1, 189, 1), FieldShape(90, 100, 2)], ids=str)
@pytest.mark.parametrize("maps", [[3], [3, 4], [3, 4, 2], [2, 3, 4, 2]], ids=str)
def test_the_factored_cin_equals_its_definition_in_outputs_and_gradients(maps, shape, shared):
    torch.manual_seed(0)
    layer, fields = CIN(shape, maps).double(), fields_of(shape, 4, shared)
    assert layer.is_factored
    layer.slate = None
    inputs = [*layer.parameters(), *(each for each in fields if each.numel())]
    assert_same_with_gradients(layer(*fields), definitions.cin(layer, concat_sides(*fields)), inputs)


@pytest.mark.parametrize("shared", [False, True], ids=["rows", "slate"])
def test_the_factored_cin_with_an_activation_equals_its_definition(shared):
    shape = FieldShape(80, 60, 2)
    layer, fields = ActivatedCIN(shape, [3, 4, 2], torch.nn.Tanh()).double(), fields_of(shape, 4, shared)
    assert layer.is_factored
    factored, layer.is_factored = layer(*fields), False
    assert_same_with_gradients(factored, layer(*fields), [*layer.parameters(), *fields])


@pytest.mark.parametrize("shape", [FieldShape(26, 13, 10), FieldShape(13, 26, 10), FieldShape(1, 38, 10)], ids=str)
@pytest.mark.parametrize("maps", [[32], [32] * 2, [32] * 3, [200] * 3, [32] * 4], ids=str)
def test_39_fields_keep_the_folded_forms(shape, maps):
    layer = CIN(shape, maps)
    assert not layer.is_factored and not CINCosts(shape, maps, is_activated=True).is_factored
    assert (layer.quartic is not None) == (maps[0] == 200)
    has_few_monomials = (shape.num_candidate, maps[0]) in {(13, 32), (13, 200), (26, 200)}
    assert (layer.slate is not None) == (len(maps) < 3 or (len(maps) == 3 and has_few_monomials))


def test_a_wide_context_with_few_candidate_fields_keeps_its_split_forms():
    assert CINCosts(FieldShape(490, 10, 10), [32] * 3).splits_slates


@pytest.mark.parametrize("context", [0, 250, 420, 480])
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_with_500_fields_no_form_holds_much_more_than_the_weights(context, depth):
    shape = FieldShape(context, 500 - context, 2)
    with LargestTensor() as largest, torch.no_grad():
        layer = CIN(shape, [4] * depth)
        with constant_folds(layer):
            for shared in (False, True):
                layer(*(each.float() for each in fields_of(shape, 64, shared)))
    assert largest.values <= 3 * layer.kernels[0].numel()


def test_a_wide_xdeepfm_is_published_and_scores(tmp_path):
    random = np.random.default_rng(0)
    log = pl.DataFrame(random.integers(2, size=(400, 191)), [*(f"f{n}" for n in range(190)), "y"])
    log.write_csv(tmp_path / "log.csv")
    context, candidate = (", ".join(f"f{n}: category" for n in side) for side in (range(100), range(100, 190)))
    (tmp_path / "e.yaml").write_text(
        f"name: e\ndata: {{train: log.csv, label: y}}\ncontext: {{{context}}}\ncandidate: {{{candidate}}}\n"
        "model: {type: xdeepfm, cin: [8, 8, 8], mlp: []}\ntraining: {epochs: 1}"
    )
    train(tmp_path / "e.yaml", tmp_path / "models", "--force")  # which verifies every graph against PyTorch
    assert len(set(offline_scores("e", tmp_path / "log.csv", tmp_path / "models"))) > 390


OPTIONS = [
    {"type": "xdeepfm", "cin_activation": "relu"},
    {"type": "dcnv2", "rank": 16},
    {"type": "fgcnn", "generator": "mlp", "classifier": "xdeepfm"},
]


@pytest.mark.parametrize("given", [*SERVED, *OPTIONS], ids=str)
def test_a_footprint_covers_the_weights_and_what_a_row_keeps_for_its_gradient(given):
    settings = parse_model_config(given)
    schema = schema_of(120, 80) if settings.type == "xdeepfm" else schema_of(60, 40)
    encoder = Encoder(schema, {}, dict.fromkeys(schema.features, (0,)))
    model, footprint = ClickModel(settings, encoder), settings.footprint(schema)
    tables = [each for each in model.modules() if isinstance(each, EmbeddingBase) and each.embedding_dim < 100]
    weights = sum(each.numel() for each in model.parameters()) - sum(each.weight.numel() for each in tables)
    assert footprint.weights == pytest.approx(weights, rel=0.2, abs=1000)

    def kept_bytes(rows):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(
                {block.name: torch.ones(rows, len(block.fields), dtype=torch.int32) for block in encoder.input_specs()}
            )
        return sum(each.untyped_storage().nbytes() for each in kept.values())

    assert (kept_bytes(6) - kept_bytes(2)) / 4 <= footprint.row_bytes


@pytest.mark.parametrize("context", [0, 250, 420, 490])
def test_the_default_xdeepfm_takes_500_features_with_room_for_a_large_batch(context):
    assert estimated_gb(parse_model_config("xdeepfm").footprint(schema_of(context, 500 - context))) < 2.5


def test_every_shipped_experiment_is_within_the_limit():
    experiments = [read_experiment(path) for path in (ROOT / "training/configs").rglob("*.yaml")]
    for experiment in experiments:
        experiment.model.check_size(experiment.features)
    assert len(experiments) >= 9


@pytest.mark.parametrize("name", ["xdeepfm", "fgcnn", "ipnn", "pin", "afm", "ffm", "fwfm", "poly2", "dcnv2"])
def test_a_refusal_names_the_limit_that_the_docs_give_and_builds_nothing(name):
    settings, schema = parse_model_config(name), schema_of(0, 3000)
    message = f"{name} .* 3,000 features; the limit is 8 GB.*fewer features"
    with pytest.raises(TooLarge, match=message) as refusal, LargestTensor() as largest:
        settings.check_size(schema)
    assert largest.values == 0
    most = re.search(r"about ([\d,]+) features", str(refusal.value))[1]
    assert f"| `{name}` | {most} |" in (ROOT / "docs/models.md").read_text()
    settings.check_size(schema_of(0, count := int(most.replace(",", ""))))
    with pytest.raises(TooLarge):
        settings.check_size(schema_of(0, count + 1))
    settings.check_size(schema, max_memory_gb=1000)


def test_poly2_is_refused_sooner_with_lists_since_each_pair_of_them_adds_to_its_graphs():
    parse_model_config("poly2").check_size(schema_of(0, 200))
    with pytest.raises(TooLarge):
        parse_model_config("poly2").check_size(schema_of(0, 200, "list"))
