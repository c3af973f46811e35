"""How 16-bit weights are widened and rounded. SGD at lr=1 from -0.0 stores the negated gradient."""

import ml_dtypes
import numpy as np
import pytest

import tvmopt
from tests.harness import WEIGHT_FORMATS, assert_within, bfloat16, exact_weight, normal, spacing, state_of
from tests.reference import Reference, float64

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered:RuntimeWarning")

NARROW = [name for name, (_, mode) in WEIGHT_FORMATS.items() if mode]
HIDDEN = ["bfloat16-split", "bfloat16-master", "float16-master"]
both_dtypes = pytest.mark.parametrize("dtype", [bfloat16, np.float16])


def patterns(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def boundaries(dtype):
    """Every 16-bit value and every midpoint, the one before infinity too, with the float32 on each side."""
    values = float64(patterns(dtype)[: 2**15])
    finite = values[np.isfinite(values)]
    points = np.concatenate([values, finite + spacing(finite, dtype) / 2]).astype(np.float32).view(np.uint32)
    # NaNs whose set bits would all be dropped, or would carry into the sign.
    awkward = np.array([0x7F800001, 0x7F807FFF, 0x7FFFFFFF, 0x7F7FFFFF], np.uint32)
    bits = np.concatenate([points - 1, points, points + 1, awkward])
    return np.concatenate([bits, bits ^ 0x80000000]).view(np.float32)


def assert_identical(actual, expected):
    """Bit for bit, except that any NaN equals any other."""
    assert actual.dtype == expected.dtype
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), nan)
    np.testing.assert_array_equal(
        actual[~nan].view(f"u{actual.itemsize}"), expected[~nan].view(f"u{actual.itemsize}")
    )


def store(values, dtype, mode, **options):
    weight = np.full(values.shape, -0.0, dtype)
    opt = tvmopt.create("sgd", [weight], lr=1, weights=mode, **options)
    opt.step([-values])
    return opt, weight


@pytest.mark.parametrize("name", NARROW)
def test_every_pattern_survives_a_step_of_zero(name):
    dtype, mode = WEIGHT_FORMATS[name]
    weight = patterns(dtype)
    tvmopt.create("sgd", [weight], lr=1, weights=mode).step([np.zeros(weight.shape, np.float32)])
    assert_identical(weight, patterns(dtype))


@both_dtypes
def test_every_gradient_pattern_widens_exactly(dtype):
    values = patterns(dtype)
    assert_identical(store(values, dtype, "nearest")[1], values)


@both_dtypes
@pytest.mark.parametrize("mode", ["nearest", "master"])
def test_rounding_ties_to_even(dtype, mode):
    values = boundaries(dtype)
    opt, weight = store(values, dtype, mode)
    assert_identical(weight, values.astype(dtype))
    if mode == "master":
        assert_identical(exact_weight(opt, weight), values)


def test_split_ties_away_from_zero_and_loses_nothing():
    values = boundaries(bfloat16)
    values = values[~(np.abs(values) < 2.0**-134) | (values == 0)]
    visible = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(bfloat16)
    visible[np.isnan(values)] = np.nan
    opt, weight = store(values, bfloat16, "split")
    for _ in range(2):  # as stored, then as the kernel reads it back
        assert_identical(weight, visible)
        assert_identical(exact_weight(opt, weight), values)
        opt.step([np.zeros_like(values)])


@both_dtypes
def test_stochastic_rounding_picks_a_neighbour(dtype):
    values = boundaries(dtype)
    weight = store(values, dtype, "stochastic")[1]
    exact = (values.astype(dtype).astype(np.float32) == values) | np.isnan(values)
    assert_identical(weight[exact], values[exact].astype(dtype))
    inside = np.abs(values) <= float(ml_dtypes.finfo(dtype).max)
    wanted = float64(values[inside])
    assert np.all(np.abs(float64(weight[inside]) - wanted) < spacing(wanted, dtype))
    assert np.array_equal(np.signbit(weight[inside]), np.signbit(wanted))


@both_dtypes
@pytest.mark.parametrize("base", [1.0, -3.0, 2.0**-20])  # the last is subnormal in float16
@pytest.mark.parametrize("share", [2**-8, 0.25, 0.875])
def test_stochastic_rounding_is_unbiased(dtype, base, share):
    count, gap = 2**17, np.copysign(spacing(base, dtype), base)
    weight = store(np.full(count, base + share * gap, np.float32), dtype, "stochastic")[1]
    rounded_up = np.mean((float64(weight) - base) / gap)
    assert abs(rounded_up - share) < 5 * np.sqrt(share * (1 - share) / count)


