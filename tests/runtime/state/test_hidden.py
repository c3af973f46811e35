"""Hidden bits that a checkpoint has in another format than the optimizer that loads it."""

import numpy as np
import pytest

import tvmopt
from tests.harness import bfloat16, exact_weight, normal


def trained(rng, dtype, weights):
    weight = normal(rng, (20, 15), dtype)
    opt = tvmopt.create("adamw", [weight], weights=weights)
    opt.step([normal(rng, weight.shape, dtype)])
    return opt, weight


@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ((bfloat16, "split"), (bfloat16, "master")),
        ((bfloat16, "split"), (np.float32, None)),
        ((bfloat16, "split"), (np.float64, None)),
        ((np.float16, "master"), (np.float32, None)),
    ],
)
def test_the_exact_weight_arrives_in_either_order(saved_as, loaded_as, weights_first, rng):
    saved, visible = trained(rng, *saved_as)
    weight = np.array(visible if weights_first else np.ones_like(visible), loaded_as[0], order="F")
    opt = tvmopt.create("adamw", [weight], weights=loaded_as[1], lr=0)
    opt.load_state_dict(saved.state_dict())
    if not weights_first:
        weight[...] = visible
    opt.step([np.zeros_like(weight)], out=[np.zeros_like(weight)])
    np.testing.assert_array_equal(weight, visible)
    opt.step([np.zeros_like(weight)])
    np.testing.assert_array_equal(exact_weight(opt, weight), exact_weight(saved, visible))


def test_a_tie_that_was_rounded_to_even_loads_before_its_weight():
    exact = np.array([1 + 2**-8], np.float32)
    weight = np.zeros(1, bfloat16)
    opt = tvmopt.create("adamw", [weight], lr=0)
    saved = opt.state_dict(float32=True)
    saved["state"][0]["weight_master"] = exact
    opt.load_state_dict(saved)
    weight[...] = exact
    opt.step([np.zeros_like(weight)])
    np.testing.assert_allclose(exact_weight(opt, weight), exact, rtol=2**-23)


@pytest.mark.parametrize("saved_as", [(bfloat16, "split"), (np.float16, "master")])
def test_wide_weights_from_elsewhere_take_no_hidden_bits(saved_as, rng):
    saved, weight = trained(rng, *saved_as)[0], normal(rng, (20, 15))
    weight[0] = 8
    opt, start = tvmopt.create("adamw", [weight], lr=0), weight.copy()
    opt.load_state_dict(saved.state_dict())
    opt.step([np.zeros_like(weight)])
    np.testing.assert_array_equal(weight, start)
