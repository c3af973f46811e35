"""The docs' porting table against float64 models of the upstream calls, and upstream's accidents."""

from collections import defaultdict

import numpy as np
import pytest

import tvmopt
from tests.harness import bfloat16, exact_weight, normal, run, snapshot, state_of
from tests.reference import Reference, float64
from tests.rules.tables import documented
from tvmopt import PerParameter, Rows

# The table's placeholders. There are two parameters, and the models see them as the rows of one array.
X, ETA, WD, R, C, MU = 0.05, 0.4, 0.3, 0.6, 0.5, 0.8
PLACEHOLDERS = {"x": X, "e": ETA, "d": WD, "r": R, "c": C, "m": MU, "PerParameter": PerParameter}
LISTS = {"xs": [0.05, 0.2], "es": [0.4, 1.0], "ds": [0.3, 0.0]}
XS, ETAS, WDS = (np.array(values)[:, None] for values in LISTS.values())


# A model takes the weight, the gradient, its states and the step count, and returns the new weight.


def blend(s, name, value, keep):
    s[name] = keep * s[name] + (1 - keep) * value
    return s[name]


def adam_ratio(g, s, eps):
    return blend(s, "m", g, 0.9) / (np.sqrt(blend(s, "v", g * g, 0.999)) + eps)


def alpha(t):
    return X * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)


def adamw_update(w, g, s, lr, eta, wd, r=1, c=np.inf, eps=1e-8):
    return w - eta * (lr * adam_ratio(np.clip(r * g, -c, c), s, eps) + wd * w)


def adabelief_update(w, g, s, lr, eta, wd, r=1, c=np.inf, eps=1e-8):
    g = np.clip(r * g + wd * w, -c, c)
    m = blend(s, "m", g, 0.9)
    s["s"] = blend(s, "s", (g - m) ** 2, 0.999) + eps
    return w - eta * lr * m / (np.sqrt(s["s"]) + eps)


def cpp_sgd(w, g, s, t):
    s["b"] = MU * s["b"] - X * (g + WD * w)
    return w + s["b"]


def cpp_signum(w, g, s, t):
    return w - X * np.sign(blend(s, "b", g + WD * w, MU))


def cpp_rmsprop(w, g, s, t):
    g = g + WD * w
    s["b"] = 0.9 * s["b"] - X * g / np.sqrt(blend(s, "v", g * g, 0.9) - blend(s, "a", g, 0.9) ** 2 + 1e-8)
    return w + s["b"]


def cpp_adagrad(w, g, s, t):
    s["h"] += g * g
    return w - X * (g / np.sqrt(s["h"] + 1e-7) + WD * w)


def adadelta(g, s, rho, eps):
    u = g * np.sqrt(s["d"] + eps) / np.sqrt(blend(s, "a", g * g, rho) + eps)
    blend(s, "d", u * u, rho)
    return u


def ams_grad_updater(w, g, s, t):
    s["h"] = np.maximum(s["h"], blend(s, "v", g * g, 0.999))
    return w - alpha(t) * blend(s, "m", g, 0.9) / (np.sqrt(s["h"]) + 1e-8)


def contrib(title, update):
    """The Python class and the operator's forms."""
    name, single = update.__name__, lambda w, g, s, t: update(w, g, s, X, ETA, WD, R, C)
    return {
        f"MXNet `optimizer.{title}(learning_rate=x, wd=d)`": lambda w, g, s, t: update(
            w, g, s, 1, alpha(t), WD, eps=1e-6
        ),
        f"MXNet `{name}(..., r, lr=x, eta=e, wd=d, clip_gradient=c)`": single,
        f"MXNet `mp_{name}(..., r, lr=x, eta=e, wd=d, clip_gradient=c)`": single,
        f"MXNet `multi_{name}(..., r, lrs=xs, etas=es, wds=ds)`": lambda w, g, s, t: update(
            w, g, s, XS, ETAS, WDS, R
        ),
    }


def cpp(name, keys="lr=x, wd=d"):
    return f'MXNet C++ `Find("{name}")` with `{keys}`'


MODELS = {
    **contrib("AdamW", adamw_update),
    **contrib("AdaBelief", adabelief_update),
    "MXNet `optimizer.Adam(learning_rate=x, wd=d)`": lambda w, g, s, t: (
        w - alpha(t) * adam_ratio(g + WD * w, s, 1e-8)
    ),
    cpp("adam"): lambda w, g, s, t: w - X * adam_ratio(g + WD * w, s, 1e-8),
    cpp("sgd", "lr=x, wd=d, momentum=m"): cpp_sgd,
    cpp("ccsgd"): lambda w, g, s, t: w - X * (g + WD * w),
    cpp("signum", "lr=x, wd=d, momentum=m"): cpp_signum,
    cpp("rmsprop"): cpp_rmsprop,
    cpp("adagrad"): cpp_adagrad,
    cpp("adadelta", "wd=d"): lambda w, g, s, t: (1 - WD) * w - adadelta(g, s, 0.9, 1e-5),
    "libnd4j `ams_grad_updater(g, v, m, h, x, 0.9, 0.999, 1e-8)`": ams_grad_updater,
    "Caffe2 `Adadelta` or `SparseAdadelta` with `lr=-x`": lambda w, g, s, t: (
        w - X * adadelta(g, s, 0.95, 1e-5)
    ),
    "Caffe2 `AdadeltaOptimizer(alpha=x)`": lambda w, g, s, t: w - X * adadelta(g, s, 0.95, 1e-4),
    "Paddle `SGD(learning_rate=x)` on bfloat16": lambda w, g, s, t: float64((w - X * g).astype(bfloat16)),
}
PORTS = {
    upstream: (rule.strip("`"), keywords.strip("`"))
    for upstream, rule, keywords in documented("Upstream calls")
}


