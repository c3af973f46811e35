"""Row gradients with offsets: one row of values for each bag of indices."""

import numpy as np
import pytest

import tvmopt
from tests.harness import STORAGES, Checked, normal, refused, run, snapshot
from tvmopt import Rows

# More bags than indices, so that a bag's number may pass its positions.
SIZES = np.array([0, 0, 0, 3, 1, 0, 4, 0, 0, 0, 2, 0])
OFFSETS = np.append(0, SIZES.cumsum())
INDICES = np.array([3, 3, 0, 5, 0, 3, 1, 0, 3, 4])


def assert_same_as_expanded(rule, weight, rng, **options):
    values = [normal(rng, (len(SIZES), *weight.shape[1:]), weight.dtype) for _ in range(2)]
    expected = run(rule, [weight], [[Rows(INDICES, x.repeat(SIZES, 0))] for x in values], **options)
    steps = [[Rows(INDICES, values[0], OFFSETS)], [Rows(INDICES, values[1], OFFSETS[:-1].astype(np.int32))]]
    assert run(rule, [weight], steps, **options) == expected


@pytest.mark.parametrize("options", [{}, {"duplicates": "sequential"}, {"max_grad_norm": 0.5}])
@pytest.mark.parametrize("shape", [(6,), (6, 2, 43), (6, 513)])
def test_bags_give_the_bits_of_their_expansion(shape, options, rng):
    assert_same_as_expanded("rowwise_adagrad", normal(rng, shape), rng, **options)


@pytest.mark.parametrize(("rule", "storage"), [("lamb", "float32"), ("adamw", "stochastic-8bit")])
def test_with_other_rules_and_formats(rule, storage, rng):
    dtype, options = STORAGES[storage]
    assert_same_as_expanded(rule, normal(rng, (6, 300), dtype), rng, **options)


@pytest.mark.parametrize("width", [86, 512, 513])
def test_repeated_rows_at_the_widths_where_their_sum_is_held(width, rng):
    checked = Checked("rowwise_adagrad", normal(rng, (100, width)))
    checked.step((rng.integers(100, size=300), np.abs(normal(rng, (300, width)))))


def test_keys_strides_lists_and_no_bags_at_all():
    table = np.zeros((3, 2), np.float32).T
    opt = tvmopt.create("sgd", [Rows([70, 40], table)], lr=1)
    opt.step([Rows([[40, 70], [40, 40]], np.float32([[1, 10]] * 3).T, [0, 2])])
    opt.step([Rows([], np.zeros((0, 3), np.float32), [])])
    assert table.tolist() == [[-1] * 3, [-21] * 3]


def test_the_gradient_of_an_embedding_bag(rng):
    torch = pytest.importorskip("torch")
    start, gradient = (torch.from_numpy(normal(rng, (rows, 8))) for rows in (6, len(SIZES)))
    bag = torch.nn.EmbeddingBag.from_pretrained(start.double(), freeze=False, mode="sum")
    indices, offsets = torch.from_numpy(INDICES), torch.from_numpy(OFFSETS[:-1])
    bag(indices, offsets).backward(gradient.double())
    tvmopt.create("sgd", [start], lr=1).step([Rows(indices, gradient, offsets)])
    assert torch.allclose(start.double(), bag.weight - bag.weight.grad, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("offsets", "shape", "builtin", "words"),
    [
        ([0], (2, 3), ValueError, "expected 2 or 3"),
        ([[0, 1]], (2, 3), ValueError, "expected 2 or 3"),
        ([1, 2], (2, 3), ValueError, "1 to 4"),
        ([0, 2, 3], (2, 3), ValueError, "0 to 3"),
        ([], (0, 3), ValueError, "all of them"),
        ([0, 5], (2, 3), ValueError, "bag 1 run from 5 to 4"),
        ([0, -(2**63)], (2, 3), ValueError, "bag 0"),
        ([0.0, 2.0], (2, 3), TypeError, "int32 or int64"),
        ([0, 2], (2, 4), ValueError, "expected (2, 3)"),
        ([0], (), ValueError, "values of shape"),
    ],
)
def test_bad_offsets_change_nothing(offsets, shape, builtin, words):
    params = [np.zeros((5, 3), np.float32)]
    opt = tvmopt.create("sgd", params)
    before = snapshot(opt, params)
    with refused(builtin, words):
        opt.step([Rows([0, 1, 2, 3], np.ones(shape, np.float32), offsets)])
    assert snapshot(opt, params) == before


def test_a_parameter_has_no_offsets():
    with refused(ValueError, "only a gradient"):
        tvmopt.create("sgd", [Rows([7], np.zeros((1, 3), np.float32), [0])])
