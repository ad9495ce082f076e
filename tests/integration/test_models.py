"""Each network against its formula written as loops; each model learns, exports and verifies."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
import torch

from clickscore.registry.repository import Repository
from clickscore_training.config import read_experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.preprocess import preprocess
from clickscore_training.evaluation.predict import tensors
from clickscore_training.export.bundle import write_bundle
from clickscore_training.export.restore import restore
from clickscore_training.layers.base import FieldShape, concat_sides
from clickscore_training.layers.crosses import Crosses
from clickscore_training.models import MODELS, parse_model_config
from clickscore_training.models.base import ClickModel
from clickscore_training.models.fm import FFMInteraction
from clickscore_training.models.registry import NETWORKS
from clickscore_training.trainer.distributed import DistributedContext
from clickscore_training.trainer.trainer import Trainer, WarmStartAndTeacher
from tests.support.helpers import train
from tests.support.small_models import small_encoder, write_pairs

SERVED = [name for name in MODELS if name != "gbdt"]


def matrix(split):
    return split.candidate if split.context is None else torch.cat([split.context, split.candidate], dim=1)


def mlp(layer, x):
    return layer.rest((matrix(layer.first) @ x + layer.first.bias)[None])[0]


def dense(layer, x):
    return layer.weight @ x + (0 if layer.bias is None else layer.bias)


def pairs(e):
    """In the networks' order: by the later field, then the earlier."""
    return [(e[a], e[b]) for b in range(len(e)) for a in range(b)]


def product_network(net, e, split, products):
    within = split * (split - 1) // 2 if len(products) == len(pairs(e)) else 0
    return mlp(net.mlp, torch.cat([*e[:split], *products[:within], *e[split:], *products[within:]]))


def afm(net, e, _):
    products = [a * b for a, b in pairs(e)]
    shares = torch.cat([net.attention(each) for each in products]).softmax(0)
    return sum(share * each for share, each in zip(shares, products, strict=True)) @ net.output[:, 0]


def pin(net, e, split):
    own = net.products
    outputs = [
        (torch.cat([a, b, a * b]) @ own.inner[at] + own.bias[at, 0]).relu() @ own.outer[at]
        for at, (a, b) in enumerate(pairs(e))
    ]
    return product_network(net, e, split, outputs)


def dcn(net, e, _):
    x = start = e.flatten()
    *vectors, output = matrix(net["crosses"].vectors)
    for vector, bias in zip(vectors, net["crosses"].biases, strict=True):
        x = start * (x @ vector) + bias + x
    return x @ output + mlp(net["mlp"], start)


def dcnv2(net, e, _):
    x = start = e.flatten()
    crosses = net["crosses"]
    for weight, widen in zip(
        [matrix(crosses.first), *(each.weight for each in crosses.later)], crosses.widening, strict=True
    ):
        x = start * (widen.weight @ weight @ x + widen.bias) + x
    return matrix(crosses.top)[0] @ x + mlp(net["mlp"], start)


def deep_crossing(net, e, _):
    x = e.flatten()
    inner = [(matrix(net.first), net.first.bias), *((each.weight, each.bias) for each in net.inner)]
    for (weight, bias), outer in zip(inner, net.outer, strict=True):
        x = (x + dense(outer, (weight @ x + bias).relu())).relu()
    return dense(net.head, x)[0]


def finalmlp(net, e, split):
    first, second = (
        mlp(stream.mlp, e.flatten() * 2 * dense(stream.gate[2], dense(stream.gate[0], side.flatten()).relu()).sigmoid())
        for stream, side in zip(net.streams, [e[:split] if split else e, e[split:]], strict=True)
    )
    heads = zip(first.chunk(len(net.bilinear)), net.bilinear, second.chunk(len(net.bilinear)), strict=True)
    return dense(net.linear[0], first)[0] + dense(net.linear[1], second)[0] + sum(a @ form @ b for a, form, b in heads)


