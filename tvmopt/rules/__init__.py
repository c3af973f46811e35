"""Write an update rule once, and get every storage format, row gradients, tuning and bundles."""

from ..runtime.abi.signature import Hyper, Switch
from . import adam, adaptive, mxnet, sgd, sign_based  # noqa: F401  (they register themselves)
from .contract import Rule, Scalar, State
from .ops import (
    average,
    bounded,
    clip,
    exp,
    floor,
    log,
    maximum,
    minimum,
    row_mean,
    sign,
    sqrt,
    tanh,
    tensor_sum,
    where,
)
from .registry import rule

__all__ = [
    "Hyper",
    "Rule",
    "Scalar",
    "State",
    "Switch",
    "average",
    "bounded",
    "clip",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "row_mean",
    "rule",
    "sign",
    "sqrt",
    "tanh",
    "tensor_sum",
    "where",
]