def test_random_bits_differ_by_seed_step_parameter_and_element():
    count = 2**14

    def coin_flips(seed):
        weights = [np.ones(count, bfloat16), np.ones(count, bfloat16)]
        opt = tvmopt.create("sgd", weights, lr=1, weights="stochastic", seed=seed)
        for _ in range(2):
            opt.step([np.full(count, -(2.0**-8), np.float32)] * 2)
            for weight in weights:
                yield float64(weight) > 1
                weight[:] = 1

    flips = [*coin_flips(0), *coin_flips(1), *coin_flips(2**32)]
    assert np.array_equal(flips[:4], list(coin_flips(0)))
    flips += [np.roll(flips[0], shift) for shift in (1, 2, 16, 256, 4096)]
    assert np.abs(np.corrcoef(flips) - np.eye(len(flips))).max() < 5 / np.sqrt(count)


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_bits_reproduce_the_float32_run(name, rng):
    dtype, mode = WEIGHT_FORMATS[name]
    narrow = normal(rng, 5003, dtype)
    wide = narrow.astype(np.float32)
    opt, twin = tvmopt.create("adamw", [narrow], weights=mode), tvmopt.create("adamw", [wide])
    for _ in range(50):
        grad = normal(rng, 5003, dtype)
        opt.step([grad])
        twin.step([grad.astype(np.float32)])
    assert_identical(exact_weight(opt, narrow), wide)
    assert_identical(state_of(opt)["exp_avg_sq"], state_of(twin)["exp_avg_sq"])


@pytest.mark.parametrize(("dtype", "name"), [(bfloat16, "weight_low"), (np.float16, "weight_master")])
def test_default_modes(dtype, name):
    assert name in state_of(tvmopt.create("adamw", [np.ones(3, dtype)]))


@pytest.mark.parametrize("name", [*HIDDEN, "bfloat16-stochastic"])
def test_small_decay_is_not_rounded_away(name):
    dtype, mode = WEIGHT_FORMATS[name]
    weight = np.ones(4096, dtype)
    state = "8bit" if mode == "stochastic" else "float32"
    opt = tvmopt.create("adamw", [weight], lr=1e-3, weight_decay=0.01, weights=mode, state=state)
    for _ in range(1000):
        opt.step([np.zeros_like(weight)])
    assert float64(exact_weight(opt, weight)).mean() == pytest.approx((1 - 1e-5) ** 1000, abs=5e-4)


EDITS = {
    "pruned": lambda weight, rng: np.where(rng.random(weight.shape) < 0.5, 0, weight),
    "masked": lambda weight, rng: weight * (rng.random(weight.shape) < 0.5),  # leaves negative zeros
    "clamped": lambda weight, rng: np.clip(weight, -0.25, 0.25),
    "reloaded": lambda weight, rng: normal(
        rng, weight.shape, scale=10.0 ** rng.integers(-6, 3, weight.shape)
    ),
    "negated": lambda weight, rng: -weight,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", HIDDEN)
def test_a_weight_changed_between_steps_is_followed(name, edit, rng):
    dtype, mode = WEIGHT_FORMATS[name]
    opt, weight = store(normal(rng, 5000), dtype, mode)
    old, old_exact = weight.copy(), exact_weight(opt, weight)
    weight[:] = edited = EDITS[edit](weight.astype(np.float32), rng).astype(dtype)

    opt.step([np.zeros(5000, np.float32)])
    exact, wanted = exact_weight(opt, weight), float64(edited)
    np.testing.assert_array_equal(float64(weight), wanted)
    assert_within(exact, wanted, np.where(wanted == 0, 0, spacing(wanted, dtype) / 2), "exact weight")
    assert_identical(exact[old == edited], old_exact[old == edited])

    grad, ref = normal(rng, 5000), Reference("sgd", exact, lr=1)
    opt.step([grad])
    ref.step(grad)
    np.testing.assert_allclose(exact_weight(opt, weight), ref.weight, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.heavy
def test_more_than_two_billion_elements():
    count = 2**31 + 17
    # Untouched pages of the gradient cost no memory.
    weight, grad = np.zeros(count, bfloat16), np.zeros(count, bfloat16)
    grad[:40] = grad[-40:] = np.arange(1, 41)
    tvmopt.create("sgd", [weight], lr=1, weights="nearest").step([grad])
    for end in (weight[:40], weight[-40:]):
        assert end.tolist() == list(range(-1, -41, -1))
    assert np.count_nonzero(weight.view(np.uint16)) == 80
