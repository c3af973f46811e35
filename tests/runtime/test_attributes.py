"""Options read and assigned as an optimizer's attributes."""

import numpy as np
import pytest

import tvmopt
from tests.harness import normal, refused, run, snapshot


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        ("adamw", "lr", 0.25),
        ("adamw", "betas", [0.5, 0.6]),
        ("adamw", "lr", tvmopt.PerParameter([0.25])),
        ("sgd", "momentum", 0.5),
        ("sgd", "max_grad_norm", 0.125),
    ],
)
def test_an_assignment_is_as_good_as_the_keyword(rule, name, value, rng):
    weight, steps = normal(rng, 9), [[normal(rng, 9)] for _ in range(2)]
    expected, unchanged = run(rule, [weight], steps, **{name: value}), run(rule, [weight], steps)
    opt = tvmopt.create(rule, [weight])
    setattr(opt, name, value)
    for grads in steps:
        opt.step(grads)
    assert snapshot(opt, [weight]) == expected != unchanged


def test_a_rate_is_read_back_and_changed_between_steps():
    weight, grads = np.zeros(3, np.float32), [np.ones(3, np.float32)]
    opt = tvmopt.create("sgd", [weight], lr=8)
    opt.step(grads)
    opt.lr *= 0.5
    opt.step(grads, lr=1)
    opt.step(grads)
    assert (opt.lr, opt.momentum, weight[0]) == (4, 0, -13)


@pytest.mark.parametrize(
    ("name", "value", "builtin", "words"),
    [
        ("lr", -1, ValueError, "lr"),
        ("threads", 0, ValueError, "threads"),
        ("state", "8bit", AttributeError, "fixed"),
        ("initial_accumulator_value", 2.0, AttributeError, "fixed"),
        ("learning_rate", 0.1, AttributeError, "lr"),
        ("weightdecay", 0.1, AttributeError, "weight_decay"),
    ],
)
def test_what_would_not_take_effect_is_refused(name, value, builtin, words):
    weight = np.zeros(3, np.float32)
    opt = tvmopt.create("adagrad", [weight], lr=2)
    with refused(builtin, words):
        setattr(opt, name, value)
    opt.step([np.ones(3, np.float32)])
    assert opt.lr == 2 and np.allclose(weight, -2)


def test_a_program_may_keep_its_own_attributes():
    opt = tvmopt.create("sgd", [np.zeros(3, np.float32)])
    with pytest.warns(UserWarning, match="steps ignore it"):
        opt.label = "encoder"
    assert opt.label == "encoder"
