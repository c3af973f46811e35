"""Float64 references for every rule. They share no code with the package.

    ref = reference.Reference("adamw", weight, lr=0.01)  # one parameter; any array, copied to float64
    ref.step(grad)                 # returns the amount subtracted
    ref.step(grad, lr=0.1)         # other hyperparameters for this step
    ref.step_rows(indices, values, duplicates="sum")
    ref.weight, ref.state["exp_avg"], ref.steps

`RULES` lists the names, `DEFAULTS[name]` has a rule's defaults, and `CASES[name]` has keyword sets that
between them move every option off its default and take every switch both ways. The first case has the most
state. `float64(array)` widens a NumPy or torch array.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests import reference_recent


def float64(array):
    if hasattr(array, "detach"):
        array = array.detach().cpu().double().numpy()
    return np.array(array, dtype=np.float64)


# A formula takes the weight, the gradient, the states (which it advances), the hyperparameters and the step
# count. It returns the amount to subtract.


def average(old, new, beta):
    return beta * old + (1 - beta) * new


def clamp(x, limit):
    return np.minimum(np.maximum(x, -limit), limit)


def decayed(w, g, h):
    """The gradient with coupled decay, and what decoupled decay subtracts."""
    if getattr(h, "decoupled_weight_decay", False):
        return g, h.lr * h.weight_decay * w
    return (g + h.weight_decay * w if h.weight_decay else g), 0.0


def moments(g, s, betas, first="exp_avg", second="exp_avg_sq"):
    s[first] = average(s[first], g, betas[0])
    s[second] = average(s[second], g * g, betas[1])
    return s[first], s[second]


def corrections(betas, t):
    return 1 - betas[0] ** t, 1 - betas[1] ** t


def folded(betas, t):
    c1, c2 = corrections(betas, t)
    return c2**0.5 / c1


def sgd(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    if h.momentum:
        share = 1 if h.first_momentum else 1 - h.dampening
        b = s["momentum_buffer"] = h.momentum * s["momentum_buffer"] + share * g
        g = g + h.momentum * b if h.nesterov else b
    return h.lr * g


def adam(w, g, s, h, t):
    g, decay = decayed(w, g, h)
    m, v = moments(g, s, h.betas)
    if h.amsgrad:
        v = s["max_exp_avg_sq"] = np.maximum(s["max_exp_avg_sq"], v)
    c1, c2 = corrections(h.betas, t)
    return decay + h.lr * (m / c1) / (np.sqrt(v / c2) + h.eps)


def adamw(w, g, s, h, t):
    return adam(w, g, s, SimpleNamespace(**vars(h), decoupled_weight_decay=True), t)


def amsgrad(w, g, s, h, t):
    return adam(w, g, s, SimpleNamespace(**{**vars(h), "amsgrad": True}), t)


def sparse_adam(w, g, s, h, t):
    m, v = moments(g, s, h.betas)
    return h.lr * folded(h.betas, t) * m / (np.sqrt(v) + h.eps)


def adamax(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    s["exp_avg"] = average(s["exp_avg"], g, h.betas[0])
    s["exp_inf"] = np.maximum(h.betas[1] * s["exp_inf"], np.abs(g) + h.eps)
    return h.lr / (1 - h.betas[0] ** t) * s["exp_avg"] / s["exp_inf"]


def nadam_momentum(h, t):
    return h.betas[0] * (1 - 0.5 * 0.96 ** (t * h.momentum_decay))


def nadam(w, g, s, h, t):
    g, decay = decayed(w, g, h)
    m, v = moments(g, s, h.betas)
    now, ahead = nadam_momentum(h, t), nadam_momentum(h, t + 1)
    direction = (1 - now) / (1 - h.mu_product) * g + ahead / (1 - h.mu_product * ahead) * m
    return decay + h.lr * direction / (np.sqrt(v / (1 - h.betas[1] ** t)) + h.eps)


def radam(w, g, s, h, t):
    g, decay = decayed(w, g, h)
    m, v = moments(g, s, h.betas)
    c1, c2 = corrections(h.betas, t)
    limit = 2 / (1 - h.betas[1]) - 1
    rho = limit - 2 * t * h.betas[1] ** t / c2
    if rho <= 5:
        return decay + h.lr * m / c1
    k = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
    return decay + k * h.lr * folded(h.betas, t) * m / (np.sqrt(v) + h.eps)


def adagrad(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    s["sum"] = s["sum"] + g * g
    return h.lr / (1 + (t - 1) * h.lr_decay) * g / (np.sqrt(s["sum"]) + h.eps)


def adadelta_direction(g, s, rho, eps, squares, deltas):
    s[squares] = average(s[squares], g * g, rho)
    u = g * np.sqrt(s[deltas] + eps) / np.sqrt(s[squares] + eps)
    s[deltas] = average(s[deltas], u * u, rho)
    return u


def adadelta(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    return h.lr * adadelta_direction(g, s, h.rho, h.eps, "square_avg", "acc_delta")


def rmsprop(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    v = s["square_avg"] = average(s["square_avg"], g * g, h.alpha)
    if h.centered:
        a = s["grad_avg"] = average(s["grad_avg"], g, h.alpha)
        v = np.maximum(v - a * a, 0.0)
    u = g / (np.sqrt(v) + h.eps)
    if h.momentum:
        u = s["momentum_buffer"] = h.momentum * s["momentum_buffer"] + u
    return h.lr * u


def belief(g, s, betas, eps, first, second):
    m = s[first] = average(s[first], g, betas[0])
    s[second] = average(s[second], (g - m) * (g - m), betas[1]) + eps
    return m, s[second]


def adabelief(w, g, s, h, t):
    m, v = belief(g, s, h.betas, h.eps_root, "exp_avg", "exp_avg_var")
    c1, c2 = corrections(h.betas, t)
    return h.lr * ((m / c1) / (np.sqrt(v / c2) + h.eps) + h.weight_decay * w)


def lion(w, g, s, h, t):
    direction = np.sign(average(s["exp_avg"], g, h.betas[0]))
    s["exp_avg"] = average(s["exp_avg"], g, h.betas[1])
    return h.lr * (direction + h.weight_decay * w)


def lamb(w, g, s, h, t):
    m, v = moments(g, s, h.betas)
    c1, c2 = corrections(h.betas, t)
    u = (m / c1) / (np.sqrt(v / c2) + h.eps) + h.weight_decay * w
    weight_norm, update_norm = (float(np.sqrt(np.sum(np.asarray(x) ** 2))) for x in (w, u))
    return h.lr * (weight_norm / update_norm if weight_norm and update_norm else 1.0) * u


def signum(w, g, s, h, t):
    m = s["momentum_buffer"] = average(s["momentum_buffer"], g, h.momentum)
    return h.lr * (np.sign(m) + h.weight_decay * w)


def rowwise_adagrad(w, g, s, h, t):
    g, _ = decayed(w, g, h)
    across = tuple(range(1, g.ndim))
    s["sum"] = s["sum"] + (g * g).mean(axis=across)
    return h.lr * g / (np.sqrt(s["sum"][(..., *[None] * len(across))]) + h.eps)


def clipped(g, h):
    return clamp(g, h.clip_gradient) if h.clip_gradient and h.clip_gradient > 0 else g


def clip_first(w, g, h):
    return clipped(h.rescale_grad * g, h) + h.wd * w


def mxnet_bias(h, t):
    return folded((h.beta1, h.beta2), t) if h.correct_bias else 1.0


def mxnet_adabelief(w, g, s, h, t):
    g = clipped(h.rescale_grad * g + h.wd * w, h)
    m, v = belief(g, s, (h.beta1, h.beta2), h.epsilon, "mean", "var")
    return h.eta * mxnet_bias(h, t) * h.lr * m / (np.sqrt(v) + h.epsilon)


def mxnet_adamw(w, g, s, h, t):
    m, v = moments(clipped(h.rescale_grad * g, h), s, (h.beta1, h.beta2), "mean", "var")
    return h.eta * mxnet_bias(h, t) * (h.lr * m / (np.sqrt(v) + h.epsilon) + h.wd * w)


def mxnet_adam(w, g, s, h, t):
    m, v = moments(clip_first(w, g, h), s, (h.beta1, h.beta2), "mean", "var")
    return h.lr * mxnet_bias(h, t) * m / (np.sqrt(v) + h.epsilon)


def mxnet_sgd(w, g, s, h, t):
    g = clip_first(w, g, h)
    if h.momentum is None:
        return h.lr * g
    s["mom"] = h.momentum * s["mom"] - h.lr * g
    return -s["mom"]


def mxnet_rmsprop(w, g, s, h, t):
    g = clip_first(w, g, h)
    s["n"] = average(s["n"], g * g, h.gamma1)
    s["g"] = average(s["g"], g, h.gamma1)
    spread = np.maximum(s["n"] - s["g"] * s["g"], 0.0)
    s["delta"] = h.gamma2 * s["delta"] - h.lr * g / np.sqrt(spread + h.epsilon)
    if h.clip_weights is None or h.clip_weights < 0:
        return -s["delta"]
    return w - clamp(w + s["delta"], h.clip_weights)


def mxnet_adagrad(w, g, s, h, t):
    g = clipped(h.rescale_grad * g, h)
    s["history"] = s["history"] + g * g
    return h.lr * (g / np.sqrt(s["history"] + h.eps) + h.wd * w)


def mxnet_adadelta(w, g, s, h, t):
    g = clipped(h.rescale_grad * g, h)
    return h.wd * w + adadelta_direction(g, s, h.rho, h.epsilon, "acc_g", "acc_delta")


def mxnet_signum(w, g, s, h, t):
    if h.momentum is None:
        return h.lr * (h.wd * w + np.sign(g))
    s["mom"] = h.momentum * s["mom"] - (1 - h.momentum) * clip_first(w, g, h)
    return h.lr * (h.wd_lh * w - np.sign(s["mom"]))


def nd4j_amsgrad(w, g, s, h, t):
    m, v = moments(g, s, (h.beta1, h.beta2), "m", "v")
    s["h"] = np.maximum(s["h"], v)
    return h.lr * folded((h.beta1, h.beta2), t) * m / (np.sqrt(s["h"]) + h.epsilon)


def caffe2_adadelta(w, g, s, h, t):
    return -h.lr * adadelta_direction(g, s, h.decay, h.epsilon, "moment", "moment_delta")


_PLAIN = {"weight_decay": 0.0, "maximize": False}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, **_PLAIN}
_COUPLED = {**_ADAM, "decoupled_weight_decay": False}
_MXNET = {"lr": 0.01, "wd": 0.0, "rescale_grad": 1.0, "clip_gradient": None}
_BETAS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_CONTRIB = {**_MXNET, **_BETAS, "lr": 1e-3, "eta": 1.0, "correct_bias": False}

DEFAULTS = {
    "sgd": {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False, **_PLAIN},
    "adam": {**_COUPLED, "amsgrad": False},
    "adamw": {**_ADAM, "weight_decay": 0.01, "amsgrad": False},
    "amsgrad": _COUPLED,
    "adamax": {**_ADAM, "lr": 2e-3},
    "nadam": {**_COUPLED, "lr": 2e-3, "momentum_decay": 0.004},
    "radam": _COUPLED,
    "sparse_adam": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "maximize": False},
    "adagrad": {"lr": 0.01, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10, **_PLAIN},
    "adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6, **_PLAIN},
    "rmsprop": {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False, **_PLAIN},
    "adabelief": {**_ADAM, "eps": 1e-16, "eps_root": 1e-16},
    "lion": {"lr": 1e-4, "betas": (0.9, 0.99), **_PLAIN},
    "lamb": {**_ADAM, "eps": 1e-6},
    "signum": {"lr": 0.01, "momentum": 0.9, **_PLAIN},
    "rowwise_adagrad": {"lr": 0.01, "eps": 1e-8, **_PLAIN},
    "mxnet.adabelief": _CONTRIB,
    "mxnet.adamw": _CONTRIB,
    "mxnet.adam": {**_MXNET, **_BETAS, "correct_bias": True},
    "mxnet.sgd": {**_MXNET, "momentum": None},
    "mxnet.rmsprop": {**_MXNET, "gamma1": 0.9, "gamma2": 0.9, "epsilon": 1e-8, "clip_weights": None},
    "mxnet.adagrad": {**_MXNET, "eps": 1e-7},
    "mxnet.adadelta": {**_MXNET, "rho": 0.9, "epsilon": 1e-5},
    "mxnet.signum": {**_MXNET, "momentum": None, "wd_lh": 0.0},
    "nd4j.amsgrad": {"lr": 1e-3, **_BETAS},
    "caffe2.adadelta": {"lr": -0.01, "decay": 0.95, "epsilon": 1e-5},
}
FORMULAS = {name: globals()[name.replace(".", "_")] for name in DEFAULTS} | reference_recent.FORMULAS
DEFAULTS |= reference_recent.DEFAULTS
RULES = sorted(DEFAULTS)
SUMMING = {"lamb", *reference_recent.SUMMING}  # over a tensor

# Epsilons are large here, so that one on the wrong side of a root or a correction shows.
_plain = {"lr": 0.03, "weight_decay": 0.07, "maximize": True}
_adam = {**_plain, "betas": (0.8, 0.7), "eps": 0.02}
_decoupled = {**_adam, "decoupled_weight_decay": True}
_mxnet = {"lr": 0.03, "wd": 0.07, "rescale_grad": 0.6, "clip_gradient": 0.5}
_betas = {"beta1": 0.8, "beta2": 0.7, "epsilon": 0.02}
_contrib = {**_mxnet, **_betas, "eta": 0.4}
_rmsprop = {**_plain, "alpha": 0.7, "eps": 0.02}

CASES = {
    "sgd": [
        {**_plain, "momentum": 0.8, "dampening": 0.3},
        {**_plain, "momentum": 0.8, "nesterov": True},
        {**_plain, "dampening": 0.3},
    ],
    "adam": [{**_decoupled, "amsgrad": True}, _adam],
    "adamw": [{**_adam, "amsgrad": True}, _adam],
    "amsgrad": [_adam, _decoupled],
    "adamax": [_adam],
    "nadam": [{**_adam, "momentum_decay": 0.3}, _decoupled],
    "radam": [{**_adam, "betas": (0.8, 0.9)}, {**_decoupled, "betas": (0.8, 0.9)}],
    "sparse_adam": [{"lr": 0.03, "betas": (0.8, 0.7), "eps": 0.02, "maximize": True}],
    "adagrad": [{**_plain, "lr_decay": 0.2, "initial_accumulator_value": 0.25, "eps": 0.02}],
    "adadelta": [{**_plain, "rho": 0.7, "eps": 0.02}],
    "rmsprop": [
        {**_rmsprop, "momentum": 0.8, "centered": True},
        {**_rmsprop, "momentum": 0.8},
        {**_rmsprop, "centered": True},
        _rmsprop,
    ],
    "adabelief": [{**_adam, "eps_root": 0.005}],
    "lion": [{**_plain, "betas": (0.6, 0.8)}],
    "lamb": [_adam],
    "signum": [{**_plain, "momentum": 0.6}],
    "rowwise_adagrad": [{**_plain, "eps": 0.02}],
    "mxnet.adabelief": [_contrib, {**_contrib, "correct_bias": True}],
    "mxnet.adamw": [_contrib, {**_contrib, "correct_bias": True}],
    "mxnet.adam": [{**_mxnet, **_betas}, {**_mxnet, **_betas, "correct_bias": False}],
    "mxnet.sgd": [{**_mxnet, "momentum": 0.8}, _mxnet],
    "mxnet.rmsprop": [{**_mxnet, "gamma1": 0.7, "gamma2": 0.6, "epsilon": 0.02, "clip_weights": 1.25}],
    "mxnet.adagrad": [{**_mxnet, "eps": 0.02}],
    "mxnet.adadelta": [{**_mxnet, "rho": 0.7, "epsilon": 0.02}],
    "mxnet.signum": [
        {**_mxnet, "momentum": 0.6, "wd_lh": 0.2},
        {**_mxnet, "momentum": 0.0, "wd_lh": 0.2},
        _mxnet,
    ],
    "nd4j.amsgrad": [{"lr": 0.03, **_betas}],
    "caffe2.adadelta": [{"lr": -0.3, "decay": 0.7, "epsilon": 0.02}],
    **reference_recent.CASES,
}


class Reference:
    """One parameter under one rule. `state` holds every state array that the options so far call for."""

    def __init__(self, rule, weight, **options):
        self.rule = rule
        self.options = {**DEFAULTS[rule], **options}
        self.weight = float64(weight)
        self.state = {}
        self.steps = self.momentum_steps = 0
        self.mu_product = 1.0  # NAdam's
        self.kept = {}
        if rule in reference_recent.STARTS:
            self.state = reference_recent.STARTS[rule](self.weight, self.hyper({}))
        self.add_states({})

    def add_states(self, overrides):
        if self.rule in reference_recent.STARTS:
            return
        # A dry run on one element finds the names.
        names = defaultdict(lambda: np.zeros(1))
        h = self.hyper(overrides, mu_product=0.5, first_momentum=True)
        self.amount(np.ones(1), np.ones(1), names, h, 1)
        shape = self.weight.shape[:1] if self.rule == "rowwise_adagrad" else self.weight.shape
        for name in names.keys() - self.state.keys():
            self.state[name] = np.full(shape, float(self.options.get("initial_accumulator_value", 0.0)))

    def hyper(self, overrides, **extra):
        unknown = {*self.options, *overrides} - set(DEFAULTS[self.rule])
        assert not unknown, f"{self.rule} has no option {unknown}"
        return SimpleNamespace(**{**self.options, **overrides}, **extra)

    def amount(self, w, g, state, h, t):
        with np.errstate(all="ignore"):
            return FORMULAS[self.rule](w, -g if getattr(h, "maximize", False) else g, state, h, t)

    def advance(self, overrides):
        """Count a step and return its hyperparameters."""
        self.add_states(overrides)
        h = self.hyper(overrides)
        self.steps += 1
        self.momentum_steps += bool(getattr(h, "momentum", 0))
        if self.rule == "nadam":
            self.mu_product *= nadam_momentum(h, self.steps)
        first = self.momentum_steps == 1
        return self.hyper(overrides, mu_product=self.mu_product, first_momentum=first, kept=self.kept)

    def step(self, grad, **overrides):
        h = self.advance(overrides)
        amount = self.amount(self.weight, float64(grad), self.state, h, self.steps)
        self.weight = self.weight - amount
        return amount

    def step_rows(self, indices, values, duplicates="sum", **overrides):
        h = self.advance(overrides)
        indices = np.asarray(indices).reshape(-1)
        values = float64(values).reshape(len(indices), *self.weight.shape[1:])
        if duplicates == "sum":
            rows, place = np.unique(indices, return_inverse=True)
            merged = np.zeros((len(rows), *values.shape[1:]))
            np.add.at(merged, place, values)
            batches = [(rows, merged)]
        else:
            batches = [(indices[i : i + 1], values[i : i + 1]) for i in range(len(indices))]
        for rows, grad in batches:
            part = {name: array[rows] for name, array in self.state.items()}
            self.weight[rows] -= self.amount(self.weight[rows], grad, part, h, self.steps)
            for name, array in part.items():
                self.state[name][rows] = array
