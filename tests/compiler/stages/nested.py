"""A rule whose reductions depend on one another, and the same in float64."""

import numpy as np

from tvmopt.rules import Scalar, State, row_mean, rule, sqrt, tensor_sum


def nested_rule():
    @rule(states={"spread": State(per_row=True), "size": Scalar()})
    def nested(w, g, s, h):
        centred = g - row_mean(g)
        spread = s.spread + row_mean(centred * centred)
        unit = centred / sqrt(spread) / sqrt(tensor_sum(g * g))
        size = s.size + tensor_sum(abs(unit))
        return unit / size + row_mean(w / tensor_sum(abs(w) * size + unit)), {"spread": spread, "size": size}

    return nested


def nested_step(w, g, spread, size):
    centred = g - g.mean(axis=1, keepdims=True)
    spread = spread + (centred**2).mean(axis=1, keepdims=True)
    unit = centred / np.sqrt(spread) / np.linalg.norm(g)
    size = size + np.abs(unit).sum()
    return w - unit / size - (w / (np.abs(w) * size + unit).sum()).mean(axis=1, keepdims=True), spread, size
