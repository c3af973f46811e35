"""Finds a line's elements and gradient, for dense and for row gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...runtime.abi.job import Column
from ...runtime.abi.spec import BLOCK
from ..formats import noise
from ..front.graph import Node
from ..ir.emit import Array, Cell, Value
from .coefficients import Job
from .element import Element, Place


@dataclass
class Line:
    """One update of one line."""

    lines: "Lines"
    row: Value
    length: Value
    start: Value  # in the state arrays
    weight_start: Value
    gradient_start: Value
    key: Value
    more: Value | None = None  # the next position to merge into the gradient, or -1
    row_values: dict[Node | str, Value] = field(default_factory=dict)

    def place(self, offset: Value, lanes: int, scales: Mapping[str, Value] | None = None) -> Place:
        indices = self.start + offset, self.weight_start + offset
        return Place(
            *indices, lanes, lambda: self._gradient(offset, lanes), self.key, self.row_values, scales or {}
        )

    def _gradient(self, offset: Value, lanes: int) -> Value:
        element, code = self.lines.element, offset.code
        first = element.load_gradient(self.gradient_start + offset, lanes)
        if self.more is None:
            return first
        merged = Cell(first)
        with code.when(self.more >= 0):
            # In float64, so that a row named a million times is as exact as one named twice.
            total = Cell(first.to("float64"))
            with code.follow(self.more) as position:
                addend = element.load_gradient(position.get() * self.lines.width + offset, lanes)
                total.set(total.get() + addend.to("float64"))
                position.set(self.lines.following.load(position.get()))
            merged.set(total.get().to(first.dtype))
        return merged.get()


class Lines:
    """The lines of a job. Make one outside the loops."""

    def __init__(self, job: Job) -> None:
        self.element, self._code = Element(job), job.code
        self.sparse = job.kernel.spec.mode == "rows"
        self.width, self._count, self._key = map(job.words.load, (Column.WIDTH, Column.COUNT, Column.KEY))
        self._rows, self._heads = job.array(Column.ROWS, "int64"), job.array(Column.HEADS, "int64")
        self.following: Array = job.array(Column.NEXT, "int64")
        self._sequential = job.words.load(Column.SEQUENTIAL).differs(0)
        self._packed = job.words.load(Column.PACKED).differs(0)

    def merged(self, number: Value) -> Line:
        """The line with its whole gradient."""
        if self.sparse:
            head = self._heads.load(number)
            return self._listed(number, head, self.following.load(head), self._key)
        start = number * self.width
        return Line(self, number, (self._count - start).at_most(self.width), start, start, start, self._key)

    @contextmanager
    def updates(self, number: Value) -> Iterator[Line]:
        """Runs the block once or, for sequential rows, once for each occurrence."""
        if not self.sparse:
            yield self.merged(number)
            return
        key = Cell(self._key)
        with self._code.follow(self._heads.load(number)) as position:
            following = self.following.load(position.get())
            yield self._listed(number, position.get(), self._sequential.select(-1, following), key.get())
            position.set(self._sequential.select(following, -1))
            key.set(noise.next_key(key.get()))

    def _listed(self, number: Value, position: Value, more: Value, key: Value) -> Line:
        row = self._rows.load(number)
        starts = (line * self.width for line in (row, self._packed.select(number, row), position))
        return Line(self, row, self.width, next(starts), next(starts), next(starts), key, more)


class Scales:
    """The scale bytes of a line's 8-bit blocks."""

    def __init__(self, line: Line) -> None:
        self._element = line.lines.element
        self._first = line.row * ((line.lines.width + (BLOCK - 1)) // BLOCK)

    def _bytes(self, name: str) -> Array:
        return self._element.slots[self._element.states[name].scale]

    def at(self, offset: Value) -> dict[str, Value]:
        block = self._first + offset // BLOCK
        return {
            name: form.scale(self._bytes(name).load(block)) for name, form in self._element.blocked.items()
        }

    def store(self, name: str, offset: Value, byte: Value) -> None:
        self._bytes(name).store(self._first + offset // BLOCK, byte)


def load_row_states(line: Line) -> None:
    element = line.lines.element
    for name, state in element.states.items():
        if state.per_row:
            line.row_values[name] = element.slots[name].load(line.row)


def reduced_terms(line: Line, reductions: Sequence[Node]) -> Callable[[Place], list[Value]]:
    def terms(place: Place) -> list[Value]:
        evaluate = line.lines.element.evaluation(place)
        return [evaluate(node.args[0]) for node in reductions]

    return terms


def set_row_means(line: Line, means: Sequence[Node], totals: Sequence[Value]) -> None:
    dtype = line.lines.element.spec.compute_dtype
    for node, total in zip(means, totals, strict=True):
        line.row_values[node] = (total / line.length.to("float64")).to(dtype)


def norm_terms(place: Place) -> list[Value]:
    """The gradient's square and, for a float64 one, a term that is NaN unless it is finite.

    Squares of float32 values can't overflow float64, so there the one sum shows NaN and infinity too.
    """
    gradient = place.gradient()
    g = gradient.to("float64")
    return [g * g, g * 0.0] if gradient.dtype == "float64" else [g * g]
