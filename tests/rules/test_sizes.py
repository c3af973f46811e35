"""Large rules compile in proportion to their size, and those past a limit are refused at once."""

import numpy as np

from tests.rules.probing import amount
from tvmopt.rules import rule, where


def test_conditions_that_reuse_each_other():
    """As a tree, the last condition has 2^60 leaves."""

    def chained(g, where):
        c = g > 0
        for i in range(1, 61):
            c = (c & (g < i)) | (~c & (g >= i))
        return where(c, 1, 2)

    g = np.arange(70.0)
    found = amount(rule(name="chained")(lambda w, g, s, h: chained(g, where)), g)
    np.testing.assert_array_equal(found, chained(g, np.where))
