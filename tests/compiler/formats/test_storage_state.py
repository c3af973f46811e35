"""Narrow state: range, rounding, drift and size."""

import numpy as np
import pytest

import tvmopt
from tests.harness import STATE_FORMATS, STORAGES, Checked, assert_within, bfloat16, normal, spacing, state_of
from tests.reference import float64

NARROW = STATE_FORMATS[1:]
BLOCK = 256


def decoded(opt, name):
    return float64(state_of(opt, float32=True)[name])


def holding(grad, state):
    """With both betas 0, AdamW stores the gradient in its signed state and the square in the other."""
    opt = tvmopt.create("adamw", [np.zeros(len(grad), np.float32)], betas=(0, 0), state=state)
    opt.step([np.asarray(grad, np.float32)])
    return opt


@pytest.mark.parametrize("state", ["bfloat16", "float16"])
def test_every_normal_16_bit_pattern_is_kept(state):
    values = np.arange(2**16, dtype=np.uint16).view(state).astype(np.float32)
    values = values[np.isfinite(values)]
    values = values[np.abs(values) >= 2.0**-126]
    np.testing.assert_array_equal(decoded(holding(values, state), "exp_avg"), values)


@pytest.mark.parametrize("state", NARROW)
def test_rounding_is_unbiased_and_picks_a_neighbour(state):
    count = 2**16
    opt = holding(np.full(count, -1.3), state)
    for name, wanted in [("exp_avg", -1.3), ("exp_avg_sq", 1.69)]:
        stored, gap = decoded(opt, name), spacing(np.full(count, wanted), state)
        assert len(np.unique(stored)) == 2
        assert_within(stored, np.full(count, wanted), gap, name)
        assert abs(stored.mean() - wanted) < 5 * gap[0] / 2 / np.sqrt(count)


@pytest.mark.parametrize("state", NARROW)
def test_two_states_round_independently(state):
    opt = holding(np.full(2**16, 1.3), state)
    assert abs(np.corrcoef(decoded(opt, "exp_avg"), decoded(opt, "exp_avg_sq"))[0, 1]) < 5 / 2**8


