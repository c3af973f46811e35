"""Stochastic gradient descent."""

from ..runtime.abi.signature import Hyper, Switch
from .common import FLAG, Inputs, Update, nonnegative, plus_decay
from .contract import State
from .ops import Expr, where
from .registry import rule


@rule(
    hypers={
        "lr": nonnegative(1e-3),
        "momentum": Hyper(0.0, low=0, switch="nonzero"),
        "dampening": Hyper(0.0),
        "weight_decay": nonnegative(0.0),
        "nesterov": Switch(needs=("momentum",), excludes=("dampening",)),
        "maximize": FLAG,
    },
    states=lambda on: {"momentum_buffer": State()} if "momentum" in on else {},
)
def sgd(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """SGD with optional momentum, as in torch."""
    g = plus_decay(g, h.weight_decay, w)
    if not h.has("momentum"):
        return h.lr * g, {}
    buffer = h.momentum * s.momentum_buffer + where(h.first, 1, 1 - h.dampening) * g
    return h.lr * (g + h.momentum * buffer if h.nesterov else buffer), {"momentum_buffer": buffer}
