"""The graph's operations as TE expressions, in forms that keep NaN through TVM's standard lowering."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

Expr = Any


def constant(value: float, dtype: str) -> Expr:
    with np.errstate(over="ignore"):
        return tirx.FloatImm(dtype, float(np.dtype(dtype).type(value)))


def _bits(x: Expr) -> Expr:
    integer = str(x.ty).replace("float", "int")
    if isinstance(x, tirx.FloatImm):  # TVM's CUDA would take the address of the call that spells a NaN
        return tirx.const(int(np.array(x.value, str(x.ty)).view(integer)), integer)
    return tirx.reinterpret(integer, x)


def is_nan(x: Expr) -> Expr:
    """By the bits: the simplifier makes x != x false, and TVM's isnan does not vectorize."""
    bits = _bits(x)
    integer = str(bits.ty)
    infinity = int(np.array(math.inf, str(x.ty)).view(integer))
    return bits & tirx.const(np.iinfo(integer).max, integer) > tirx.const(infinity, integer)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """By a mask if the condition holds a Select: TVM's analyser takes exponential time on such nests."""
    inner: list[Expr] = []
    tvm_ffi.structural_walk(condition, (tirx.Select, inner.append))
    if not inner:
        return tirx.Select(condition, then, otherwise)
    bits = _bits(then)
    mask = tirx.Cast(bits.ty, condition) - tirx.const(1, str(bits.ty))
    return tirx.reinterpret(str(then.ty), bits ^ ((bits ^ _bits(otherwise)) & mask))


def cast(x: Expr, dtype: str) -> Expr:
    if str(x.ty) == dtype:
        return x
    if str(x.ty) == "bfloat16" and dtype != "float32":
        return cast(cast(x, "float32"), dtype)
    if dtype == "bfloat16":  # TVM rounds by adding to the bits, which turns some NaNs into zero or infinity
        x = cast(x, "float32")
        x = select(is_nan(x), constant(math.nan, "float32"), x)
    return tirx.Cast(dtype, x)


def as_number(condition: Expr, dtype: str) -> Expr:
    return tirx.Cast(dtype, condition)


def as_condition(number: Expr) -> Expr:
    return tirx.LT(constant(0, str(number.ty)), number)


def _not(condition: Expr) -> Expr:
    """Through a number, or the simplifier would turn not (a < b) into b <= a, which differs for NaN."""
    return tirx.EQ(as_number(condition, "float32"), constant(0, "float32"))


def _equal(a: Expr, b: Expr) -> Expr:
    return tirx.Not(is_nan(a)) if a.same_as(b) else tirx.EQ(a, b)


def _extreme(beats: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """TVM's max and min drop a NaN."""
    return lambda a, b: select(tirx.Or(beats(b, a), is_nan(b)), b, a)


def _tanh(x: Expr) -> Expr:
    """C's. TVM makes its own of exp, and loses the digits of small results."""
    return tirx.call_pure_extern(str(x.ty), "tanhf" if str(x.ty) == "float32" else "tanh", x)


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),  # TVM's own is false for NaN
    "and": tirx.And,
    "or": tirx.Or,
    "not": _not,
    "select": select,
    "tanh": _tanh,
    "max": _extreme(tirx.GT),
    "min": _extreme(tirx.LT),
}


def apply(op: str, *args: Expr) -> Expr:
    """Any other operation is TVM's function of that name."""
    return (_OPERATIONS.get(op) or getattr(tirx, op))(*args)
