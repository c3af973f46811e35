"""More formulas for `tests/reference.py`, which describes their form and is how tests use them.

`h.kept` is a dict for a tensor's scalar states. `STARTS[name]` makes the first arrays.
"""

import math

import numpy as np


def mix(old, new, beta):
    return beta * old + (1 - beta) * new


def ademamix(w, g, s, h, t):
    beta1, beta2, beta3 = h.betas
    alpha = h.alpha * min(1, t / h.alpha_warmup) if h.alpha_warmup else h.alpha
    if h.beta3_warmup and t < h.beta3_warmup:
        short, long = (math.log(0.5) / math.log(beta) for beta in (beta1, beta3))
        beta3 = 0.5 ** (1 / (short + (long - short) * t / h.beta3_warmup))
    s["exp_avg_fast"] = mix(s["exp_avg_fast"], g, beta1)
    s["exp_avg_slow"] = mix(s["exp_avg_slow"], g, beta3)
    s["exp_avg_sq"] = mix(s["exp_avg_sq"], g**2, beta2)
    top = s["exp_avg_fast"] / (1 - beta1**t) + alpha * s["exp_avg_slow"]
    return h.lr * (top / (np.sqrt(s["exp_avg_sq"] / (1 - beta2**t)) + h.eps) + h.weight_decay * w)


def adopt(w, g, s, h, t):
    g = g if h.decoupled else g + h.weight_decay * w
    if t == 1:
        s["exp_avg_sq"] = g**2
        return 0 * g
    scaled = g / np.maximum(np.sqrt(s["exp_avg_sq"]), h.eps)
    if h.clip_exp is not None:
        scaled = np.clip(scaled, -((t - 1) ** h.clip_exp), (t - 1) ** h.clip_exp)
    s["exp_avg"] = mix(s["exp_avg"], scaled, h.betas[0])
    s["exp_avg_sq"] = mix(s["exp_avg_sq"], g**2, h.betas[1])
    return h.lr * (s["exp_avg"] + h.decoupled * h.weight_decay * w)


def cautious_adamw(w, g, s, h, t):
    m = s["exp_avg"] = mix(s["exp_avg"], g, h.betas[0])
    v = s["exp_avg_sq"] = mix(s["exp_avg_sq"], g**2, h.betas[1])
    mask = m * g > 0
    masked = m * mask / max(mask.sum() / max(mask.size, 1), 1e-3) / (1 - h.betas[0] ** t)
    return h.lr * (masked / (np.sqrt(v / (1 - h.betas[1] ** t)) + h.eps) + h.weight_decay * w)


def lars(w, g, s, h, t):
    if h.weight_decay or h.always_adapt:
        size, slope, trust = np.linalg.norm(w), np.linalg.norm(g), 1.0
        if size > 0 and slope > 0:
            trust = h.trust_coeff * size / (slope + h.weight_decay * size + h.eps)
        g = (min(trust / h.lr, 1) if h.trust_clip else trust) * (g + h.weight_decay * w)
    if not h.momentum:
        return h.lr * g
    s["momentum_buffer"] = (
        h.momentum * s["momentum_buffer"] + (1 if h.first_momentum else 1 - h.dampening) * g
    )
    return h.lr * (g + h.momentum * s["momentum_buffer"] if h.nesterov else s["momentum_buffer"])


def asgd(w, g, s, h, t):
    eta, mu = h.kept.get("eta", h.lr), h.kept.get("mu", 1)
    new = (1 - h.lambd * eta) * w - eta * (g + h.weight_decay * w)
    s["ax"] = new if mu == 1 else s["ax"] + mu * (new - s["ax"])
    h.kept.update(eta=h.lr / (1 + h.lambd * h.lr * t) ** h.alpha, mu=1 / max(1, t - h.t0))
    return w - new


def rprop(w, g, s, h, t):
    turned, held = g * s["prev"] < 0, g * s["prev"] > 0
    s["step_size"] = np.clip(s["step_size"] * np.select([turned, held], h.etas, 1), *h.step_sizes)
    s["prev"] = np.where(turned, 0, g)
    return np.sign(s["prev"]) * s["step_size"]


