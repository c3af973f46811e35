import jax
import numpy as np

import tvmopt
from tests.harness import normal
from tests.products.reference import STEPS
from tests.reference import Reference, float64

SHAPES = {"dense": {"bias": (5,), "kernel": (3, 5)}, "scale": ()}


def problem(rng, shapes=SHAPES, dtype=np.float32, steps=3):
    """A tree of weights, and one of gradients for each step."""
    params, *grads = (
        jax.tree.map(lambda shape: normal(rng, shape, dtype), shapes, is_leaf=lambda x: type(x) is tuple)
        for _ in range(steps + 1)
    )
    return params, grads


def fused(opt, params, steps):
    state, step = opt.init(params), jax.jit(opt.step)
    for grads in steps:
        params, state = step(params, grads, state)
    return params, state


def through_updates(opt, params, steps):
    """Applies them in NumPy, since XLA might fuse that with a product in the transformation."""
    state, update = opt.init(params), jax.jit(opt.update)
    for grads in steps:
        updates, state = update(grads, state, params)
        params = jax.tree.map(lambda x, u: np.asarray(x + np.asarray(u)).astype(x.dtype), params, updates)
    return params, state


def in_python(rule, params, steps, **options):
    weights = [np.array(x) for x in jax.tree.leaves(params)]
    opt = tvmopt.create(rule, weights, **options)
    for grads in steps:
        opt.step(jax.tree.leaves(grads))
    return weights


def in_float64(rule, params, steps, **options):
    """For a list of one weight."""
    weight, state = float64(params[0]), {}
    if rule in STEPS:
        for [grad] in steps:
            weight = STEPS[rule](weight, float64(grad), state, **options)
        return [weight]
    reference = Reference(rule, weight, **options)
    for [grad] in steps:
        reference.step(grad)
    return [reference.weight]


def bits(tree):
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


def assert_close(found, expected, tolerance=2e-6):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