def ccpm(net, e, _):
    maps = e[None]
    for convolution, kept in zip(net.layers, net.top_k, strict=True):
        kernel, height = convolution.weight[..., 0], maps.shape[1]
        reach = (kernel.shape[2] - 1) // 2
        rows = [
            sum(
                kernel[:, :, k] @ maps[:, at + k - reach]
                for k in range(kernel.shape[2])
                if 0 <= at + k - reach < height
            )
            for at in range(height)
        ]
        maps = (
            (torch.stack(rows, dim=1) + convolution.bias[:, None, None])
            .sort(1, descending=True)
            .values[:, :kept]
            .tanh()
        )
    return dense(net.head, maps.flatten())[0]


def activated_cin(net, e, _):
    maps, logit = e, 0
    for kernel, output in zip(net["cin"].kernels, net["cin"].outputs, strict=True):
        terms = [kernel[:, i, j, None] * maps[i] * e[j] for i in range(len(maps)) for j in range(len(e))]
        maps = sum(terms).relu()
        logit += output @ maps.sum(dim=1)
    return logit + mlp(net["mlp"], e.flatten())


FORMULAS = {
    "fm": lambda net, e, _: sum(a @ b for a, b in pairs(e)),
    "fwfm": lambda net, e, _: sum(r * (a @ b) for r, (a, b) in zip(matrix(net.weights)[0], pairs(e), strict=True)),
    "afm": afm,
    "nfm": lambda net, e, _: mlp(net.mlp, sum(a * b for a, b in pairs(e))),
    "ccpm": ccpm,
    "deep_crossing": deep_crossing,
    "ipnn": lambda net, e, split: product_network(net, e, split, [(a @ b)[None] for a, b in pairs(e)]),
    "opnn": lambda net, e, split: product_network(net, e, split, [sum(a.outer(b) for a in e for b in e).flatten()]),
    "pin": pin,
    "deepfm": lambda net, e, _: sum(a @ b for a, b in pairs(e)) + mlp(net["mlp"], e.flatten()),
    "dcn": dcn,
    "dcnv2": dcnv2,
    "finalmlp": finalmlp,
    "xdeepfm": activated_cin,
    **dict.fromkeys(["dnn", "fnn", "wide_deep"], lambda net, e, _: mlp(net, e.flatten())),
}
OPTIONS = {"xdeepfm": {"cin": [3, 2], "cin_activation": "relu"}, "dcnv2": {"rank": 3}, "pin": {"pair_outputs": 2}}


def assert_follows(network, formula, shape, width):
    torch.manual_seed(0)
    for weight in network.double().parameters():
        weight.data.normal_(std=0.3)
    candidate = torch.randn(3, shape.num_candidate, width, dtype=torch.float64)
    for rows in (1, 3):
        context = torch.randn(rows, shape.num_context, width, dtype=torch.float64)
        plain = torch.stack([formula(network, e, shape.num_context) for e in concat_sides(context, candidate)])
        torch.testing.assert_close(network(context, candidate), plain)