def ftrl(w, g, s, h, t):
    power = 0.5 if h.learning_rate_power is None else -h.learning_rate_power
    before = s["accumulator"] ** power
    s["accumulator"] = s["accumulator"] + g**2
    after = s["accumulator"] ** power
    z = s["linear"] = (
        s["linear"] + g + (2 * h.l2_shrinkage_regularization_strength - (after - before) / h.lr) * w
    )
    shrunk = np.sign(z) * np.maximum(np.abs(z) - h.l1_regularization_strength, 0)
    return w + shrunk / ((after + h.beta) / h.lr + 2 * h.l2_regularization_strength)


def filled(**values):
    return lambda w, h: {name: np.full(w.shape, float(getattr(h, str(x), x))) for name, x in values.items()}


STARTS = {
    "adopt": filled(exp_avg=0, exp_avg_sq=0),
    "asgd": filled(ax=0),
    "ftrl": filled(accumulator="initial_accumulator_value", linear=0),
    "rprop": filled(prev=0, step_size="lr"),
}
WITHOUT_ROWS = {"adopt", "asgd"}
SUMMING = {"cautious_adamw", "lars"}

_PLAIN = {"weight_decay": 0.0, "maximize": False}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, **_PLAIN}
_STRENGTHS = [f"{kind}_regularization_strength" for kind in ("l1", "l2", "l2_shrinkage")]
DEFAULTS = {
    "ademamix": {
        **_ADAM,
        "betas": (0.9, 0.999, 0.9999),
        "alpha": 2.0,
        "beta3_warmup": None,
        "alpha_warmup": None,
    },
    "adopt": {**_ADAM, "betas": (0.9, 0.9999), "eps": 1e-6, "clip_exp": 0.333, "decoupled": False},
    "cautious_adamw": {**_ADAM, "weight_decay": 0.01},
    "lars": {
        "lr": 1.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "nesterov": False,
        "trust_coeff": 1e-3,
        "eps": 1e-8,
    }
    | {"trust_clip": False, "always_adapt": False, **_PLAIN},
    "asgd": {"lr": 0.01, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6, **_PLAIN},
    "rprop": {"lr": 0.01, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50), "maximize": False},
    "ftrl": {"lr": 1e-3, "learning_rate_power": None, "initial_accumulator_value": 0.1, "beta": 0.0}
    | {**dict.fromkeys(_STRENGTHS, 0.0), "maximize": False},
}
FORMULAS = {name: globals()[name.replace(".", "_")] for name in DEFAULTS}

_plain = {"lr": 0.03, "weight_decay": 0.07, "maximize": True}
_adam = {**_plain, "betas": (0.8, 0.7), "eps": 0.02}
_lars = {**_plain, "trust_coeff": 0.02, "eps": 0.02}
_ftrl = {"lr": 0.3, "initial_accumulator_value": 0.25, "beta": 0.4, "maximize": True}
_ftrl |= dict(zip(_STRENGTHS, (0.2, 0.3, 0.05), strict=True))
CASES = {
    "ademamix": [{**_adam, "betas": (0.8, 0.7, 0.95), "alpha": 3.0, "beta3_warmup": 6, "alpha_warmup": 4}],
    "adopt": [{**_adam, "clip_exp": 0.25}, {**_adam, "clip_exp": None, "decoupled": True}],
    "cautious_adamw": [_adam],
    "lars": [
        {**_lars, "momentum": 0.8, "dampening": 0.3},
        {**_lars, "momentum": 0.8, "nesterov": True, "trust_clip": True},
        {**_lars, "weight_decay": 0.0, "always_adapt": True},
    ],
    "asgd": [{**_plain, "lambd": 0.4, "alpha": 0.6, "t0": 1.5}],
    "rprop": [{"lr": 2**-5, "etas": (0.6, 1.4), "step_sizes": (0.01, 0.07), "maximize": True}],
    "ftrl": [_ftrl, {**_ftrl, "learning_rate_power": -0.7}],
}
