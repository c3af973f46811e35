"""The Adam family. Its members share their moments and differ in coefficients."""

from collections.abc import Set

from ..runtime.abi.signature import Hyper, Switch
from .common import (
    BETA1,
    BETA2,
    BETAS,
    FINE_MEAN,
    FINE_SQUARES,
    FLAG,
    SQUARES,
    Inputs,
    Update,
    belief,
    bias_ratio,
    nonnegative,
    plus_decay,
    squares,
)
from .contract import Scalar, State, States
from .ops import Expr, average, maximum, sqrt, tensor_sum, where
from .registry import rule

_HYPERS = {
    "lr": nonnegative(1e-3),
    "betas": BETAS,
    "eps": nonnegative(1e-8),
    "weight_decay": nonnegative(0.0),
}
_DECOUPLED = {"maximize": FLAG, "decoupled_weight_decay": FLAG}
_MOMENTS = {"exp_avg": State(), "exp_avg_sq": SQUARES}
# The maximum of a noisy average is biased upward, so the average keeps more bits.
_TRACKED, _PEAK = State(nonnegative=True, min_bits=16), State(nonnegative=True, maximum=True)
_AMSGRAD = {**_MOMENTS, "exp_avg_sq": _TRACKED, "max_exp_avg_sq": _PEAK}


def _states(switches: Set[str]) -> States:
    return _AMSGRAD if "amsgrad" in switches else _MOMENTS


def _moments(g: Expr, s: Inputs, h: Inputs) -> tuple[Expr, Expr, dict[str, Expr]]:
    m, v = average(s.exp_avg, g, h.betas[0]), squares(s.exp_avg_sq, g, h.betas[1])
    return m, v, {"exp_avg": m, "exp_avg_sq": v}


def _corrected(size: Expr, m: Expr, v: Expr, h: Inputs) -> Expr:
    """size * (m / c1) / (sqrt(v / c2) + eps), with the corrections moved into coefficients."""
    return (
        size
        * bias_ratio(h.betas[0], h.betas[1], h.step)
        * m
        / (sqrt(v) + h.eps * sqrt(1 - h.betas[1] ** h.step))
    )


def _either_decay(w: Expr, g: Expr, h: Inputs) -> tuple[Expr, Expr]:
    """The gradient with coupled decay, and the rate of decoupled decay."""
    coupled = where(h.decoupled_weight_decay, 0, h.weight_decay)
    return plus_decay(g, coupled, w), where(h.decoupled_weight_decay, h.lr * h.weight_decay, 0)


def _adam(w: Expr, g: Expr, decay: Expr, s: Inputs, h: Inputs, amsgrad: bool) -> Update:
    m, v, states = _moments(g, s, h)
    if amsgrad:
        v = states["max_exp_avg_sq"] = maximum(s.max_exp_avg_sq, v)
    return plus_decay(_corrected(h.lr, m, v, h), decay, w), states