def test_the_table_has_every_call():
    assert PORTS.keys() == MODELS.keys()


@pytest.mark.parametrize("upstream", MODELS)
def test_the_table_gives_upstream_s_numbers(upstream, rng):
    rule, keywords = PORTS[upstream]
    dtype = bfloat16 if "bfloat16" in upstream else np.float16 if "mp_" in upstream else np.float64
    sizes = 10.0 ** rng.integers(-4, 1, (2, 60))  # small ones show a wrong epsilon
    weights = normal(rng, sizes.shape, dtype, sizes)
    opt = tvmopt.create(rule, list(weights), **eval(f"dict({keywords})", PLACEHOLDERS | LISTS))
    expected, states = float64(weights), defaultdict(float)
    for step, scale in enumerate([1, 1, 0.01, 0.01], start=1):
        grads = normal(rng, sizes.shape, dtype, sizes * scale)
        opt.step(list(grads))
        expected = MODELS[upstream](expected, float64(grads), states, step)
    actual = [float64(exact_weight(opt, weight, i)) for i, weight in enumerate(weights)]
    tolerance = 1e-11 if dtype == np.float64 else 4e-6
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * X)


@pytest.mark.parametrize("rule", ["mxnet.adamw", "mxnet.adabelief"])
@pytest.mark.parametrize("bad", [0, np.nan, np.inf, -np.inf])
def test_a_bad_rescale_grad_skips_the_step_and_its_count(rule, bad, rng):
    weights, grads = [normal(rng, 5) for _ in range(60)], [normal(rng, 5) for _ in range(60)]
    expected = run(rule, weights, [grads], correct_bias=True, rescale_grad=-2)
    opt = tvmopt.create(rule, weights, correct_bias=True)
    assert opt.step(grads, rescale_grad=np.array([bad], np.float32)) is False
    assert opt.step(grads, rescale_grad=np.array([-2], np.float32)) is True
    assert snapshot(opt, weights) == expected


@pytest.mark.parametrize("rule", ["mxnet.adamw", "mxnet.adagrad"])
@pytest.mark.parametrize("limit", [0, -1])
def test_clip_gradient_is_off_unless_positive(rule, limit, rng):
    weights, steps = [normal(rng, 9)], [[normal(rng, 9)]]
    assert run(rule, weights, steps, clip_gradient=limit) == run(rule, weights, steps)


def test_clip_gradient_bounds_infinity_and_passes_nan():
    weight = np.zeros(3, np.float32)
    tvmopt.create("mxnet.sgd", [weight], lr=1, clip_gradient=2).step(
        [np.array([np.inf, -np.inf, np.nan], "f")]
    )
    np.testing.assert_array_equal(weight, [-2, 2, np.nan])


@pytest.mark.parametrize("rule", ["mxnet.adamw", "mxnet.adabelief", "mxnet.adagrad", "mxnet.adadelta"])
def test_the_gradient_is_not_overwritten(rule):
    grad = np.ones(9, np.float32)
    tvmopt.create(rule, [np.ones(9, np.float32)], rescale_grad=0.5, clip_gradient=0.1).step([grad])
    assert np.all(grad == 1)


def test_a_tiny_learning_rate_still_moves():
    weight = np.zeros(1, np.float32)
    tvmopt.create("mxnet.sgd", [weight], lr=1e-7).step([np.ones(1, np.float32)])
    assert weight[0] == np.float32(-1e-7)


def test_nd4j_s_updater_returns_its_update_and_rests_at_lr_0(rng):
    weight, grad = np.zeros(50, np.float32), normal(rng, 50)
    opt, update = tvmopt.create("nd4j.amsgrad", [weight]), grad.copy()
    opt.step([update], out=[update])
    np.testing.assert_allclose(update, Reference("nd4j.amsgrad", weight).step(grad), rtol=1e-6)
    opt.step([grad], lr=0)
    assert not weight.any()


def test_caffe2_s_float16_sparse_adadelta_rounds_each_store_once(rng):
    weight, indices, values = normal(rng, (5, 40), np.float16), np.array([3, 3, 0, 3]), normal(rng, (4, 40))
    expected = {"w": weight.copy(), "a": np.zeros_like(weight), "d": np.zeros_like(weight)}
    for row, grad in zip(indices, float64(values), strict=True):
        s = {name: float64(array[row]) for name, array in expected.items()}
        s["w"] -= adadelta(grad, s, 0.95, 1e-2)
        for name, array in expected.items():
            array[row] = s[name]
    opt = tvmopt.create("caffe2.adadelta", [weight], lr=-1, epsilon=1e-2, weights="nearest", state="float16")
    opt.step([Rows(indices, values)])
    for name, actual in [("w", weight), ("a", state_of(opt)["moment"]), ("d", state_of(opt)["moment_delta"])]:
        np.testing.assert_array_equal(actual, expected[name])


def test_paddle_s_keyed_sgd_rounds_after_each_occurrence():
    table = np.ones((3, 2), bfloat16)
    opt = tvmopt.create(
        "sgd", [Rows(np.array([70, 5, 9]), table)], lr=1, weights="nearest", duplicates="sequential"
    )
    # An ulp is 1/128 here. Three steps of 3/8 ulp are each lost; three of 5/8 each count as one.
    opt.step([Rows(np.array([9, 9, 9]), (np.array([[-3, -5]] * 3) / 1024).astype(bfloat16))])
    assert table.tolist() == [[1, 1], [1, 1], [1, 1 + 3 / 128]]