@pytest.mark.parametrize("state", STATE_FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_element_stays_so_and_spares_its_neighbours(state, bad, rng):
    grad = normal(rng, 600)
    grad[300] = bad
    stored, others = decoded(holding(grad, state), "exp_avg"), np.isfinite(grad)
    assert not np.isfinite(stored[300])
    wanted = float64(grad[others])
    assert_within(stored[others], wanted, spacing(wanted, state), "neighbours")


def test_float16_state_saturates():
    opt = holding([1e5, -1e5, 1000], "float16")
    assert decoded(opt, "exp_avg").tolist() == [65504, -65504, 1000]
    assert decoded(opt, "exp_avg_sq").tolist() == [65504] * 3


@pytest.mark.parametrize("state", ["float16", "8bit"])
def test_a_tiny_second_moment_never_rounds_to_zero(state):
    stored = decoded(holding([1.0, 0.0, *[1e-12] * 200], state), "exp_avg_sq")
    assert stored[1] == 0
    assert np.all(stored[2:] > 0)


def test_8_bit_blocks_have_their_own_scales(rng):
    scales = np.repeat([1e-17, 1e-6, 0, 1, 1e17, 1e-3], BLOCK)[:-100]
    grad = float64(normal(rng, scales.shape, scale=scales))
    opt = holding(grad, "8bit")
    for name, wanted in [("exp_avg", grad), ("exp_avg_sq", grad**2)]:
        for start in range(0, len(grad), BLOCK):
            part = wanted[start : start + BLOCK]
            bound = spacing(part, "8bit") + 2.0**-126
            assert_within(decoded(opt, name)[start : start + BLOCK], part, bound, f"{name} from {start}")


@pytest.mark.parametrize("storage", STORAGES)
def test_zero_and_large_gradients(storage, rng):
    dtype, options = STORAGES[storage]
    checked = Checked("adamw", normal(rng, 700, dtype), **options)
    for value in [0, 0, 1000, 0]:
        checked.step(np.full(700, value, dtype))


@pytest.mark.parametrize("state", NARROW)
def test_the_second_moment_decays_at_beta_0_999(state):
    opt, zeros = holding(np.ones(16 * BLOCK), state), np.zeros(16 * BLOCK, np.float32)
    for _ in range(1000):
        opt.step([zeros], betas=(0.9, 0.999))
    assert decoded(opt, "exp_avg_sq").mean() == pytest.approx(0.999**1000, rel=0.03)


@pytest.mark.parametrize("state", ["float32", "bfloat16", "8bit"])
def test_momentum_reaches_zero_without_passing_through_subnormals(state):
    opt, zeros = holding(np.ones(40), state), np.zeros(40, np.float32)
    for _ in range(1000):
        opt.step([zeros], betas=(0.9, 0.999))
        momentum = decoded(opt, "exp_avg")
        assert np.all((momentum == 0) | (momentum >= 2.0**-126))
    assert not momentum.any()


@pytest.mark.parametrize("state", ["bfloat16", "8bit"])
@pytest.mark.parametrize("rule", ["adamw", "adagrad", "amsgrad"])
def test_2000_steps_move_within_5_percent_of_float32(rule, state, rng):
    # Axes: the gradient's size, blocks, and in each block a large half beside one 1,000 times smaller.
    sizes = 10.0 ** np.arange(-2, -7, -1)[:, None, None, None] * np.array([1, 1e-3])[:, None]
    shape = (5, 4, 2, BLOCK // 2)
    noise = normal(rng, (101, *shape))
    weights = {name: np.zeros(shape, np.float32) for name in ("float32", state)}
    opts = [tvmopt.create(rule, [w], state=name, lr=1e-3, eps=1e-12) for name, w in weights.items()]
    for step in range(2000):
        shrink = 1 if step < 1000 else 0.3  # so that AMSGrad's maximum matters
        grad = (sizes * shrink * (1 + noise[rng.integers(101)])).astype(np.float32)
        for opt in opts:
            opt.step([grad])
    moved = {name: weight.mean(axis=(1, 3)) for name, weight in weights.items()}
    assert np.all(moved["float32"] < -0.01)
    np.testing.assert_allclose(moved[state], moved["float32"], rtol=0.05)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (np.float32, {}, 16),
        (bfloat16, {"weights": "master"}, 16),
        (bfloat16, {"weights": "split"}, 14),
        (bfloat16, {"weights": "nearest", "state": "bfloat16"}, 8),
        (bfloat16, {"weights": "stochastic", "state": "8bit"}, 6 + 2 / BLOCK),
    ],
)
def test_bytes_a_parameter_with_its_gradient(dtype, options, expected):
    weight = np.ones((300, BLOCK), dtype)
    opt = tvmopt.create("adamw", [weight], **options)
    opt.step([np.ones_like(weight)])
    assert (2 * weight.nbytes + opt.state_bytes) / weight.size == expected
    assert opt.state_bytes == sum(x.nbytes for x in state_of(opt).values() if np.ndim(x))


@pytest.mark.parametrize(
    ("rule", "options", "dtypes"),
    [
        ("amsgrad", {}, {"exp_avg": "uint8", "exp_avg_sq": "bfloat16"}),
        ("rmsprop", {"centered": True}, {"square_avg": "float32", "grad_avg": "float32"}),
        ("mxnet.rmsprop", {}, {"n": "float32", "g": "float32", "delta": "uint8"}),
        ("rowwise_adagrad", {}, {"sum": "float32"}),
    ],
)
def test_states_that_noise_would_bias_keep_more_bits(rule, options, dtypes):
    entry = state_of(tvmopt.create(rule, [np.ones((4, 4), np.float32)], state="8bit", **options))
    assert {name: entry[name].dtype.name for name in dtypes} == dtypes
