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
    if h.lr == 0:
        return 0 * w
    power = 0.5 if h.learning_rate_power is None else -h.learning_rate_power
    before = s["accumulator"] ** power
    s["accumulator"] = s["accumulator"] + g**2
    after = s["accumulator"] ** power
    z = s["linear"] = (
        s["linear"] + g + (2 * h.l2_shrinkage_regularization_strength - (after - before) / h.lr) * w
    )
    shrunk = np.sign(z) * np.maximum(np.abs(z) - h.l1_regularization_strength, 0)
    return w + shrunk / ((after + h.beta) / h.lr + 2 * h.l2_regularization_strength)


def rms(x):
    return math.sqrt(np.sum(x**2) / max(x.size, 1))


def outer_estimate(rows, columns, least=0):
    return rows[..., :, None] * columns[..., None, :] / np.maximum(rows.mean(-1), least)[..., None, None]


def adafactor(w, g, s, h, t):
    beta, least = 1 - t**h.beta2_decay, 2.0**-23 if h.eps[0] is None else h.eps[0]
    if g.ndim > 1:
        s["row_var"] = mix(s["row_var"], np.mean(g**2, -1, keepdims=True), beta)
        s["col_var"] = mix(s["col_var"], np.mean(g**2, -2, keepdims=True), beta)
        v = outer_estimate(s["row_var"][..., 0], s["col_var"][..., 0, :], least)
    else:
        v = s["variance"] = mix(s["variance"], g**2, beta)
    u = g / np.sqrt(np.maximum(v, least**2))
    size = min(h.lr, t**-0.5) * max(h.eps[1], rms(w))
    return size * u / max(1, rms(u) / h.d) + h.lr * h.weight_decay * w


def transformers_adafactor(w, g, s, h, t):
    beta, square = 1 - t**h.decay_rate, g**2 + h.eps[0]
    if g.ndim > 1:
        s["exp_avg_sq_row"] = mix(s["exp_avg_sq_row"], square.mean(-1), beta)
        s["exp_avg_sq_col"] = mix(s["exp_avg_sq_col"], square.mean(-2), beta)
        v = outer_estimate(s["exp_avg_sq_row"], s["exp_avg_sq_col"])
    else:
        v = s["exp_avg_sq"] = mix(s["exp_avg_sq"], square, beta)
    lr = min(1e-6 * t if h.warmup_init else 0.01, t**-0.5) if h.relative_step else h.lr
    lr *= max(h.eps[1], rms(w)) if h.scale_parameter else 1
    u = g / np.sqrt(v)
    u = lr * u / max(1, rms(u) / h.clip_threshold)
    if h.beta1 is not None:
        u = s["exp_avg"] = mix(s["exp_avg"], u, h.beta1)
    return u + h.weight_decay * lr * w


def prodigy_together(ws, gs, states, h, kept, firsts):
    """The amounts for several tensors. `kept` has the numbers that they share."""
    d, k = kept.get("d", h.d0), kept.get("k", 0)
    beta3 = h.betas[1] ** 0.5 if h.beta3 is None else h.beta3
    correction = (1 - h.betas[1] ** (k + 1)) ** 0.5 / (1 - h.betas[0] ** (k + 1))
    size, top, bottom = d * h.lr * (correction if h.use_bias_correction else 1), beta3 * kept.get("top", 0), 0
    for w, given, s, first in zip(ws, gs, states, firsts, strict=True):
        g = given if h.decouple else given + h.weight_decay * w
        s["p0"] = w.copy() if first else s["p0"]
        s["exp_avg"] = mix(s["exp_avg"], d * g, h.betas[0])
        s["exp_avg_sq"] = mix(s["exp_avg_sq"], (d * g) ** 2, h.betas[1])
        s["s"] = beta3 * s["s"] + d / h.d0 * (d if h.safeguard_warmup else size) * g
        top += d / h.d0 * size * np.sum(g * (s["p0"] - w))
        bottom += np.abs(s["s"]).sum()
    if bottom == 0:
        return [0 * w for w in ws]
    estimate = h.d_coef * top / bottom
    largest = max(kept.get("d_max", h.d0), estimate)
    d = min(largest, (max(d, estimate) if d == h.d0 else d) * h.growth_rate)
    renewed = 1 if h.betas[0] else d / kept.get("d", h.d0)
    kept.update(d=d, d_max=largest, top=top, k=k + 1)
    return [
        size
        * (renewed * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + d * h.eps) + h.decouple * h.weight_decay * w)
        for w, s in zip(ws, states, strict=True)
    ]