@rule(hypers={**_HYPERS, "amsgrad": Switch(), **_DECOUPLED}, states=_states)
def adam(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam, as in torch."""
    return _adam(w, *_either_decay(w, g, h), s, h, h.amsgrad)


@rule(
    hypers={**_HYPERS, "weight_decay": nonnegative(0.01), "amsgrad": Switch(), "maximize": FLAG},
    states=_states,
)
def adamw(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam with decoupled weight decay, as in torch."""
    return _adam(w, g, h.lr * h.weight_decay, s, h, h.amsgrad)


@rule(hypers={**_HYPERS, **_DECOUPLED}, states=_AMSGRAD)
def amsgrad(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam with the running maximum of its second moment, as torch's amsgrad=True."""
    return _adam(w, *_either_decay(w, g, h), s, h, True)


@rule(
    hypers={"lr": nonnegative(1e-3), "betas": BETAS, "eps": Hyper(1e-8, above=0), "maximize": FLAG},
    states=_MOMENTS,
)
def sparse_adam(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """torch's SparseAdam, whose epsilon is not bias-corrected."""
    m, v, states = _moments(g, s, h)
    return h.lr * bias_ratio(h.betas[0], h.betas[1], h.step) * m / (sqrt(v) + h.eps), states


@rule(
    hypers={**_HYPERS, "lr": nonnegative(2e-3), "maximize": FLAG},
    states={"exp_avg": FINE_MEAN, "exp_inf": State(nonnegative=True)},
)
def adamax(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam with the infinity norm, as in torch."""
    g = plus_decay(g, h.weight_decay, w)
    m, norm = average(s.exp_avg, g, h.betas[0]), maximum(h.betas[1] * s.exp_inf, abs(g) + h.eps)
    return h.lr / (1 - h.betas[0] ** h.step) * m / norm, {"exp_avg": m, "exp_inf": norm}


@rule(
    hypers={
        **_HYPERS,
        "lr": nonnegative(2e-3),
        "momentum_decay": nonnegative(4e-3),
        "decoupled_weight_decay": FLAG,
        "maximize": FLAG,
    },
    states={**_MOMENTS, "mu_product": Scalar(1.0)},
)
def nadam(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam with Nesterov momentum, as in torch."""
    g, decay = _either_decay(w, g, h)
    m, v, states = _moments(g, s, h)
    mu, mu_next = (h.betas[0] * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (h.step, h.step + 1))
    product = states["mu_product"] = s.mu_product * mu
    root = sqrt(1 - h.betas[1] ** h.step)
    ahead = h.lr * root * (1 - mu) / (1 - product) * g + h.lr * root * mu_next / (1 - product * mu_next) * m
    return plus_decay(ahead / (sqrt(v) + h.eps * root), decay, w), states


@rule(hypers={**_HYPERS, "decoupled_weight_decay": FLAG, "maximize": FLAG}, states=_MOMENTS)
def radam(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Rectified Adam, as in torch."""
    g, decay = _either_decay(w, g, h)
    m, v, states = _moments(g, s, h)
    beta1, beta2 = h.betas
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * h.step * beta2**h.step / (1 - beta2**h.step)
    rectifier = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    size = h.lr * where(rho > 5, rectifier * bias_ratio(beta1, beta2, h.step), 1 / (1 - beta1**h.step))
    return plus_decay(size * m / where(rho > 5, sqrt(v) + h.eps, 1), decay, w), states


@rule(
    hypers={**_HYPERS, "eps": nonnegative(1e-16), "eps_root": nonnegative(1e-16), "maximize": FLAG},
    states={"exp_avg": FINE_MEAN, "exp_avg_var": FINE_SQUARES},
)
def adabelief(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """AdaBelief with decoupled weight decay, as in optax."""
    m, variance = belief(g, s.exp_avg, s.exp_avg_var, h.betas[0], h.betas[1], h.eps_root)
    amount = plus_decay(_corrected(h.lr, m, variance, h), h.lr * h.weight_decay, w)
    return amount, {"exp_avg": m, "exp_avg_var": variance}


@rule(hypers={**_HYPERS, "eps": nonnegative(1e-6), "maximize": FLAG}, states=_MOMENTS)
def lamb(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Adam scaled by each tensor's trust ratio, as in optax."""
    m, v, states = _moments(g, s, h)
    direction = plus_decay(_corrected(1, m, v, h), h.weight_decay, w)
    weight_norm, direction_norm = sqrt(tensor_sum(w * w)), sqrt(tensor_sum(direction * direction))
    trust = where(weight_norm == 0, 1, where(direction_norm == 0, 1, weight_norm / direction_norm))
    return h.lr * trust * direction, states


@rule(
    name="nd4j.amsgrad",
    hypers={"lr": nonnegative(1e-3), "beta1": BETA1, "beta2": BETA2, "epsilon": nonnegative(1e-8)},
    states={"m": State(), "v": _TRACKED, "h": _PEAK},
)
def nd4j_amsgrad(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """libnd4j's AMSGrad updater."""
    m, v = average(s.m, g, h.beta1), squares(s.v, g, h.beta2)
    peak = maximum(s.h, v)
    return h.lr * bias_ratio(h.beta1, h.beta2, h.step) * m / (sqrt(peak) + h.epsilon), {
        "m": m,
        "v": v,
        "h": peak,
    }
