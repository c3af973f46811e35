"""Parameters that take turns having gradients, as in a mixture of experts."""

import weakref

import numpy as np
import pytest

import tvmopt
from tvmopt.runtime.step import engine


def test_any_pattern_of_missing_gradients_equals_fresh_optimizers(monkeypatch):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=40 + i).astype(("float64", "float32")[i % 2]) for i in range(12)]
    twins = [weight.copy() for weight in weights]
    optimizer = tvmopt.create("adamw", weights, max_grad_norm=1.0)
    state, plans, plan_type = optimizer.state_dict(), [], engine.Plan
    history = [
        [rng.normal(size=w.shape).astype(w.dtype) if rng.random() < 0.5 else None for w in weights]
        for _ in range(40)
    ]
    monkeypatch.setattr(engine, "Plan", lambda *args: plans.append(1) or plan_type(*args))
    for step, grads in enumerate(history):
        optimizer.step(grads, lr=0.1 / (1 + step))
    assert len(plans) < 8
    for step, grads in enumerate(history):
        fresh = tvmopt.create("adamw", twins, max_grad_norm=1.0)
        fresh.load_state_dict(state)
        fresh.step(grads, lr=0.1 / (1 + step))
        state = fresh.state_dict()
    for weight, twin in zip(weights, twins, strict=True):
        np.testing.assert_array_equal(weight, twin)


def test_a_resting_parameter_keeps_its_version_and_frees_its_gradient():
    torch = pytest.importorskip("torch")
    weights = [torch.ones(5), torch.ones(5)]
    optimizer, grad = tvmopt.create("sgd", weights, lr=0.5), torch.ones(5)
    optimizer.step([grad, None])
    alive = weakref.ref(grad)
    del grad
    optimizer.step([None, torch.ones(5)])
    optimizer.step([None, torch.ones(5)])
    assert alive() is None
    assert [weight._version for weight in weights] == [1, 2]
    optimizer.step([torch.ones(5), None])
    assert [weight.tolist() for weight in weights] == [[0.0] * 5] * 2


def test_a_returning_gradient_is_checked_again():
    weights = [np.ones(4, np.float32), np.ones(4, np.float32)]
    optimizer, grad = tvmopt.create("sgd", weights), np.ones(4, np.float32)
    optimizer.step([grad, None])
    optimizer.step([None, grad])
    with pytest.raises(tvmopt.InvalidValueError, match="overlaps"):
        optimizer.step([weights[1], grad])
    with pytest.raises(tvmopt.InvalidValueError, match="shape"):
        optimizer.step([grad[:3], None])
