"""Compares rules made of random expressions with NumPy, bit for bit."""

import itertools
import operator
import random
from dataclasses import dataclass

import numpy as np

import tvmopt
from tvmopt import rules

_INPUTS = [0.0, -0.0, 1, -1, 2, 3, -7, 41, 49, 0.5, -0.25, 0.1, 1e10, -1e-20, 3e38, np.inf, -np.inf, np.nan]
_CONSTANTS = [0, 1, -1, 2, 3, 41, -0.0, 0.1, 0.5, 10**20, 10**40, 2**31, np.inf, np.nan, np.float32(3), True]
_HYPERS = {"c": 41.0, "d": -0.1, "zero": 0.0, "on": True, "off": False}


def _operators(names, kinds):
    return {name: (getattr(operator, name),) * 2 + (kinds,) for name in names.split()}


# The rule's function, NumPy's, and whether each argument is a number or a condition.
_OPERATIONS = {
    "n": {
        **_operators("add sub mul truediv floordiv mod", "nn"),
        **_operators("neg abs", "n"),
        **{name: (getattr(rules, name), getattr(np, name), "n") for name in ("sqrt", "floor", "sign")},
        **{name: (getattr(rules, name), getattr(np, name), "nn") for name in ("maximum", "minimum")},
        "square": (lambda x: x**2, np.square, "n"),
        "reciprocal": (lambda x: x**-1, np.reciprocal, "n"),
        "where": (rules.where, np.where, "cnn"),
    },
    "c": {
        **_operators("lt le gt ge eq ne", "nn"),
        **_operators("and_ or_ xor", "cc"),
        **_operators("invert", "c"),
        "where": (rules.where, np.where, "ccc"),
    },
}


def _expression(chance, kind, depth):
    """An input's name, or a tuple of a kind, an operation and its arguments, with at most one constant."""
    if kind == "n" and chance.random() < 0.15:
        kind = "c"
    if depth <= 0:
        return chance.choice([*"wgwgwgcd", "zero", "step"] if kind == "n" else ["on", "off", "first"])
    name = chance.choice(list(_OPERATIONS[kind]))
    kinds = _OPERATIONS[kind][name][2]
    args = [_expression(chance, each, depth - chance.choice([1, 1, 1, 2])) for each in kinds]
    if len(args) > 1 and chance.random() < 0.4:
        place = chance.choice([-1, -2])
        constant = chance.choice(_CONSTANTS if kinds[place] == "n" else [True, False, np.True_])
        if constant or place == -2 or name not in ("truediv", "floordiv", "mod"):
            args[place] = constant
    return kind, name, *args


def _in_a_rule(tree, inputs):
    if not isinstance(tree, tuple):
        return inputs[tree] if isinstance(tree, str) else tree
    kind, name, *args = tree
    return _OPERATIONS[kind][name][0](*(_in_a_rule(arg, inputs) for arg in args))


@dataclass
class _Expected:
    value: np.ndarray
    open: np.ndarray = np.False_  # where the manual allows another value
    rounded_product: np.ndarray = np.False_


def _in_numpy(tree, inputs):
    if not isinstance(tree, tuple):
        return _Expected(np.asarray(inputs[tree] if isinstance(tree, str) else float(tree)))
    kind, name, *trees = tree
    _, function, kinds = _OPERATIONS[kind][name]
    args = [_in_numpy(arg, inputs) for arg in trees]
    dtype = inputs["g"].dtype if any(arg.value.ndim for arg in args) else np.float64
    values = [arg.value.astype(dtype if each == "n" else bool) for arg, each in zip(args, kinds, strict=True)]
    found, (a, *_), b = _Expected(np.asarray(function(*values))), values, values[-1]
    for arg in args:
        found.open = found.open | arg.open | (arg.rounded_product & (name in ("add", "sub")))
        found.rounded_product = found.rounded_product | arg.rounded_product
    if name in ("mul", "square"):  # added, it is rounded only once
        found.rounded_product |= (a.astype(np.longdouble) * b != found.value) & ~np.isnan(found.value)
    elif name in ("maximum", "minimum", "sign"):  # either zero
        found.open = found.open | ((a == 0) & (b == 0) & (np.signbit(a) | np.signbit(b)))
    elif name in ("floordiv", "mod"):
        found.open = found.open | ((np.abs(a / b) > 1e20) & np.isfinite(a) & (b != 0))
    return found


def check(seed, count, dtype, put=np.copy, get=np.asarray):
    """One kernel holds all the expressions, and a hyperparameter picks the one to return."""
    chance = random.Random(seed)
    trees = [_expression(chance, "n", chance.choice([1, 2, 3, 4])) for _ in range(count)]

    @rules.rule(hypers={**_HYPERS, "pick": 0})
    def jumble(w, g, s, h):
        inputs = {"w": w, "g": g} | {name: h[name] for name in (*_HYPERS, "step", "first")}
        amount = 0
        for place, tree in enumerate(trees):
            amount = rules.where(h.pick == place, _in_a_rule(tree, inputs), amount)
        return amount

    w, g = np.array(list(itertools.product(_INPUTS, repeat=2)), dtype).T.copy()
    opt, grad, out, compared = tvmopt.create(jumble, [put(w)]), put(g), put(g), 0
    for place, tree in enumerate(trees):
        opt.step([grad], out=[out], pick=place)
        with np.errstate(all="ignore"):
            expected = _in_numpy(tree, {"w": w, "g": g, **_HYPERS, "step": place + 1.0, "first": place == 0})
            found, wanted = get(out), np.broadcast_to(expected.value.astype(dtype), g.shape)
        same = (found == wanted) & (np.signbit(found) == np.signbit(wanted))
        wrong = ~(same | (np.isnan(found) & np.isnan(wanted)) | expected.open)
        assert not wrong.any(), (
            f"{tree} at w, g = {w[wrong][0]}, {g[wrong][0]}: {found[wrong][0]} for {wanted[wrong][0]}"
        )
        compared += np.mean(~expected.open)
    assert compared > 0.9 * count
