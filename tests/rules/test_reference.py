"""The references themselves, against torch in float64."""

import numpy as np
import pytest

from tests import reference

pytest.importorskip("torch")
from tests.rules.unfused import CLASSES, Unfused


def assert_agree(ref, peer):
    rounded = ref.rule in ("nadam", "asgd")  # torch keeps their scalars in float32
    np.testing.assert_allclose(ref.weight, peer.weight, rtol=0, atol=1e-7 if rounded else 1e-12)
    assert ref.state.keys() == peer.state.keys()
    for name, array in ref.state.items():
        np.testing.assert_allclose(
            array, peer.state[name], rtol=0, atol=1e-7 if name == "ax" else 1e-8, err_msg=name
        )


@pytest.mark.parametrize("rule", CLASSES)
def test_dense(rule):
    rng = np.random.default_rng(0)
    for options in map(dict, [{}, *reference.CASES[rule]]):
        weight = rng.normal(size=(6, 5))
        if rule == "adafactor" and "eps" not in options:
            options["eps"] = (2.0**-23, 1e-3)  # torch's default follows the dtype
        ref, peer = reference.Reference(rule, weight, **options), Unfused(rule, weight, **options)
        for step in range(12):
            grad = rng.normal(size=weight.shape) * 0.7**step
            ref.step(grad)
            peer.step(grad)
            assert_agree(ref, peer)


@pytest.mark.parametrize(("rule", "options"), [("sgd", {"dampening": 0.3}), ("rmsprop", {})])
def test_momentum_comes_and_goes(rule, options):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=7)
    ref, peer = reference.Reference(rule, weight, **options), Unfused(rule, weight, **options)
    if rule == "rmsprop":  # torch makes this buffer on the first step or never
        ref.step(weight, momentum=0.5)
        peer.step(weight, momentum=0.5)
    for momentum in [0, 0, 0.8, 0.5, 0, 0.8]:
        grad = rng.normal(size=7)
        ref.step(grad, momentum=momentum)
        peer.step(grad, momentum=momentum)
        assert_agree(ref, peer)


@pytest.mark.parametrize("rule", ["sparse_adam", "adagrad"])
def test_rows(rule):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(9, 5))
    ref, peer = reference.Reference(rule, weight, lr=0.1), Unfused(rule, weight, lr=0.1)
    for _ in range(5):
        indices, values = rng.integers(9, size=7), rng.normal(size=(7, 5))
        ref.step_rows(indices, values)
        peer.step_rows(indices, values)
        assert_agree(ref, peer)


@pytest.mark.parametrize("rule", reference.RULES)
def test_cases_move_every_option(rule):
    defaults = reference.DEFAULTS[rule]
    moved = {key for case in reference.CASES[rule] for key in case if case[key] != defaults[key]}
    assert moved == set(defaults)
    for case in reference.CASES[rule]:
        ref = reference.Reference(rule, np.ones((3, 2)), **case)
        ref.step(np.full((3, 2), 0.4))  # ADOPT's first step moves nothing
        assert np.all(ref.step(np.full((3, 2), 0.3)) != 0)