def prodigy(w, g, s, h, t):
    return prodigy_together([w], [g], [s], h, h.kept, [t == 1])[0]


def schedule_free_adamw(w, g, s, h, t):
    """By the paper's three sequences: z takes the steps, x averages z, and the weights lie between them."""
    z, beta1 = w if t == 1 else s["z"], h.betas[0]
    x = (w - (1 - beta1) * z) / beta1
    lr = h.lr * (min(1, t / h.warmup_steps) if h.warmup_steps else 1)
    h.kept["peak"] = max(lr, h.kept.get("peak", 0))
    weight = t**h.r * h.kept["peak"] ** h.weight_lr_power
    h.kept["total"] = h.kept.get("total", 0) + weight
    v = s["exp_avg_sq"] = mix(s["exp_avg_sq"], g**2, h.betas[1])
    z = s["z"] = z - lr * (g / (np.sqrt(v / (1 - h.betas[1] ** t)) + h.eps) + h.weight_decay * w)
    x = x + (weight and weight / h.kept["total"]) * (z - x)
    return w - mix(x, z, beta1)


def factors(w, names, whole, keepdims):
    if w.ndim < 2:
        return {whole: np.zeros(w.shape)}
    return {
        name: np.zeros(w.shape).sum(axis, keepdims=keepdims)
        for name, axis in zip(names, (-1, -2), strict=True)
    }


def filled(**values):
    return lambda w, h: {name: np.full(w.shape, float(getattr(h, str(x), x))) for name, x in values.items()}


STARTS = {
    "adafactor": lambda w, h: factors(w, ("row_var", "col_var"), "variance", True),
    "transformers.adafactor": lambda w, h: (
        factors(w, ("exp_avg_sq_row", "exp_avg_sq_col"), "exp_avg_sq", False)
        | ({} if h.beta1 is None else {"exp_avg": np.zeros(w.shape)})
    ),
    "prodigy": filled(exp_avg=0, exp_avg_sq=0, s=0, p0=0),
    "schedule_free_adamw": filled(z=0, exp_avg_sq=0),
    "adopt": filled(exp_avg=0, exp_avg_sq=0),
    "asgd": filled(ax=0),
    "ftrl": filled(accumulator="initial_accumulator_value", linear=0),
    "rprop": filled(prev=0, step_size="lr"),
}
WITHOUT_ROWS = {"adafactor", "adopt", "asgd", "prodigy", "schedule_free_adamw", "transformers.adafactor"}
SUMMING = {"adafactor", "cautious_adamw", "lars", "prodigy", "transformers.adafactor"}

_PLAIN = {"weight_decay": 0.0, "maximize": False}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, **_PLAIN}
_STRENGTHS = [f"{kind}_regularization_strength" for kind in ("l1", "l2", "l2_shrinkage")]
DEFAULTS = {
    "adafactor": {"lr": 0.01, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0, **_PLAIN},
    "transformers.adafactor": {"lr": None, "eps": (1e-30, 1e-3), "clip_threshold": 1.0, "decay_rate": -0.8}
    | {
        "beta1": None,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "relative_step": True,
        "warmup_init": False,
    },
    "prodigy": {**_ADAM, "lr": 1.0, "beta3": None, "d0": 1e-6, "d_coef": 1.0, "growth_rate": math.inf}
    | {"decouple": True, "use_bias_correction": False, "safeguard_warmup": False},
    "schedule_free_adamw": {**_ADAM, "lr": 0.0025, "warmup_steps": 0, "r": 0.0, "weight_lr_power": 2.0},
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
_factored = {"eps": (0.02, 0.7), "clip_threshold": 0.8, "decay_rate": -0.6, "weight_decay": 0.07}
_prodigy = {**_adam, "lr": 0.7, "d0": 0.02, "d_coef": 9.0}
CASES = {
    "adafactor": [{**_plain, "beta2_decay": -0.6, "eps": (0.2, 0.7)}, {**_plain, "lr": 0.6, "d": 1.1}],
    "transformers.adafactor": [
        {**_factored, "lr": 0.03, "beta1": 0.8, "relative_step": False},
        {**_factored, "scale_parameter": False, "warmup_init": True},
    ],
    "prodigy": [
        {**_prodigy, "beta3": 0.9, "growth_rate": 2.5, "use_bias_correction": True},
        {**_prodigy, "decouple": False, "safeguard_warmup": True},
    ],
    "schedule_free_adamw": [{**_adam, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.5}],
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
