"""The CPU functions of a kernel. `glue/steps.c` calls them, segment by segment, from any thread."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...runtime.abi.job import Column
from ...runtime.abi.spec import BLOCK
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..ir.emit import Array, Cell, Code, Value
from ..stages import coefficients
from ..stages.coefficients import Job
from ..stages.element import Place
from ..stages.lines import Line, Lines, Scales, load_row_states, norm_terms, reduced_terms, set_row_means
from .grouping import group

_CACHE_LINE = 64
_SUM_LANES = 16  # fixed, so that no schedule changes the order of a sum
_TAIL_LANES = 8
_ROW_PREFETCH_ELEMENTS = 256  # past these, the hardware has seen the stream

Body = Callable[[Value, int], None]  # takes an offset and a number of lanes


def functions(kernel: Kernel, knobs: Knobs, native_half: bool) -> dict[str, Any]:
    """The PrimFuncs by name. Those that the kernel has no use for are left out."""
    writer = _Writer(kernel, knobs)
    parts = {
        "measure": writer.measure,
        "total": writer.total,
        "prepare": writer.prepare,
        "update": writer.update,
    }
    if kernel.layout.sums:
        parts |= {"reduce": writer.reduce, "combine": writer.combine}
    if kernel.spec.mode == "rows":
        parts["group"] = group
    made = {}
    for name, write in parts.items():
        code = Code(native_half)
        write(code)
        made[name] = code.function()
    return made


def _sweep(code: Code, begin: Value, end: Value, widths: Sequence[int], body: Body) -> None:
    """Cover a range with each width in turn, widest first. A predicate would make a loop scalar."""
    for width in widths:
        with code.loop(begin, end, width) as offset:
            body(offset, width)
        begin = end - ((end - begin) & (width - 1))


class _Sums:
    """float64 sums over elements, in a fixed order."""

    def __init__(self, code: Code, count: int) -> None:
        self._code = code
        self._cells = {
            lanes: [Cell(code.value(0.0, "float64", lanes)) for _ in range(count)]
            for lanes in (_SUM_LANES, 1)
        }

    def add(self, line: Line, terms: Callable[[Place], Sequence[Value]]) -> None:
        def body(offset: Value, lanes: int) -> None:
            for cell, term in zip(
                self._cells[lanes], terms(line.place(offset, lanes, scales(offset))), strict=True
            ):
                cell.set(cell.get() + term.to("float64"))

        scales = Scales(line).at
        _sweep(self._code, self._code.value(0, "int64"), line.length, list(self._cells), body)

    def totals(self) -> list[Value]:
        pairs = zip(*self._cells.values(), strict=True)
        return [wide.get().reduced(Value.__add__) + tail.get() for wide, tail in pairs]


@dataclass
class _Writer:
    kernel: Kernel
    knobs: Knobs

    def total(self, code: Code) -> None:
        table, count, gate = code.parameters("table", "count", "gate")
        with code.loop(0, count) as index:
            coefficients.add_to_gate(Job.at(code, self.kernel, table, index), gate)

    def prepare(self, code: Code) -> None:
        table, count, gate = code.parameters("table", "count", "gate")
        scale, going = coefficients.decide(code, gate)
        with code.loop(0, count) as index:
            job, previous = (Job.at(code, self.kernel, table, i) for i in (index, (index - 1).at_least(0)))
            coefficients.prepare(job, scale, going, previous)

    def combine(self, code: Code) -> None:
        table, count, _ = code.parameters("table", "count", "gate")
        with code.loop(0, count) as index:
            coefficients.combine(Job.at(code, self.kernel, table, index))

    def _segment(self, code: Code) -> tuple[Job, Value, Value, Array]:
        address, begin, end, partials = code.parameters("job", "begin", "end", "partials")
        return Job(code, self.kernel, address), begin, end, code.memory(partials, "float64")

    def measure(self, code: Code) -> None:
        job, begin, end, partials = self._segment(code)
        wide = self.kernel.spec.compute_dtype == "float64"
        lines, sums = Lines(job), _Sums(code, 2 if wide else 1)
        with code.loop(begin, end) as number:
            sums.add(lines.merged(number), norm_terms)
        totals = sums.totals()
        partials.store(0, totals[0])
        partials.store(1, totals[-1] * 0.0)

    def reduce(self, code: Code) -> None:
        job, begin, end, partials = self._segment(code)
        with code.when(job.active()):
            lines, sums = Lines(job), _Sums(code, self.kernel.layout.sums)
            with code.loop(begin, end) as number:
                line = lines.merged(number)
                load_row_states(line)
                sums.add(line, reduced_terms(line, self.kernel.trace.sums))
            for place, total in enumerate(sums.totals()):
                partials.store(place, total)

    def update(self, code: Code) -> None:
        job, begin, end, _ = self._segment(code)
        with code.when(job.active()):
            lines, last = Lines(job), job.words.load(Column.END) - 1
            with code.loop(begin, end) as number:
                if lines.sparse and self.knobs.prefetch:
                    ahead = (code.value(self.knobs.prefetch, "int64") // lines.width).at_least(1)
                    self._prefetch_row(code, lines.merged((number + ahead).at_most(last)))
                with lines.updates(number) as line:
                    self._update_line(code, line)

    def _update_line(self, code: Code, line: Line) -> None:
        element, means, zero = line.lines.element, self.kernel.trace.means, code.value(0, "int64")
        load_row_states(line)
        if means:
            sums = _Sums(code, len(means))
            sums.add(line, reduced_terms(line, means))
            set_row_means(line, means, sums.totals())
        if element.blocked:
            self._update_blocks(code, line)
        else:

            def update(offset: Value, lanes: int) -> None:
                element.update(line.place(offset, lanes))

            _sweep(code, zero, line.length, self._widths, self._unrolled(update, line))
        element.store_row_states(line.place(zero, 1), line.row)

    def _update_blocks(self, code: Code, line: Line) -> None:
        with code.loop(0, line.length + (BLOCK - 1), BLOCK) as start:
            length = (line.length - start).at_most(BLOCK)
            with code.when(length.equals(BLOCK)):
                self._update_block(code, line, start, code.value(BLOCK, "int64"), self._widths[:1])
            with code.otherwise():
                self._update_block(code, line, start, length, self._widths_from(self.knobs.lanes))

    def _update_block(
        self, code: Code, line: Line, start: Value, length: Value, widths: Sequence[int]
    ) -> None:
        """Two sweeps: the new values wait on the stack until their largest has set the block's scale."""
        element, scales = line.lines.element, Scales(line)
        old_scales = scales.at(start)
        waiting = {name: code.local("uint16", BLOCK) for name in element.blocked}
        lane_counts = dict.fromkeys(min(width, self.knobs.lanes) for width in widths)
        peaks = {name: {n: Cell(code.value(0, "int16", n)) for n in lane_counts} for name in element.blocked}

        def compute(offset: Value, lanes: int) -> None:
            for name, value in element.update(line.place(offset, lanes, old_scales)).items():
                waiting[name].store(offset - start, value)
                peaks[name][lanes].set(peaks[name][lanes].get().at_least(element.blocked[name].peak(value)))

        _sweep(code, start, start + length, widths, self._unrolled(compute, line))
        codings = {}
        for name, form in element.blocked.items():
            tops = [cell.get().reduced(Value.at_least) for cell in peaks[name].values()]
            byte = form.scale_byte(functools.reduce(Value.at_least, tops))
            scales.store(name, start, byte)
            codings[name] = element.block_coding(name, byte, line.place(start, 1))

        def encode(offset: Value, lanes: int) -> None:
            place = line.place(offset, lanes)
            for name, values in waiting.items():
                element.store_blocked(name, place, values.load(offset - start, lanes), codings[name])

        _sweep(code, start, start + length, widths, self._unrolled(encode))

    @property
    def _widths(self) -> list[int]:
        return self._widths_from(self.knobs.lanes * self.knobs.unroll)

    def _widths_from(self, widest: int) -> list[int]:
        return list(dict.fromkeys([widest, min(self.knobs.lanes, _TAIL_LANES), 1]))

    def _unrolled(self, body: Body, prefetched: Line | None = None) -> Body:
        """`body` for any width, as whole vectors one after another."""

        def wide(offset: Value, width: int) -> None:
            if (
                prefetched
                and self.knobs.prefetch
                and width == self._widths[0]
                and not prefetched.lines.sparse
            ):
                for array, start in _streams(prefetched):
                    for step in range(0, width, _per_cache_line(array)):
                        array.prefetch(start + offset + (self.knobs.prefetch + step), self.knobs.locality)
            for step in range(0, width, self.knobs.lanes):
                body(offset + step, min(width, self.knobs.lanes))

        return wide

    def _prefetch_row(self, code: Code, line: Line) -> None:
        for array, start in _streams(line):
            step = _per_cache_line(array)
            # Up to the line of the last element, since a row need not start on a cache line.
            with code.loop(0, line.length.at_most(_ROW_PREFETCH_ELEMENTS) + (2 * step - 1), step) as offset:
                array.prefetch(start + offset.at_most(line.length - 1), self.knobs.locality)


def _per_cache_line(array: Array) -> int:
    return _CACHE_LINE // np.dtype(array.dtype).itemsize


def _streams(line: Line) -> Iterator[tuple[Array, Value]]:
    """The arrays with an item for each element, and where the line starts in them."""
    element = line.lines.element
    yield element.weight, line.weight_start
    yield element.gradient, line.gradient_start
    for name in element.element_slots:
        yield element.slots[name], line.start
