"""max_grad_norm and skip_nonfinite."""

import numpy as np
import pytest

import tvmopt
from tests.harness import STORAGES, bfloat16, exact_weight, normal, run, snapshot, state_of
from tests.reference import CASES, Reference, float64
from tvmopt import Rows


@pytest.mark.parametrize("limit", [0.5, 1e6])
@pytest.mark.parametrize("rule", ["adamw", "lamb", "mxnet.adamw", "rowwise_adagrad"])
def test_clipping_scales_all_gradients_by_one_factor(rule, limit, rng):
    weights, options = [normal(rng, shape) for shape in [(70, 9), (3,), (5,), (40_001,)]], CASES[rule][0]
    refs = [Reference(rule, weight, **options) for weight in weights]
    opt = tvmopt.create(rule, weights, max_grad_norm=limit, **options)
    assert opt.grad_norm is None
    for _ in range(2):
        grads = {0: normal(rng, (9, 70)).T, 1: normal(rng, 3), 3: normal(rng, 40_001)}
        given = {i: grad.copy(order="K") for i, grad in grads.items()}
        opt.step([given.get(i) for i in range(4)])
        norm = np.sqrt(sum(np.sum(float64(grad) ** 2) for grad in grads.values()))
        assert opt.grad_norm == pytest.approx(norm, rel=1e-6)
        for i, grad in grads.items():
            np.testing.assert_array_equal(given[i], grad)
            refs[i].step(float64(grad) * min(1, limit / (norm + 1e-6)))
    for i, (weight, ref) in enumerate(zip(weights, refs, strict=True)):
        np.testing.assert_allclose(weight, ref.weight, rtol=2e-6, atol=1e-7)
        for name, expected in ref.state.items():
            np.testing.assert_allclose(
                state_of(opt, i)[name], expected, rtol=0, atol=2e-6 * np.abs(expected).max()
            )


@pytest.mark.parametrize("duplicates", ["sum", "sequential"])
def test_the_norm_spans_dtypes_and_merged_rows(duplicates):
    weights = [np.zeros((3, 1), np.float32), np.zeros(1, bfloat16)]
    opt = tvmopt.create("sgd", weights, lr=1, max_grad_norm=1, duplicates=duplicates)
    opt.step([Rows(np.array([2, 2]), np.array([[5], [-2]], np.float32)), np.array([4], bfloat16)])
    assert opt.grad_norm == pytest.approx(5)
    assert [weights[0][2, 0], exact_weight(opt, weights[1], 1)[0]] == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_the_norm_of_gradients_whose_squares_leave_float32(size):
    weight = np.zeros(100, np.float32)
    opt = tvmopt.create("sgd", [weight], lr=1, max_grad_norm=1, skip_nonfinite=True)
    assert opt.step([np.full(100, size, np.float32)]) is True
    assert opt.grad_norm == pytest.approx(10 * size, rel=1e-6, abs=0)
    np.testing.assert_allclose(weight, -min(size, 0.1), rtol=1e-6)


def test_clipping_alone_lets_nan_through():
    weights = [np.zeros(3, np.float32), np.zeros(3, np.float32)]
    opt = tvmopt.create("sgd", weights, max_grad_norm=1)
    assert opt.step([np.ones(3, np.float32), np.array([1, np.nan, 1], np.float32)]) is True
    assert np.isnan(opt.grad_norm) and np.isnan(weights).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_overflow_on_steps_1_and_3_equals_a_run_without_them(storage, rng):
    dtype, options = STORAGES[storage]
    weights = [normal(rng, 300, dtype), normal(rng, 5001, dtype)]
    steps = [[normal(rng, weight.shape, dtype) for weight in weights] for _ in range(5)]
    steps[0][1][-1], steps[2][0][0] = np.inf, np.nan
    expected = run("adamw", weights, [steps[1], *steps[3:]], **options)
    opt = tvmopt.create("adamw", weights, skip_nonfinite=True, **options)
    assert [opt.step(grads) for grads in steps] == [False, True, False, True, True]
    assert snapshot(opt, weights) == expected


def test_a_bad_value_is_found_anywhere():
    weight = np.zeros(70_003, np.float32)
    opt = tvmopt.create("sgd", [weight], skip_nonfinite=True, threads=3)
    for place in [*range(70), *range(70, 70_003, 997), *range(-70, 0)]:
        grad = np.ones(70_003, np.float32)
        grad[place] = -np.inf
        assert opt.step([grad]) is False, place
    assert not weight.any()


def test_a_skipped_step_leaves_rows_out_and_scalar_state_alone(rng):
    weights, out = [normal(rng, (4, 3))], np.zeros((4, 3), np.float32)
    opt = tvmopt.create("nadam", weights, skip_nonfinite=True)
    before = snapshot(opt, weights)
    assert opt.step([Rows(np.array([1]), np.full((1, 3), np.nan, np.float32))]) is False
    assert opt.step([np.full((4, 3), np.inf, np.float32)], out=[out]) is False
    assert snapshot(opt, weights) == before
    assert not out.any()


@pytest.mark.parametrize("then", ["resumed", "off for a step"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_momentum_that_a_skipped_step_turned_on_has_not_started(steps_before, then):
    weight, grad = np.zeros(3, np.float32), np.ones(3, np.float32)
    opt = tvmopt.create("sgd", [weight], dampening=0.5, skip_nonfinite=True)
    for _ in range(steps_before):
        opt.step([grad])
    before = snapshot(opt, [weight])
    assert opt.step([grad * np.inf], momentum=0.9) is False
    assert snapshot(opt, [weight]) == before
    opt.load_state_dict(opt.state_dict()) if then == "resumed" else opt.step([grad])
    opt.step([grad], momentum=0.9)
    assert state_of(opt)["momentum_buffer"].tolist() == [1] * 3  # undampened
