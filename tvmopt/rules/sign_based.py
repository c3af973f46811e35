"""Rules that move every element by the same distance."""

from ..runtime.abi.signature import Hyper
from .common import DECAY, FINE_MEAN, Inputs, Update, nonnegative, plus_decay
from .ops import Expr, average, sign
from .registry import rule


@rule(
    hypers={"lr": nonnegative(1e-4), "betas": Hyper((0.9, 0.99), low=0, below=1), **DECAY},
    states={"exp_avg": FINE_MEAN},
)
def lion(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """Lion with decoupled weight decay, as in optax."""
    amount = plus_decay(h.lr * sign(average(s.exp_avg, g, h.betas[0])), h.lr * h.weight_decay, w)
    return amount, {"exp_avg": average(s.exp_avg, g, h.betas[1])}


@rule(
    hypers={"lr": nonnegative(0.01), "momentum": Hyper(0.9, low=0, below=1), **DECAY},
    states={"momentum_buffer": FINE_MEAN},
)
def signum(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """The sign of the gradient's moving average, with decoupled weight decay."""
    m = average(s.momentum_buffer, g, h.momentum)
    return plus_decay(h.lr * sign(m), h.lr * h.weight_decay, w), {"momentum_buffer": m}
