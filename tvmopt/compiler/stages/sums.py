"""Sums over a line or a segment. They are float64, in an order that no schedule changes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ...runtime.abi.passes import Pass
from ..front.graph import Node, walk
from ..ir.emit import Cell, Code, Value
from .element import Element
from .lines import Line, Place


class Fold:
    """Combines values of any of these numbers of lanes, and of all of a warp's threads, into one."""

    def __init__(
        self, code: Code, dtype: str, combine: Callable[[Value, Value], Value], lanes: Iterable[int]
    ) -> None:
        self._code, self._combine = code, combine
        self._cells = {count: Cell(code.value(0, dtype, count)) for count in lanes}

    def add(self, value: Value) -> None:
        self._cells[value.lanes].set(self._combine(self._cells[value.lanes].get(), value))

    def result(self) -> Value:
        own = functools.reduce(
            self._combine, (cell.get().reduced(self._combine) for cell in self._cells.values())
        )
        return self._code.across_warp(own, self._combine)


@dataclass(frozen=True)
class Reader:
    """A back end's fixed way to visit a whole line, in places of these numbers of lanes."""

    lanes: Sequence[int]
    sweep: Callable[[Line, Callable[[Place], None]], None]

    def sums(self, code: Code, count: int) -> list[Fold]:
        return [Fold(code, "float64", Value.__add__, self.lanes) for _ in range(count)]

    def add(self, sums: Sequence[Fold], line: Line, terms: Callable[[Place], Iterable[Value]]) -> None:
        def body(place: Place) -> None:
            for total, term in zip(sums, terms(place), strict=False):
                total.add(term.to("float64").spread(place.lanes))

        self.sweep(line, body)


def _terms(
    element: Element, reductions: Sequence[Node], stage: int = 0
) -> Callable[[Place], Iterable[Value]]:
    """It also writes what the products of `stage` need."""

    def terms(place: Place) -> Iterable[Value]:
        evaluate = element.evaluation(place)
        for node, array in element.held(stage).items():
            array.store(place.line.start + place.offset, evaluate(node).spread(place.lanes))
        return map(evaluate, [node.args[0] for node in reductions])

    return terms


def _norm_terms(place: Place) -> Iterable[Value]:
    """The gradient's square, and a term that is NaN unless the gradient is finite."""
    gradient = place.gradient().to("float64")
    return gradient * gradient, gradient * 0.0


def read_row(element: Element, reader: Reader, line: Line, roots: Iterable[Node]) -> None:
    """Find the per-row states, and the row means that `roots` need: one sweep for each level of nesting."""
    element.load_row_states(line)
    needed = set(roots)
    for node in reversed(element.trace.nodes):
        needed.update(node.args if node in needed and not node.per_tensor else ())
    means = [node for node in element.trace.means if node in needed]
    while means:
        ready = [mean for mean in means if set(means).isdisjoint(walk(mean.args))]
        sums = reader.sums(element.code, len(ready))
        reader.add(sums, line, _terms(element, ready))
        for mean, total in zip(ready, sums, strict=True):
            line.row_values[mean] = (total.result() / line.length.to("float64")).to(
                element.spec.compute_dtype
            )
        element.code.barrier()  # a thread may now write what another has read
        means = [mean for mean in means if mean not in ready]


def partial_sums(
    element: Element, reader: Reader, sweep: Pass, segment: AbstractContextManager[Value]
) -> dict[int, Value]:
    """A segment's sums in a "measure" or "reduce" pass, by their places. `segment` counts its lines."""
    code, measuring = element.code, sweep.kind == "measure"
    places = range(2) if measuring else element.trace.places(sweep.stage)
    nodes = [] if measuring else element.trace.sums[places.start : places.stop]
    # Squares of float32 values can't overflow float64, so there the one sum shows NaN and infinity too.
    sums = reader.sums(
        code, (2 if element.spec.compute_dtype == "float64" else 1) if measuring else len(nodes)
    )
    with segment as number:
        line = element.lines.merged(number)
        read_row(element, reader, line, [*(node.args[0] for node in nodes), *element.held(sweep.stage)])
        reader.add(sums, line, _norm_terms if measuring else _terms(element, nodes, sweep.stage))
    totals = [total.result() for total in sums]
    return dict(zip(places, [totals[0], totals[-1] * 0.0] if measuring else totals, strict=True))
