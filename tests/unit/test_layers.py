import math
from itertools import combinations, product

import pytest
import torch

from clickscore_training.layers.base import FieldShape, concat_sides
from clickscore_training.layers.cin.layer import CIN
from clickscore_training.layers.cin.monomials import Monomials
from clickscore_training.layers.fgcnn import FeatureGeneration, RoundSpec
from clickscore_training.layers.matmul import matmul
from clickscore_training.layers.pairwise import InnerProducts
from tests.support import definitions
from tests.support.small_models import fields_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_plain_cin_is_the_papers_formula():
    layer, x = CIN(FieldShape(1, 2, 2), [3, 2]).double(), torch.randn(3, 2, dtype=torch.float64)
    maps, logit = x, 0
    for kernel, output in zip(layer.kernels, layer.outputs, strict=True):
        pairs = list(product(range(len(maps)), range(len(x))))
        maps = torch.stack([sum(own[i, j] * maps[i] * x[j] for i, j in pairs) for own in kernel])
        logit += output @ maps.sum(dim=1)
    torch.testing.assert_close(definitions.cin(layer, x[None])[0], logit)


@pytest.mark.parametrize("shared", [False, True], ids=["rows", "slate"])
@pytest.mark.parametrize(
    "shape", [FieldShape(5, 3, 4), FieldShape(1, 1, 2), FieldShape(0, 4, 3), FieldShape(2, 9, 1)], ids=str
)
@pytest.mark.parametrize(
    "maps", [[7], [7, 6], [7, 6, 4], [2, 6, 4], [60, 3, 2], [7, 6, 4, 5], [3, 4, 5, 2, 3]], ids=str
)
def test_the_folded_cin_equals_its_definition_in_outputs_and_gradients(maps, shape, shared):
    layer, fields = CIN(shape, maps).double(), fields_of(shape, 6, shared)
    folded, plain = layer(*fields), definitions.cin(layer, concat_sides(*fields))
    torch.testing.assert_close(folded, plain)

    inputs, direction = [*layer.parameters(), *(each for each in fields if each.numel())], torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(folded, inputs, direction), torch.autograd.grad(plain, inputs, direction)
    )


@pytest.mark.parametrize(
    "shape", [FieldShape(5, 3, 4), FieldShape(1, 1, 2), FieldShape(9, 2, 1), FieldShape(3, 4, 2)], ids=str
)
@pytest.mark.parametrize("maps", [[7], [7, 6], [2, 6, 4], [60, 3, 2]], ids=str)
def test_the_cin_by_towers_equals_its_definition(maps, shape):
    layer, fields = CIN(shape, maps).double(), fields_of(shape, 6, shared=True)
    layer.slate.tower.enabled = True
    torch.testing.assert_close(layer(*fields), definitions.cin(layer, concat_sides(*fields)))


def test_one_cin_map_over_the_upper_triangle_is_a_factorisation_machine():
    shape = FieldShape(2, 3, 4)
    layer, fields = CIN(shape, [1]).double(), fields_of(shape, 5, shared=False)
    layer.kernels[0].data[0], layer.outputs[0].data[0] = torch.ones(5, 5).triu(1), 1
    x = concat_sides(*fields)
    torch.testing.assert_close(layer(*fields), (x.sum(1) ** 2 - (x**2).sum(1)).sum(1) / 2)


@pytest.mark.parametrize("size", range(1, 8))
def test_monomials_hold_each_pair_once(size):
    layer = Monomials(size)
    pairs = [tuple(sorted(pair)) for pair in zip(layer.first.tolist(), layer.second.tolist(), strict=True)]
    assert sorted(pairs) == [(i, j) for i in range(size) for j in range(i, size)]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("shape", [FieldShape(3, 2, 4), FieldShape(1, 1, 2), FieldShape(0, 3, 2)], ids=str)
def test_inner_products_cover_each_pair_once(shape, shared):
    fields = fields_of(shape, 4, shared)
    x = concat_sides(*fields)
    plain = torch.stack([(x[:, a] * x[:, b]).sum(1) for a, b in combinations(range(shape.num_fields), 2)], dim=1)
    torch.testing.assert_close(concat_sides(*InnerProducts(shape)(*fields)).sort().values, plain.sort().values)


@pytest.mark.parametrize(("kernel", "pool"), [(1, 1), (2, 2), (3, 3), (4, 4), (9, 2)])
def test_feature_generation_follows_the_paper_for_any_number_of_fields(kernel, pool):
    rounds = [RoundSpec(channels, kernel, pool, new) for channels, new in [(2, 3), (3, 1), (2, 2)]]
    for count in [*range(1, 8), 23, 24, 39, 40]:
        shape = FieldShape(count * 2 // 3, count - count * 2 // 3, 2)
        layer, heights = FeatureGeneration(shape, rounds).double(), [math.ceil(count / pool**n) for n in (1, 2, 3)]
        for weight in (weights := list(layer.parameters())):
            weight.data.normal_()
        for is_training, shared in ((True, False), (False, False), (False, True)):
            fields = fields_of(shape, 5, shared)

            generated = layer.train(is_training)(*fields)

            assert (
                generated.shape == (5, 3 * heights[0] + heights[1] + 2 * heights[2], 2) == (5, layer.num_new_fields, 2)
            )
            plain = definitions.generated_fields(
                layer, concat_sides(*fields), definitions.recombination_weights(layer, 2)
            )
            torch.testing.assert_close(generated, plain)
            direction = torch.randn_like(generated)
            gradients = [torch.autograd.grad(each, [*weights, fields[1]], direction) for each in (generated, plain)]
            torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_quick_matrix_product_equals_the_plain_one(transposed):
    left, right, plus = (torch.randn(size, requires_grad=True) for size in [(130, 90), (110, 90), (110,)])
    operand = right.T if transposed else right.T.contiguous()
    quick, plain, direction = matmul(left, operand, plus), left @ operand + plus, torch.randn(130, 110)
    gradients = [
        torch.autograd.grad(each, [left, right, plus], direction, retain_graph=True) for each in (quick, plain)
    ]
    torch.testing.assert_close((quick, gradients[0]), (plain, gradients[1]), atol=1e-4, rtol=1e-4)
