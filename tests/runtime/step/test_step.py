"""The forms that a step's arguments take."""

from collections import UserList

import numpy as np
import pytest
import tvm_ffi

import tvmopt
from tests.harness import STORAGES, assert_within, exact_weight, normal, run, snapshot, spacing, state_of
from tests.reference import Reference, float64


def test_a_dict_gives_the_result_of_a_list(rng):
    weights, grads = [normal(rng, 5), normal(rng, (2, 3))], [normal(rng, 5), normal(rng, (2, 3))]
    expected = run("adamw", weights, [grads], lr=tvmopt.PerParameter([0.1, 0.2]))
    named = dict(zip("ab", weights, strict=True))
    opt = tvmopt.create("adamw", named, lr=tvmopt.PerParameter({"b": 0.2, "a": 0.1}))
    opt.step({"b": grads[1], "a": grads[0]})
    assert [weight.tobytes() for weight in weights] == [expected[0], expected[1]]
    assert list(opt.state_dict()["state"]) == ["a", "b"]


def test_parameters_and_gradients_may_be_any_iterable(rng):
    weights = [normal(rng, 5), normal(rng, 3)]
    expected = run("adamw", weights, [[np.ones_like(weight) for weight in weights]])
    opt = tvmopt.create("adamw", iter(weights))
    opt.step(np.ones_like(weight) for weight in weights)
    assert snapshot(opt, weights) == expected


def test_torch_s_named_parameters_and_parameter_dicts():
    torch = pytest.importorskip("torch")
    model = torch.nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(3)})
    for params in (model, model.named_parameters()):
        tvmopt.create("sgd", params, lr=1).step({"b": torch.ones(3), "a": None})
    assert [model["a"].tolist(), model["b"].tolist()] == [[0] * 2, [-2] * 3]


def test_a_tuple_of_numbers_may_be_any_sequence(rng):
    weights, steps = [normal(rng, 5)], [[normal(rng, 5)], [normal(rng, 5)]]
    expected = run("adamw", weights, steps, betas=(0.5, 0.25))
    for betas in (UserList([0.5, 0.25]), np.array([0.5, 0.25])):
        assert run("adamw", weights, steps, betas=betas) == expected


@pytest.mark.parametrize("wrap", [np.asarray, tvm_ffi.from_dlpack])
def test_an_array_given_to_create_is_read_each_step(wrap):
    weight, lr = np.zeros(1, np.float32), np.ones(1)
    opt = tvmopt.create("sgd", [weight], lr=wrap(lr))
    for lr[0] in (1, 2, 4):
        opt.step([np.ones(1, np.float32)])
    assert weight[0] == -7


def test_each_parameter_counts_its_own_steps(rng):
    weights = [normal(rng, 50), normal(rng, 50)]
    refs = [Reference("nadam", weight, lr=0.1) for weight in weights]
    opt = tvmopt.create("nadam", weights, lr=0.1)
    for step in range(6):
        grads = [normal(rng, 50), None if step % 2 else normal(rng, 50)]
        opt.step(grads)
        for ref, weight, grad in zip(refs, weights, grads, strict=True):
            if grad is not None:
                ref.step(grad)
            np.testing.assert_allclose(weight, ref.weight, rtol=0, atol=2e-6)
    assert [state_of(opt, i)["step"] for i in range(2)] == [6, 3]
    before = snapshot(opt, weights)
    opt.step([None, None])
    assert snapshot(opt, weights) == before


def test_per_parameter_values_at_create_and_for_one_step():
    weights, grads = [np.zeros(3, np.float32) for _ in range(3)], [np.ones(3, np.float32)] * 3
    opt = tvmopt.create("sgd", weights, lr=tvmopt.PerParameter([1, 2, 4]))
    opt.step(grads)
    opt.step([grads[0], None, grads[2]], lr=tvmopt.PerParameter([8, 16, 32]))
    opt.step(grads, lr=64)
    opt.step(grads)
    assert [weight[0] for weight in weights] == [-74, -68, -104]


@pytest.mark.parametrize(
    "lr", [np.float32(0.5), np.array(0.5), np.array([0.5], np.float16), np.array([[0.5]])]
)
def test_a_hyperparameter_may_be_a_one_element_array(lr):
    weight = np.zeros(1, np.float32)
    opt = tvmopt.create("sgd", [weight], lr=lr)
    opt.step([np.ones(1, np.float32)])
    opt.step([np.ones(1, np.float32)], lr=lr * 4)
    assert weight[0] == -2.5


def test_an_array_given_to_step_is_read_each_time():
    weight, lr = np.zeros(1, np.float32), np.ones(1)
    opt = tvmopt.create("sgd", [weight])
    for lr[0] in (1, 2, 4):
        opt.step([np.ones(1, np.float32)], lr=lr)
    assert weight[0] == -7


def test_a_schedule_needs_no_new_kernel(adamw_bundle, rng):
    weight = normal(rng, 50)
    ref, opt = (
        Reference("adamw", weight),
        tvmopt.load(adamw_bundle).create("adamw", [weight]),
    )  # cannot compile
    for step in range(1, 6):
        grad, changes = normal(rng, 50), {"lr": 0.1 / step, "betas": (0.9 / step, 0.99 / step)}
        opt.step([grad], **changes, weight_decay=step % 2, maximize=step == 3)
        ref.step(grad, **changes, weight_decay=step % 2, maximize=step == 3)
    np.testing.assert_allclose(weight, ref.weight, rtol=0, atol=2e-6)


@pytest.mark.parametrize("into", ["fresh", "gradient", "strided"])
@pytest.mark.parametrize("storage", ["float32", "split"])
def test_out_takes_the_amounts_and_the_weights_stay(storage, into, rng):
    dtype, options = STORAGES[storage]
    weight = normal(rng, (37, 41), dtype)
    start, ref, opt = weight.copy(), Reference("adamw", weight), tvmopt.create("adamw", [weight], **options)
    for _ in range(3):
        grad = normal(rng, weight.shape, dtype)
        ref.weight = float64(start)
        amount = ref.step(grad)
        out = {"fresh": np.empty_like(grad), "gradient": grad, "strided": np.empty((41, 37), dtype).T}[into]
        assert opt.step([grad], out=[out]) is True
        assert_within(out, amount, 1e-6 * np.abs(amount).max() + spacing(amount, dtype) / 2, "amount")
    np.testing.assert_array_equal(float64(exact_weight(opt, weight)), float64(start))
    np.testing.assert_allclose(state_of(opt)["exp_avg_sq"], ref.state["exp_avg_sq"], rtol=1e-6)


def test_out_with_a_reduction(rng):
    weight, grad = normal(rng, 999), normal(rng, 999)
    amount = Reference("lamb", weight).step(grad)
    tvmopt.create("lamb", [weight]).step([grad], out=[grad])
    np.testing.assert_allclose(grad, amount, rtol=1e-6)


def test_a_gradient_may_change_dtype_between_steps(rng):
    dtype, options = STORAGES["split"]
    weights, grad = [normal(rng, 70, dtype)], normal(rng, 70, dtype)
    mixed = run("adamw", weights, [[grad], [grad.astype(np.float32)], [grad]], **options)
    assert mixed == run("adamw", weights, [[grad]] * 3, **options)