@pytest.mark.parametrize("shape", [FieldShape(4, 3, 2), FieldShape(1, 2, 3), FieldShape(0, 3, 2)], ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_follows_its_formula_for_rows_and_for_a_slate(name, shape):
    network = parse_model_config({"type": name} | OPTIONS.get(name, {})).build_network(shape)
    assert_follows(network, FORMULAS[name], shape, shape.dim)


@pytest.mark.parametrize("shape", [FieldShape(3, 2, 2), FieldShape(0, 3, 2)], ids=str)
def test_ffm_follows_its_formula(shape):
    def formula(_, e, __):
        e = e.unflatten(1, (shape.num_fields, shape.dim))
        return sum(e[i, j] @ e[j, i] for i, j in combinations(range(shape.num_fields), 2))

    assert_follows(FFMInteraction(shape), formula, shape, shape.num_fields * shape.dim)


def ids_of(encoder, *rows):
    rows = [{"u": "x", "n": 1, "h": "x", "a": "x", "t": "x"} | row for row in rows]
    return tensors(encoder.encode_rows(rows, "context") | encoder.encode_rows(rows, "candidate"), "cpu")


def test_a_cross_has_one_weight_for_each_combination_whatever_the_vocabulary():
    def weights(encoder, crosses, *rows):
        layer = Crosses(encoder, crosses, 10_000)
        layer.weight.data[:, 0] = torch.arange(len(layer.weight))
        return layer(ids_of(encoder, *rows)).tolist()

    encoder, grid = small_encoder(), [{"u": u, "a": a} for u in "xyz" for a in "xyz"]
    each = weights(encoder, [("u", "a")], *grid)
    assert len(set(each)) == 9 and each == weights(small_encoder("abcxyz"), [("u", "a")], *grid)
    singly = weights(encoder, [("h", "a", "t")], *({"h": h, "t": t} for h in "xy" for t in "yz"))
    assert weights(encoder, [("h", "a", "t")], {"h": "x,y", "t": "y,z"}, {"t": "y"}) == [sum(singly), singly[0]]
    crosses = list(combinations("unhat", 2))
    assert weights(encoder, crosses, {})[0] == sum(weights(encoder, [cross], {})[0] for cross in crosses)


VARIANTS = [
    *({"type": "fgcnn", "classifier": name} for name in NETWORKS),
    *({"type": "fgcnn", option: False} for option in ("raw_fields", "new_fields", "recombination")),
    {"type": "fgcnn", "generator": "mlp"},
    {"type": "fgcnn", "shared_table": True, "field_order": 3},
    {"type": "fgcnn", "channels": [2, 3], "kernel": [2, 5], "new_maps": [3, 1]},
    *(
        {"type": "xdeepfm", **left_out}
        for left_out in ({"cin": []}, {"mlp": []}, {"first_order": False}, {"cin": [], "mlp": []})
    ),
    {"type": "dcnv2", "stacked": True},
]


@pytest.mark.parametrize("given", VARIANTS, ids=str)
def test_each_option_trains_all_its_weights_and_survives_its_own_manifest(given):
    settings, encoder = parse_model_config(given), small_encoder()
    assert parse_model_config(settings.model_dump(mode="json")) == settings
    model = ClickModel(settings, encoder)
    ids = ids_of(encoder, {}, {"a": "y", "u": "z"}, {"t": "y,z"})
    model(ids).square().sum().backward()
    assert not [name for name, weight in model.named_parameters() if weight.grad is None]
    slate = {name: own[:1] if name.startswith("context") else own for name, own in ids.items()}
    torch.testing.assert_close(model.eval()(slate)[[0, 2]], model(ids)[[0, 2]])


def test_the_ablations_change_what_the_paper_says():
    def fields(**options):
        return (
            ClickModel(parse_model_config({"type": "fgcnn", "new_maps": 2} | options), small_encoder())
            .body["deep"]
            .fields
        )

    new = 2 * (3 + 2 + 1 + 1)
    assert (
        fields().shape
        == fields(generator="mlp").shape
        == fields(recombination=False).shape
        == FieldShape(3, 2 + new, 10)
    )
    assert fields(raw_fields=False).shape == FieldShape(0, new, 10)
    assert fields().raw is not None and fields(shared_table=True).raw is None
    assert not any("Conv" in str(layer) for layer in fields(generator="mlp").modules())
    assert not any("Recombination" in str(layer) for layer in fields(recombination=False).modules())
    assert fields(field_order=1).order.tolist() == fields(field_order=1).order.tolist() != [0, 1, 2, 3, 4]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The parity log, with two more context fields and a list so that every export meets them."""
    folder = tmp_path_factory.mktemp("planted")
    config = write_pairs(folder)
    for split in ("train", "valid", "test"):
        rows, at = pl.read_csv(folder / f"{split}.csv"), pl.int_range(pl.len())
        tags = (at % 3).replace_strict({0: "", 1: "p", 2: "p,q,r"})
        rows.with_columns(only=tags, n=at % 7, c=at % 2).write_csv(folder / f"{split}.csv")
    overrides = ["candidate.only=list", "context={n: number, c: category, a: category}"]
    experiment = read_experiment(config, overrides)
    dataset = preprocess(experiment, ClickLog(experiment, folder), folder / "shards", {})

    def learn(model, scratch, *more):
        own = read_experiment(config, [*overrides, "training.epochs=6", f"model={model}", *more])
        return Trainer(
            own, dataset, WarmStartAndTeacher(), DistributedContext(torch.device("cpu")), scratch
        ).fit(), dataset

    return learn


@pytest.mark.parametrize("name", SERVED)
def test_each_model_learns_what_lr_cannot_and_its_graphs_verify(planted, tmp_path, name):
    learned, dataset = planted(name, tmp_path)
    assert learned.metrics.test.auc < 0.56 if name == "lr" else learned.metrics.test.auc > 0.8
    facts = {"held": [], "trained_until": None, "config": {}, "metrics": learned.metrics, "coverage": {}}
    write_bundle(learned.model, dataset.encoder, dataset.sample, tmp_path / "bundle", "", **facts)


def test_wide_and_deep_learns_through_a_chosen_cross_alone(planted, tmp_path):
    learned, _ = planted("{type: wide_deep, dim: 1, mlp: [1], crosses: [[a, b]]}", tmp_path)
    assert learned.metrics.test.auc > 0.8 and learned.model.body["crosses"].weight.count_nonzero() >= 36


def test_ftrl_with_l1_gives_exact_zeros_and_keeps_what_matters(tmp_path):
    random = np.random.default_rng(0)
    signal, noise = random.integers(2, size=6000), random.integers(200, size=6000)
    pl.DataFrame({"s": signal, "n": noise, "y": random.random(6000) < 0.2 + 0.5 * signal}).write_csv(
        tmp_path / "log.csv"
    )
    (tmp_path / "e.yaml").write_text(
        "name: e\ndata: {train: log.csv, label: y}\ncandidate: {s: category, n: category}\n"
        "model: {type: lr, optimizer: ftrl, l1: 0.004}"
    )
    assert train(tmp_path / "e.yaml", tmp_path / "models").json["valid"]["log_loss"] < 0.59
    restored = restore(Repository(tmp_path / "models"), "e", 1)
    weights, fields = restored.model.body["first_order"].weight[:, 0], restored.encoder.fields
    assert weights[fields["n"].first_known : fields["n"].end].count_nonzero() < 20
    assert (weights[fields["s"].encode(1)] - weights[fields["s"].encode(0)]).item() == pytest.approx(2.23, abs=0.3)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_l1_and_l2_shrink_the_networks_weights(planted, tmp_path, penalty):
    def sizes(strength):
        (scratch := tmp_path / str(strength)).mkdir()
        model = f"{{type: xdeepfm, cin: [4], mlp: [8], {penalty}: {strength}}}"
        body = planted(model, scratch, "training.epochs=1")[0].model.body
        network = body["deep"].network
        weights = [network["cin"].kernels[0], network["mlp"].first.candidate, body["first_order"].weight]
        return torch.stack([weight.abs().mean() for weight in weights])

    assert (sizes(1) < 0.8 * sizes(0)).all()


@pytest.mark.parametrize("setting", ["training.sparse=true", "training.precision=bfloat16"])
def test_sparse_updates_and_mixed_precision_learn_as_well(planted, tmp_path, setting):
    learned, _ = planted("xdeepfm", tmp_path, setting)
    assert learned.metrics.test.auc > 0.8 and learned.metrics.test.log_loss < 0.45
