"""Finds a line's elements and gradient, for dense and for row gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from ...runtime.abi.formats import BLOCK
from ...runtime.abi.job import Column
from ..formats import noise, storage
from ..front.graph import Node
from ..ir.emit import Array, Cell, Value
from .coefficients import Job


class Access:
    """Reaches the arrays with an item for each element, by their columns. This one goes to memory."""

    def load(self, place: "Place", column: int) -> Value:
        return place.line.arrays[column].load(place.line.start_in(column) + place.offset, place.lanes)

    def store(self, place: "Place", column: int, item: Value) -> None:
        place.line.arrays[column].store(place.line.start_in(column) + place.offset, item)


MEMORY = Access()


@dataclass
class Place:
    """`lanes` neighbouring elements of a line."""

    line: "Line"
    offset: Value
    lanes: int
    scales: Mapping[int, Value] = field(default_factory=dict)  # this block's bytes, by their states' columns
    access: Access = MEMORY

    def load(self, column: int) -> Value:
        return self.access.load(self, column)

    def store(self, column: int, item: Value) -> None:
        self.access.store(self, column, item)

    @cached_property
    def noise(self) -> noise.Noise:
        return noise.Noise(self.line.key, self.line.start + self.offset, self.lanes)

    def gradient(self) -> Value:
        line, code, spec = self.line, self.offset.code, self.line.lines.spec
        first = storage.widen(self.load(Column.GRAD), spec.grad_dtype).to(spec.compute_dtype)
        if line.more is None:
            return first
        merged = Cell(first)
        with code.when(line.more >= 0):
            # In float64, so that a row named a million times is as exact as one named twice.
            total = Cell(first.to("float64"))
            with code.follow(line.more) as position:
                addend = line.arrays[Column.GRAD].load(position.get() * line.length + self.offset, self.lanes)
                total.set(total.get() + storage.widen(addend, spec.grad_dtype).to("float64"))
                position.set(line.lines.following.load(position.get()))
            merged.set(total.get().to(first.dtype))
        return merged.get()


@dataclass
class Line:
    """One update of one line."""

    lines: "Lines"
    row: Value
    length: Value
    start: Value  # in the state arrays
    starts: Mapping[int, Value]  # in the arrays where it differs
    key: Value
    more: Value | None = None  # the next position to merge into the gradient, or -1
    row_values: dict[Node | str, Value] = field(default_factory=dict)  # row means, per-row states by name

    @property
    def arrays(self) -> dict[int, Array]:
        return self.lines.arrays

    def start_in(self, column: int) -> Value:
        return self.starts.get(column, self.start)

    def block(self, offset: Value) -> Value:
        """Which scale byte goes with an element."""
        return self.row * ((self.lines.width + (BLOCK - 1)) // BLOCK) + offset // BLOCK

    def scales(self, offset: Value) -> dict[int, Value]:
        return {column: self.arrays[column + 1].load(self.block(offset)) for column in self.lines.blocked}


class Lines:
    """The lines of a job. Make one outside the loops."""

    def __init__(self, job: Job) -> None:
        self._code, self.spec, layout = job.code, job.kernel.spec, job.kernel.layout
        self.sparse = self.spec.mode == "rows"
        slots = dict(enumerate(layout.slots, Column.SLOTS))
        self.columns = {slot.name: column for column, slot in slots.items()}
        dtypes = {Column.WEIGHT: self.spec.dtype, Column.GRAD: self.spec.grad_dtype}
        dtypes |= {Column.OUT: self.spec.grad_dtype} if self.spec.mode == "out" else {}
        # The columns of the arrays with an item for each element, and of those whose scales are the next.
        self.streams = [*dtypes, *(column for column, slot in slots.items() if slot.per == "element")]
        self.blocked = [self.columns[state.name] for state in layout.states if state.form.blocked]
        dtypes |= {column: slot.dtype for column, slot in slots.items()}
        self.arrays = {
            column: job.array(column, storage.container(dtype)) for column, dtype in dtypes.items()
        }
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
        return Line(self, number, (self._count - start).at_most(self.width), start, {}, self._key)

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
        weight = self._packed.select(number, row) * self.width
        starts = {Column.WEIGHT: weight, Column.GRAD: position * self.width}
        return Line(self, row, self.width, row * self.width, starts, key, more)
