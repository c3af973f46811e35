"""Runs a rule's function on TE variables, and reads the expressions that it returns into a graph."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any, NoReturn

from tvm import te
from tvm.ir._overload_prim_expr import EqualOp, NotEqualOp
from tvm.ir.expr import ExprOperand

from ...rules import Rule, Scalar, State, ops
from ...rules.contract import States
from ...rules.registry import located
from ...runtime.errors import RuleError, unknown
from .graph import CONDITIONS, Axes, Graph, Node, Trace, walk

_NODES = {"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "max", "Min": "min"}
_NODES |= {"LT": "lt", "LE": "le", "EQ": "eq", "NE": "ne", "And": "and", "Or": "or"}
_NODES |= {"BitwiseAnd": "and", "BitwiseOr": "or"}
_MIRRORED = {"GT": "lt", "GE": "le"}
_CALLS = {name: name for name in ("sqrt", "exp", "log", "tanh", "floor", "pow", "max", "min", "select")}
_CALLS |= {name: name for name in ("bounded", "tensor_sum", "row_mean")}
_CALLS |= {"fabs": "abs", "if_then_else": "select"}
_SYMBOLIC = "a rule's values are symbolic, so use the functions of tvmopt.rules, not math, NumPy or torch"

_patching = threading.RLock()


def _no_branching(_: Any) -> NoReturn:
    raise RuleError(
        "a Python if, and, or, max or min can't test a value that is only known at run time; "
        "use where(), maximum() or minimum() from tvmopt.rules, or declare a Switch"
    )


def _no_numpy(_: Any, function: Any, *arguments: Any) -> NoReturn:
    raise RuleError(f"it calls numpy.{function.__name__}; {_SYMBOLIC}")


_OPERATORS: dict[str, Callable[..., Any]] = {
    "__pow__": lambda base, exponent: ops.call("pow", base, exponent),
    "__rpow__": lambda exponent, base: ops.call("pow", base, exponent),
    "__abs__": lambda x: ops.call("fabs", x),
    "__pos__": lambda x: x,
    "__neg__": lambda x: x * -1.0,
    "__floordiv__": lambda a, b: ops.floor(a / b),
    "__rfloordiv__": lambda b, a: ops.floor(a / b),
    "__mod__": lambda a, b: a - b * ops.floor(a / b),
    "__rmod__": lambda b, a: a - b * ops.floor(a / b),
    "__bool__": _no_branching,
    "__array_function__": _no_numpy,
}


def _in_this_thread(method: Callable[..., Any], original: Callable[..., Any] | None) -> Callable[..., Any]:
    """Other threads may be using TVM meanwhile."""
    thread = threading.get_ident()
    return lambda *args: (original if original and threading.get_ident() != thread else method)(*args)


@contextmanager
def _python_operators() -> Iterator[None]:
    """Mend TE while a rule runs. It lacks some operators, `if x == 0` is false there, and np.sum(x) is x."""
    places = list(itertools.product((ExprOperand, EqualOp, NotEqualOp), _OPERATORS))
    with _patching:
        before = [(owner, name, vars(owner).get(name)) for owner, name in places]
        for owner, name in places:
            setattr(owner, name, _in_this_thread(_OPERATORS[name], getattr(owner, name, None)))
        try:
            yield
        finally:
            for owner, name, method in before:
                delattr(owner, name) if method is None else setattr(owner, name, method)


class _UnknownNameError(RuleError, AttributeError):
    """An AttributeError, so that getattr(h, name, default) works."""


class _Inputs:
    """`s` or `h`."""

    def __init__(self, kind: str, values: Mapping[str, Any]) -> None:
        self._kind, self._values = kind, values

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            raise _UnknownNameError(unknown(self._kind, name, self._values))
        return self._values[name]

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return name in self._values


class _Reader:
    """Makes the TE variables, and maps expressions over them to nodes."""

    def __init__(self) -> None:
        self.graph = Graph()
        # By address. Each entry keeps its expression alive, or a later one could be given that address.
        self._nodes: dict[int, tuple[Any, Node]] = {}

    def variable(self, node: Node) -> Any:
        variable = te.var(f"x{len(self._nodes)}", "float64")
        self._nodes[variable.__chandle__()] = variable, node
        return variable

    def leaf(self, op: str, axes: Axes, key: str | int | None = None) -> Any:
        return self.variable(self.graph.leaf(op, axes, key))

    def number(self, expr: Any) -> Node:
        node = self._read(expr)
        if node.op in CONDITIONS:
            return self.graph.apply("select", node, self.graph.constant(1), self.graph.constant(0))
        return node

    def _condition(self, expr: Any) -> Node:
        node = self._read(expr)
        return node if node.op in CONDITIONS else self.graph.apply("ne", node, self.graph.constant(0))

    def _read(self, expr: Any) -> Node:
        handle = expr.__chandle__()
        if handle not in self._nodes:
            self._nodes[handle] = expr, self._convert(expr)
        return self._nodes[handle][1]

    def _convert(self, expr: Any) -> Node:
        kind, apply = type(expr).__name__, self.graph.apply
        if kind in ("FloatImm", "IntImm"):
            return self.graph.constant(expr.value)
        if kind == "Cast" and (str(expr.ty) in ("float32", "float64") or str(expr.value.ty) == "bool"):
            return self.number(expr.value)
        if kind in _MIRRORED:
            return apply(_MIRRORED[kind], self.number(expr.b), self.number(expr.a))
        if kind in _NODES:
            read = self._condition if _NODES[kind] in ("and", "or") else self.number
            return apply(_NODES[kind], read(expr.a), read(expr.b))
        if kind in ("Not", "BitwiseNot"):
            return apply("not", self._condition(expr.a))
        if kind == "Select":
            return self._call("if_then_else", [expr.condition, expr.true_value, expr.false_value])
        if kind == "Call":
            name, args = expr.op.name.rpartition(".")[2], list(expr.args)
            return (
                self._call(args[0].value, args[1:]) if name == "call_pure_extern" else self._call(name, args)
            )
        raise RuleError(f"the operation {kind} is not available in a rule")

    def _call(self, name: str, args: list[Any]) -> Node:
        if name == "rsqrt":
            return self.graph.apply("div", self.graph.constant(1), self._call("sqrt", args))
        if name == "floor" and type(args[0]).__name__ == "Div":  # times a reciprocal, 41 / 41 is below 1
            return self.graph.apply(
                "floor", self.graph.verbatim("div", *map(self.number, (args[0].a, args[0].b)))
            )
        if name == "isnan":
            return self.graph.apply("ne", self.number(args[0]), self.number(args[0]))
        if name not in _CALLS:
            raise RuleError(f"the function {name} is not available in a rule")
        first = self._condition if _CALLS[name] == "select" else self.number
        return self.graph.apply(_CALLS[name], first(args[0]), *map(self.number, args[1:]))


def trace(rule: Rule, switches: Set[str]) -> Trace:
    declared = rule.states(switches)
    try:
        found = _run(rule, switches, declared)
        _check_axes(found, declared)
    except Exception as error:
        filename = getattr(getattr(rule.function, "__code__", None), "co_filename", "")
        raise RuleError(f"rule {rule.name}: {located(error, filename)}{_cause(error)}") from error
    return found


def _cause(error: Exception) -> str:
    if isinstance(error, RuleError):
        return str(error)
    if isinstance(error, RecursionError):
        return "its expressions are nested too deeply"
    text = str(error).strip().rpartition("\n")[2]
    if text.startswith("Check failed"):
        return f"TVM refuses the expression: {text.rpartition(': ')[2]}"
    hint = f"; {_SYMBOLIC}" if re.search(rf"\b(Var|Call|{'|'.join(_NODES)})\b", text) else ""
    return f"{type(error).__name__}: {text}{hint}"


def _run(rule: Rule, switches: Set[str], declared: States) -> Trace:
    reader = _Reader()
    graph, signature = reader.graph, rule.signature
    hypers: dict[str, Any] = {name: name in switches for name in signature.switches}
    for name, hyper in signature.hypers.items():
        parts = tuple(
            reader.leaf("hyper", Axes.TENSORS, signature.columns[name] + i) for i in range(hyper.size)
        )
        hypers[name] = parts if isinstance(hyper.default, tuple) else parts[0]
        if hyper.switch == "given" and name not in switches:
            hypers[name] = None
    hypers["step"], hypers["first"] = reader.leaf("step", Axes.TENSORS), reader.leaf("first", Axes.TENSORS)
    hypers["has"] = _Inputs("switch", {name: name in switches for name in signature.structural}).__getitem__
    states = {
        name: reader.leaf("scalar", Axes.TENSORS, name)
        if isinstance(state, Scalar)
        else reader.leaf("state", Axes.ROW if state.per_row else Axes.ELEMENT, name)
        for name, state in declared.items()
    }
    weight = graph.leaf("weight", Axes.ELEMENT)
    inputs = reader.variable(weight), reader.variable(_gradient(rule, graph))
    with _python_operators():
        result = rule.function(*inputs, _Inputs("state", states), _Inputs("hyperparameter", hypers))
    returned, updated = _results(result, declared)
    amount, new = reader.number(returned), {name: reader.number(expr) for name, expr in updated.items()}
    amount, new_weight = _applied(graph, weight, amount)
    scalars = {name: new.pop(name) for name, state in declared.items() if isinstance(state, Scalar)}
    return Trace(amount, new_weight, new, scalars)


def _gradient(rule: Rule, graph: Graph) -> Node:
    """The gradient as the rule sees it: unscaled, clipped, and negated under `maximize`."""
    scale = graph.leaf("scale", Axes.TENSORS)
    if "maximize" in rule.signature.hypers:
        flag = graph.leaf("hyper", Axes.TENSORS, rule.signature.columns["maximize"])
        negated = graph.apply("mul", scale, graph.constant(-1))
        scale = graph.apply("select", graph.apply("ne", flag, graph.constant(0)), negated, scale)
    return graph.apply("mul", scale, graph.leaf("gradient", Axes.ELEMENT))


def _results(result: Any, declared: States) -> tuple[Any, dict[str, Any]]:
    amount, states = result if isinstance(result, tuple | list) and len(result) == 2 else (result, {})
    if not isinstance(states, Mapping):
        raise RuleError("it must return the amount to subtract and a dict of new states")
    for name in states:
        if name not in declared:
            raise RuleError(f"it returns an {unknown('state', name, declared)}")
    for name in declared:
        if name not in states:
            raise RuleError(
                f"it returns no new value for the state {name!r}; return amount, {{{name!r}: ...}}"
            )
    return _expression("the amount", amount), {name: _expression(name, states[name]) for name in declared}


def _expression(what: str, value: Any) -> Any:
    try:
        return ops.expression(value)
    except RuleError:
        raise RuleError(f"it returns {type(value).__name__} for {what}, expected an expression") from None


def _applied(graph: Graph, weight: Node, amount: Node) -> tuple[Node, Node]:
    """The amount and the new weight. A bound applies to the weight itself, so that it is met exactly."""
    if amount.op != "bounded":
        return amount, graph.apply("sub", weight, amount)
    amount, limit = amount.args
    free = graph.apply("sub", weight, amount)
    over = graph.apply("lt", limit, graph.apply("abs", free))
    held = graph.apply("min", graph.apply("max", free, graph.apply("mul", limit, graph.constant(-1))), limit)
    return graph.apply("select", over, graph.apply("sub", weight, held), amount), held


def _check_axes(found: Trace, declared: States) -> None:
    if any(node.op == "bounded" for node in found.nodes):
        raise RuleError("bounded() may only wrap the whole amount that the rule returns")
    reductions = {*found.sums, *found.means}
    if any(node in reductions for outer in reductions for node in walk(outer.args)):
        raise RuleError("tensor_sum and row_mean can't be nested")
    for name, node in found.scalars.items():
        if not node.per_tensor:
            raise RuleError(f"the Scalar {name!r} gets a value for each element; reduce it with tensor_sum()")
    for name, node in found.states.items():
        state = declared[name]
        if isinstance(state, State) and state.per_row and node.axes not in Axes.ROW:
            raise RuleError(
                f"the per-row state {name!r} gets a value for each element; reduce it with row_mean()"
            )
