"""Job tables are kept between steps. No sequence of calls may tell that from starting afresh each time."""

import numpy as np
import pytest

import tvmopt
from tests.harness import STORAGES, normal, snapshot
from tvmopt import PerParameter, Rows

SHAPES = [(6, 50), (6, 50), (4, 3), (5,), (0, 2)]


def gradient(rng, weight, habit, dense):
    """Mostly of the habitual form, so that tables are reused."""
    form = habit if rng.random() < 0.8 else rng.choice(["plain", "none", "transposed", "rows", "bad"])
    if form == "none":
        return None
    if form == "rows" and not dense and len(weight):
        return Rows(rng.integers(len(weight), size=3), normal(rng, (3, *weight.shape[1:]), weight.dtype))
    grad = normal(rng, weight.shape, weight.dtype)
    grad.flat[: int(form == "bad")] = np.inf
    return np.asfortranarray(grad) if form == "transposed" else grad


@pytest.mark.parametrize(("rule", "storage"), [("sgd", "float32"), ("adamw", "stochastic-8bit")])
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_calls_equals_a_new_optimizer_for_each(rule, storage, seed):
    rng, (dtype, options) = np.random.default_rng(seed), STORAGES[storage]
    options = {**options, "max_grad_norm": 5.0, "skip_nonfinite": True}
    options |= {"dampening": 0.5} if rule == "sgd" else {}
    weights = [normal(rng, shape, dtype) for shape in SHAPES]
    weights[1] = np.asfortranarray(weights[1])
    twins, outs = ([weight.copy(order="K") for weight in weights] for _ in range(2))
    opt = tvmopt.create(rule, weights, **options)
    state = earlier = opt.state_dict()
    for step in range(60):
        if step % 10 == 0:
            habits = rng.choice(["plain", "plain", "plain", "none", "transposed", "rows"], len(weights))
        if rng.random() < 0.1:
            state, earlier = earlier, state
            opt.load_state_dict(state)
        if step == 0 or rng.random() < 0.2:
            changes = {"lr": PerParameter(rng.random(len(weights)) / 10)}
            changes |= {"momentum": PerParameter(rng.choice([0, 0.9], len(weights)))} if rule == "sgd" else {}
        use_out = rng.random() < 0.2
        grads = [gradient(rng, *pair, dense=use_out) for pair in zip(weights, habits, strict=True)]
        twin_outs = [out.copy(order="K") for out in outs]

        fresh = tvmopt.create(rule, twins, **options)
        fresh.load_state_dict(state)
        expected = fresh.step(grads, out=twin_outs if use_out else None, **changes)
        assert opt.step(grads, out=outs if use_out else None, **changes) == expected
        assert snapshot(opt, weights + outs) == snapshot(fresh, twins + twin_outs), step
        # A row step changes the order in which the transposed weight's gradients are summed.
        assert opt.grad_norm == pytest.approx(fresh.grad_norm, rel=1e-14, nan_ok=True)
        state = fresh.state_dict()
