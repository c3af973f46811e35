"""`update` beside optax's own rules, and inside its combinators and their users."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tvmopt.jax
from tests.harness import bfloat16
from tests.jax.support import assert_close, bits, fused, problem, through_updates

ours = tvmopt.jax.optimizer
WARM = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 6)
# optax computes 1 - beta**t in float32, which betas near 1 would leave with few digits.
BETAS, THEIR_BETAS = {"betas": (0.8, 0.7)}, {"b1": 0.8, "b2": 0.7}
TWINS = {
    "adamw": ({"weight_decay": 0.1, **BETAS}, optax.adamw(WARM, weight_decay=0.1, **THEIR_BETAS)),
    "adam": (BETAS, optax.adam(WARM, **THEIR_BETAS)),
    "adamax": (BETAS, optax.adamax(WARM, **THEIR_BETAS)),
    "sgd": ({"momentum": 0.9, "nesterov": True}, optax.sgd(WARM, 0.9, nesterov=True)),
    "lion": ({"weight_decay": 0.1, **BETAS}, optax.lion(WARM, weight_decay=0.1, **THEIR_BETAS)),
    "lamb": ({"weight_decay": 0.1, "eps": 1e-6, **BETAS}, optax.lamb(WARM, weight_decay=0.1, **THEIR_BETAS)),
    "adabelief": (
        {"eps": 1e-8, "eps_root": 1e-4, "weight_decay": 0, **BETAS},
        optax.adabelief(WARM, eps=1e-8, eps_root=1e-4, **THEIR_BETAS),
    ),
}


def assert_alike(rng, make, steps=4):
    """`make` builds a transformation around AdamW, once with each library's."""
    params, grads = problem(rng, steps=steps)
    found, _ = through_updates(make(ours("adamw", lr=WARM, **TWINS["adamw"][0])), params, grads)
    assert_close(found, through_updates(make(TWINS["adamw"][1]), params, grads)[0])


@pytest.mark.parametrize("rule", [pytest.param(x, marks=[pytest.mark.slow] * (x != "adamw")) for x in TWINS])
def test_a_rule_matches_optaxs(rule, rng):
    (params, steps), (options, theirs) = problem(rng, steps=6), TWINS[rule]
    expected, _ = through_updates(theirs, params, steps)
    for run in (fused, through_updates):
        assert_close(run(ours(rule, lr=WARM, **options), params, steps)[0], expected)


def test_chain_and_multi_transform(rng):
    labels = {"dense": {"bias": "plain", "kernel": "tested"}, "scale": "tested"}

    def make(opt):
        chained = optax.chain(optax.clip_by_global_norm(1.0), opt, optax.scale(0.5))
        return optax.multi_transform({"tested": chained, "plain": optax.sgd(0.1), "unused": opt}, labels)

    assert_alike(rng, make)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda x: optax.MultiSteps(x, 2), lambda x: optax.apply_if_finite(x, 1)])
def test_wrappers(rng, make):
    assert_alike(rng, make, steps=6)


@pytest.mark.slow
def test_injected_hyperparameters(rng):
    params, steps = problem(rng)
    injected = optax.inject_hyperparams(lambda lr: ours("adamw", lr=lr))(WARM)
    expected, _ = through_updates(ours("adamw", lr=WARM), params, steps)
    assert_close(through_updates(injected, params, steps)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["split", "master", "stochastic", "nearest"])
def test_updates_of_16_bit_weights_keep_small_steps(weights):
    opt, start = ours("adamw", lr=1e-3, weights=weights), jnp.ones(4096, bfloat16)

    def one(_, carried):
        updates, state = opt.update(jnp.zeros(4096), carried[1], carried[0])
        return optax.apply_updates(carried[0], updates), state

    found, _ = jax.lax.fori_loop(0, 1000, one, (start, opt.init(start)))
    assert bits(found) == bits(fused(opt, start, [jnp.zeros(4096)] * 1000)[0])
    assert np.asarray(found, float).mean() == pytest.approx(1 if weights == "nearest" else 0.99, abs=2e-3)


@pytest.mark.slow
@pytest.mark.heavy
def test_flax_and_orbax(tmp_path):
    nnx, checkpoint = pytest.importorskip("flax.nnx"), pytest.importorskip("orbax.checkpoint")
    from flax import serialization
    from flax.training.train_state import TrainState

    x = jnp.arange(12.0).reshape(4, 3)

    def with_nnx(opt):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, opt, wrt=nnx.Param)
        step = nnx.jit(lambda model, own: own.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model)))
        for _ in range(4):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    def with_train_state(opt):
        state = TrainState.create(apply_fn=None, params={"w": x, "b": x[0]}, tx=opt)
        for _ in range(4):
            state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
        return serialization.from_bytes(state, serialization.to_bytes(state)).params

    for train in (with_nnx, with_train_state):
        assert_close(train(ours("adamw", lr=WARM, **TWINS["adamw"][0])), train(TWINS["adamw"][1]))

    params, opt = {"w": x.astype(bfloat16), "b": x[0]}, ours("adamw", state="8bit")
    _, state = fused(opt, params, [params])
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", state)
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "state", opt.init(params))
    assert bits(opt.step(params, params, restored)) == bits(opt.step(params, params, state))


@pytest.mark.slow
@pytest.mark.heavy
def test_the_benchmark_runs(capsys):
    from benchmarks.jax import CASES, main

    main(["--quick", "--rounds", "1"])
    assert capsys.readouterr().out.count("\n| ada") == len(CASES)
