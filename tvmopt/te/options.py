"""A rule's options on this route: switches select a definition, and the rest fill its `hyper` array."""

import os
from collections.abc import Mapping, Set
from functools import reduce
from typing import Any

import numpy as np

from ..builder.variants import Variants
from ..compiler.front.graph import Axes, Graph, Node
from ..rules import Rule, registry
from ..runtime.abi.signature import Signature, parse_flag
from ..runtime.errors import InvalidTypeError, InvalidValueError, unknown
from ..runtime.step.settings import Settings, presence

RuleName = str | os.PathLike[str] | Rule
_MOST_TURNS = 1000


def hyper(rule: RuleName, **options: Any) -> np.ndarray:
    """The float64 array that a definition reads its hyperparameters from. `options` are as in `create`.

    After the hyperparameters comes an entry for each `Switch`: 1 for on, -1 for off, 0 if it was not given.
    """
    signature = registry.find(rule).signature
    settings = Settings(signature, [0], options)
    said = [(name in options) * (1 if name in settings.switches else -1) for name in signature.switches]
    return np.concatenate([settings.values({})[0], said])


def length(signature: Signature) -> int:
    return signature.width + len(signature.switches)


def switches(rule: RuleName, **options: Any) -> dict[str, Any]:
    """The keywords for `compute` and `prim_func` that go with these options of `hyper`."""
    signature = registry.find(rule).signature
    settings = Settings(signature, [0], options)
    present = presence(signature, settings.values({}))
    on = {name: name in settings.switches or any(present.get(name, ())) for name in _chosen(signature)}
    return on | {name: options.get(name, signature.hypers[name].default) for name in _whole(signature)}


def _whole(signature: Signature) -> list[str]:
    """The hyperparameters that may count the turns of a loop, which a definition unrolls."""
    return [name for name, x in signature.hypers.items() if x.whole and not (x.choices or x.switch)]


def counts(signature: Signature, given: Mapping[str, Any]) -> dict[int, int]:
    """Their values, by their columns."""
    found = {}
    for name in _whole(signature):
        option = signature.hypers[name]
        for column, value in enumerate(
            option.parse(name, given.get(name, option.default)), signature.columns[name]
        ):
            if not abs(value) <= _MOST_TURNS:
                raise InvalidValueError(f"{name} is {value:g}, past a definition's limit of {_MOST_TURNS}")
            found[column] = int(value)
    return found


def _chosen(signature: Signature) -> list[str]:
    """The switches that do not follow from the weight's rank."""
    return [name for name in signature.structural if name in signature.options]


def switched_on(rule: Rule, given: Mapping[str, Any], rank: int) -> set[str]:
    """The switches that are on for a weight of this rank, from keywords that may name nothing else."""
    signature = rule.signature
    for name in given:
        if name not in signature.options:
            raise InvalidTypeError(unknown(f"{rule.name} switch", name, _chosen(signature)))
        if name not in (*signature.structural, *_whole(signature)):
            raise InvalidTypeError(f"{name} is read at run time; give it to tvmopt.te.hyper")
    chosen = {
        name: _is_on(signature, name, given.get(name, signature.options[name].default))
        for name in _chosen(signature)
    }
    chosen |= {name: name in signature.ranked(rank) for name in signature.ranks}
    _, spec = Variants.parse(None, None, None, None, False, chosen).expand([rule])[0]  # refuses a conflict
    return set(spec.switches)


def _is_on(signature: Signature, name: str, value: Any) -> bool:
    if name in signature.switches or isinstance(value, bool | np.bool_):
        return parse_flag(name, value)
    option = signature.hypers[name]
    number = option.parse(name, value)[0]
    return number != 0 if option.switch == "nonzero" else value is not None


class Guards:
    """What the runtime checks before it calls a kernel, as conditions that a definition evaluates itself."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._graph = signature, Graph()

    def _entry(self, column: int) -> Node:
        return self._graph.leaf("hyper", Axes.TENSORS, column)

    def _value(self, name: str) -> Node:
        return self._entry(self._signature.columns[name])

    def _is(self, op: str, a: Node | float, b: Node | float) -> Node:
        return self._graph.apply(op, *(x if isinstance(x, Node) else self._graph.constant(x) for x in (a, b)))

    def _agrees(self, condition: Node, wanted: bool) -> Node:
        return condition if wanted else self._graph.apply("not", condition)

    def _size(self, name: str) -> Node:
        return self._graph.apply("abs", self._value(name))

    def _all(self, conditions: list[Node]) -> Node:
        return reduce(lambda a, b: self._is("and", a, b), conditions)

    def unless_skipped(self, new: Node, old: Node) -> Node:
        sizes = [self._size(name) for name, option in self._signature.hypers.items() if option.skips]
        going = [self._is("and", self._is("lt", 0, size), self._is("lt", size, np.inf)) for size in sizes]
        return self._graph.apply("select", self._all(going), new, old) if going else new

    def poisoned_if_misused(self, value: Node, on: Set[str], counts: Mapping[int, int]) -> Node:
        """NaN if `step` is below 1 or `hyper` is for other switches. A compute definition can't raise."""
        graph, signature = self._graph, self._signature
        fits = [self._is("le", 1, graph.leaf("step", Axes.TENSORS))]
        fits += [self._is("eq", self._entry(column), count) for column, count in counts.items()]
        for name, option in signature.hypers.items():
            if option.switch == "nonzero":
                fits.append(self._agrees(self._is("ne", self._value(name), 0), name in on))
            if option.switch == "given":
                fits.append(
                    self._agrees(self._is("ne", self._value(name), self._value(name)), name not in on)
                )
        for column, (name, switch) in enumerate(signature.switches.items(), signature.width):
            fits.append(self._is("ne", self._entry(column), -1 if name in on else 1))
            for other in (*switch.needs, *switch.excludes) if name in on else ():
                if other in signature.hypers:
                    fits.append(self._agrees(self._is("lt", 0, self._size(other)), other in switch.needs))
            fits += [
                self._agrees(self._is("ne", x, x), name in on) for x in map(self._value, switch.replaces)
            ]
        factor = graph.apply("select", self._all(fits), graph.constant(1), graph.constant(np.nan))
        return graph.apply("mul", value, factor)
