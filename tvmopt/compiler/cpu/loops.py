"""The CPU functions of a kernel. `glue/steps.c` calls them, segment by segment, from any thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...runtime.abi.formats import BLOCK
from ...runtime.abi.job import Column
from ...runtime.abi.passes import Pass
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..ir.emit import Array, Code, Lowering, Value
from ..stages import coefficients, swap
from ..stages.coefficients import Job
from ..stages.columns import compute_columns
from ..stages.element import Element
from ..stages.lines import Line, Place
from ..stages.start import first_items, widened
from ..stages.sums import Reader, partial_sums
from ..stages.update import update_block, updating
from ..targets import Target
from .grouping import group

_BURST = 32  # rows
_CACHE_LINE = 64
_TAIL_LANES = 8
_ROW_PREFETCH_ELEMENTS = 256  # past these, the hardware has seen the stream

Body = Callable[[Value, int], None]  # takes an offset and a number of lanes


def functions(kernel: Kernel, knobs: Knobs, target: Target) -> dict[str, Any]:
    """The PrimFuncs by name: one for each pass, and the helpers that the glue calls."""
    lowering, made = Lowering(target.native_half, evens_first=kernel.narrow), {}
    for each in kernel.layout.passes:
        getattr(_Writer(kernel.seen_by(each), knobs, code := Code(lowering), each), each.kind)()
        made[each.name] = code.function()
    helpers = {"start": partial(first_items, kernel=kernel)} | (
        {"group": group} if kernel.spec.mode == "rows" else {}
    )
    helpers |= {"widen": partial(widened, kernel=kernel)} if kernel.earlier else {}
    for name, write in helpers.items():
        write(code := Code(lowering))
        made[name] = code.function()
    return made


def _sweep(code: Code, begin: Value, end: Value, widths: Sequence[int], body: Body) -> None:
    """Cover a range with each width in turn, widest first. A predicate would make a loop scalar."""
    for width in widths:
        with code.loop(begin, end, width) as offset:
            body(offset, width)
        begin = end - ((end - begin) & (width - 1))


def _read(line: Line, body: Callable[[Place], None]) -> None:
    def visit(offset: Value, lanes: int) -> None:
        body(Place(line, offset, lanes, line.scales(offset)))

    _sweep(line.start.code, line.start.code.value(0, "int64"), line.length, _READER.lanes, visit)


_READER = Reader((16, 1), _read)


@dataclass
class _Writer:
    """Has a method for each kind of pass."""

    kernel: Kernel
    knobs: Knobs
    code: Code
    step: Pass

    def _job(self, table: Value, index: Value) -> Job:
        return Job.at(self.code, self.kernel, table, index)

    def total(self) -> None:
        table, count, gate = self.code.parameters("table", "count", "gate")
        with self.code.when(gate.differs(0)), self.code.loop(0, count) as index:
            coefficients.add_to_gate(self._job(table, index), gate, self.step.stage)

    pool = total

    def prepare(self) -> None:
        table, count, gate = self.code.parameters("table", "count", "gate")
        scale, going = coefficients.decide(self.code, gate)
        with self.code.loop(0, count) as index:
            coefficients.prepare(
                self._job(table, index), scale, going, self._job(table, (index - 1).at_least(0))
            )

    def combine(self) -> None:
        table, count, gate = self.code.parameters("table", "count", "gate")
        with self.code.loop(0, count) as index:
            coefficients.combine(self._job(table, index), self.step.stage, gate)

    def columns(self) -> None:
        table, count, _ = self.code.parameters("table", "count", "gate")
        with self.code.loop(0, count) as index:
            compute_columns(self._job(table, index), _READER, self.step.stage)

    def aim(self) -> None:
        table, count, training = self.code.parameters("table", "count", "gate")
        with self.code.loop(0, count) as index:
            swap.aim(self._job(table, index), training)

    def swap(self) -> None:
        job, begin, end, _ = self._segment()
        with self.code.when(job.active()):
            swap.swap(job, _READER, self.code.loop(begin, end))

    def _segment(self) -> tuple[Job, Value, Value, Array]:
        address, begin, end, partials = self.code.parameters("job", "begin", "end", "partials")
        return Job(self.code, self.kernel, address), begin, end, self.code.memory(partials, "float64")

    def reduce(self) -> None:
        job, begin, end, partials = self._segment()
        with self.code.when(job.active()) if self.step.stage else nullcontext():
            for place, total in partial_sums(
                Element(job), _READER, self.step, self.code.loop(begin, end)
            ).items():
                partials.store(place, total)

    measure = skim = reduce

    def update(self) -> None:
        code, (job, begin, end, _) = self.code, self._segment()
        with code.when(job.active()):
            element, last = Element(job), job.words.load(Column.END) - 1
            lines = element.lines
            with code.loop(begin, end) as number:
                if lines.sparse and self.knobs.prefetch:
                    ahead = (code.value(self.knobs.prefetch, "int64") // lines.width).at_least(1)
                    self._find_pages(element, number, ahead, last)
                    self._prefetch_row(code, lines.merged((number + ahead).at_most(last)))
                with lines.updates(number) as line:
                    line.hold_gradient(min(64, 2 * self.knobs.lanes))
                    with updating(element, _READER, line):
                        (self._update_blocks if element.blocked else self._update_elements)(element, line)

    def _find_pages(self, element: Element, number: Value, ahead: Value, last: Value) -> None:
        """Touch a burst of coming rows. A prefetch stalls until its page is found, but neighbours overlap."""
        code, lines = self.code, element.lines
        with code.when((number & (_BURST - 1)).equals(0)), code.loop(0, _BURST) as turn:
            line = lines.merged((number + ahead + turn).at_most(last))
            starts = {column: line.start_in(column) for column in lines.streams if column != Column.GRAD}
            starts |= {lines.columns[name]: line.row for name in element.per_row}
            for column, start in starts.items():
                lines.arrays[column].prefetch(start, self.knobs.locality)

    def _update_elements(self, element: Element, line: Line) -> None:
        def update(offset: Value, lanes: int) -> None:
            element.update(Place(line, offset, lanes))

        _sweep(
            self.code, self.code.value(0, "int64"), line.length, self._widths, self._unrolled(update, line)
        )

    def _update_blocks(self, element: Element, line: Line) -> None:
        code = self.code
        with code.loop(0, line.length + (BLOCK - 1), BLOCK) as start:
            length = (line.length - start).at_most(BLOCK)
            with code.when(length.equals(BLOCK)):
                self._update_block(element, line, start, start + BLOCK, self._widths[:1])
            with code.otherwise():
                self._update_block(element, line, start, start + length, self._widths_from(self.knobs.lanes))

    def _update_block(
        self, element: Element, line: Line, start: Value, end: Value, widths: Sequence[int]
    ) -> None:
        scales, prefetched = line.scales(start), [line]

        def sweep(body: Callable[[Place, Value], None]) -> None:
            def visit(offset: Value, lanes: int) -> None:
                body(Place(line, offset, lanes, scales), offset - start)

            _sweep(
                self.code, start, end, widths, self._unrolled(visit, prefetched.pop() if prefetched else None)
            )

        update_block(element, line, start, sweep, [min(width, self.knobs.lanes) for width in widths], BLOCK)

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
    return ((line.arrays[column], line.start_in(column)) for column in line.lines.streams)
