"""Write an update rule once, and get every storage format, row gradients, tuning and bundles."""

from ..runtime.abi.signature import Hyper, Rank, Switch
from . import adam, adaptive, ftrl, mxnet, sgd, sign_based  # noqa: F401  (they register themselves)
from .contract import Rule, Scalar, State
from .ops import (
    assigned,
    atan2,
    average,
    bounded,
    clip,
    cos,
    exp,
    floor,
    log,
    matrix_shape,
    maximum,
    minimum,
    row_mean,
    sign,
    sin,
    sqrt,
    tanh,
    tensor_mean,
    tensor_sum,
    where,
)
from .registry import rule

__all__ = [
    "Hyper",
    "Rank",
    "Rule",
    "Scalar",
    "State",
    "Switch",
    "assigned",
    "atan2",
    "average",
    "bounded",
    "clip",
    "cos",
    "exp",
    "floor",
    "log",
    "matrix_shape",
    "maximum",
    "minimum",
    "row_mean",
    "rule",
    "sign",
    "sin",
    "sqrt",
    "tanh",
    "tensor_mean",
    "tensor_sum",
    "where",
]
