"""Follow the regularised leader."""

from ..runtime.abi.signature import Hyper
from .common import FLAG, Inputs, Update, nonnegative
from .contract import State
from .ops import Expr, assigned, clip, where
from .registry import rule


@rule(
    hypers={
        "lr": Hyper(1e-3, above=0),
        "learning_rate_power": Hyper(-0.5, high=0),
        "initial_accumulator_value": nonnegative(0.1),
        "l1_regularization_strength": nonnegative(0.0),
        "l2_regularization_strength": nonnegative(0.0),
        "l2_shrinkage_regularization_strength": nonnegative(0.0),
        "beta": nonnegative(0.0),
        "maximize": FLAG,
    },
    # The weight is their ratio, so it would take on any rounding of theirs.
    states={
        "accumulator": State("initial_accumulator_value", nonnegative=True, min_bits=32),
        "linear": State(min_bits=32),
    },
)
def ftrl(w: Expr, g: Expr, s: Inputs, h: Inputs) -> Update:
    """FTRL-Proximal, whose L1 term makes weights exactly zero, as in Keras."""
    total, power, l1 = s.accumulator + g * g, -h.learning_rate_power, h.l1_regularization_strength
    old, new = s.accumulator**power, total**power
    growth = where((power == 0.5) & (new > 0), g * g / (new + old), new - old)  # two roots would cancel
    linear = s.linear + (g + (2 * h.l2_shrinkage_regularization_strength - growth * (1 / h.lr)) * w)
    curvature = new * (1 / h.lr) + (h.beta / h.lr + 2 * h.l2_regularization_strength)
    weight = where(abs(linear) <= l1, 0, (clip(linear, -l1, l1) - linear) / curvature)
    return assigned(weight), {"accumulator": total, "linear": linear}
