import numpy as np
import pytest

import tvmopt
from tests.compiler.stages.nested import nested_rule, nested_step
from tests.harness import normal, state_of
from tvmopt.compiler.front.kernel import describe
from tvmopt.runtime.abi.spec import Spec


def test_each_level_of_sums_adds_two_passes():
    names = [each.name for each in describe(nested_rule(), Spec("nested")).layout.passes]
    own = [f"{kind}{stage}" for stage in (1, 2, 3) for kind in ("reduce", "combine")]
    assert names == ["measure", "total", "prepare", *own, "update"]


@pytest.mark.parametrize("stride", [1, 2])
def test_reductions_nest(stride, rng):
    weight = normal(rng, (901, 333 * stride), np.float64, 1e-6)[:, ::stride]
    opt, expected = tvmopt.create(nested_rule(), [weight], threads=2, skip_nonfinite=True), weight.copy()
    spread = size = 0
    for _ in range(2):
        grad = normal(rng, weight.shape, np.float64)
        opt.step([grad])
        expected, spread, size = nested_step(expected, grad, spread, size)
    np.testing.assert_allclose(weight, expected, rtol=0, atol=1e-18)
    assert state_of(opt)["size"] == pytest.approx(size, rel=1e-13)
