"""Lets a rule call TVM's own functions, such as te.sqrt, and reads their results as symbols."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import te
from tvm.ir.expr import ExprOperand
from tvm.runtime import ObjectConvertible

from ...rules import ops
from ...rules.ops import Symbol, symbol
from ...runtime.errors import RuleError
from ...runtime.process.locks import new_lock

_NODES = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "LT", "LE", "EQ", "NE")}
_NODES |= {"And": "and", "Or": "or", "BitwiseAnd": "and", "BitwiseOr": "or"}
_MIRRORED = {"GT": "lt", "GE": "le"}
_CALLS = {name: name for name in ("sqrt", "exp", "log", "tanh", "sin", "cos", "atan2", "floor", "pow")}
_CALLS |= {"fabs": "abs", "if_then_else": "select"}
_NOT_OPERATORS = ("__init__", "__hash__", "__tvm_ffi_object__")
_OPERATORS = [
    name for name, member in vars(Symbol).items() if callable(member) and name not in _NOT_OPERATORS
]

_patching = new_lock()


def _in_this_thread(name: str, original: Callable[..., Any] | None) -> Callable[..., Any]:
    """Other threads may be using TVM meanwhile."""
    thread = threading.get_ident()

    def method(expr: Any, *args: Any) -> Any:
        if threading.get_ident() == thread:
            return getattr(symbol(expr), name)(*args)
        return original(expr, *args) if original else NotImplemented

    return method


@contextmanager
def symbolic_operators() -> Iterator[None]:
    """Give what TVM's functions return the operators of symbols. Its own fold 0 * x, and lack ** and abs."""
    with _patching:
        before = {name: vars(ExprOperand).get(name) for name in _OPERATORS}
        for name, method in before.items():
            setattr(ExprOperand, name, _in_this_thread(name, method))
        try:
            yield
        finally:
            for name, method in before.items():
                delattr(ExprOperand, name) if method is None else setattr(ExprOperand, name, method)


class Translation:
    """Between the symbols and the TVM expressions of one rule."""

    def __init__(self) -> None:
        # By address. Each entry keeps its expression alive, or a later one could be given that address.
        self._symbols: dict[int, tuple[Any, Symbol]] = {}

    def variable(self, value: Symbol) -> Any:
        dtype = (
            "bool"
            if value.op in ops.CONDITIONS
            else "float32"
            if value.op == "cast" and value.key == "float32"
            else "float64"
        )
        variable = te.var("x", dtype)
        self._symbols[variable.__chandle__()] = variable, value
        return variable

    def read(self, expr: Any) -> Symbol:
        """The outermost operation of `expr`. Its arguments are still to be read."""
        expr = expr.asobject() if isinstance(expr, ObjectConvertible) else expr
        handle = expr.__chandle__()
        if handle not in self._symbols:
            self._symbols[handle] = expr, _operation(expr)
        return self._symbols[handle][1]


def _operation(expr: Any) -> Symbol:
    kind = type(expr).__name__
    if kind in ("FloatImm", "IntImm"):
        return symbol(expr.value)
    if kind == "Cast":
        return symbol(expr.value).astype(expr.ty)
    if kind in _MIRRORED:
        return ops.call(_MIRRORED[kind], expr.b, expr.a)
    if kind in _NODES:
        return ops.call(_NODES[kind], expr.a, expr.b)
    if kind in ("Not", "BitwiseNot"):
        return ops.call("not", expr.a)
    if kind == "Select":
        return ops.where(expr.condition, expr.true_value, expr.false_value)
    if kind != "Call":
        raise RuleError(f"the operation {kind} is not available in a rule")
    name, args = expr.op.name.rpartition(".")[2], list(expr.args)
    if name == "call_pure_extern":
        name = args.pop(0).value
    if name == "rsqrt":
        return 1 / ops.sqrt(*args)
    if name == "isnan":
        return ops.call("ne", *args, *args)
    if name not in _CALLS:
        raise RuleError(f"the function {name} is not available in a rule")
    return ops.call(_CALLS[name], *args)
