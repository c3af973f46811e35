"""The GPU functions of a kernel, which `glue/launch.c` launches. Warps work alone and share no memory.

Each takes the job table and the number of jobs. A sweep also takes `firsts`, which holds the number of each
job's first unit of work and then their total, and the number of warps in the grid.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...runtime.abi.job import SEGMENT, Column, GateWord, partial_width
from ...runtime.abi.spec import BLOCK, DTYPES, ITEMSIZE
from ...schedules.cuda import Knobs
from ..formats import storage
from ..front.kernel import Kernel
from ..ir.emit import Cell, Value
from ..stages import coefficients
from ..stages.coefficients import Job
from ..stages.element import Place
from ..stages.lines import Line, Lines, Scales, load_row_states, norm_terms, reduced_terms, set_row_means
from .code import WARP, ThreadCode
from .pieces import Piece, Share, sweep

_MOST_LANES = BLOCK // WARP
_WHOLE_LINE = 1 << 62


def parts(kernel: Kernel) -> list[str]:
    """The names of the functions that the kernel has use for."""
    names = ["measure", "fold", "total", "prepare", "update"]
    names += ["reduce", "combine"] if kernel.layout.sums else []
    return names + (["fetch"] if any(hyper.skips for hyper in kernel.rule.signature.hypers.values()) else [])


def functions(kernel: Kernel, knobs: Knobs) -> dict[str, Any]:
    made = {}
    for part in parts(kernel):
        code = ThreadCode(knobs.threads)
        getattr(_Writer(kernel, knobs, code, *code.parameters("table", "count")), part)()
        made[part] = code.function()
    return made


def tile(kernel: Kernel, knobs: Knobs) -> int:
    """The most elements of a line that one warp updates."""
    if kernel.layout.by_row:
        return _WHOLE_LINE
    return BLOCK if kernel.spec.mode == "rows" else knobs.tile


def _lines_per_segment(job: Job) -> Value:
    return (job.code.value(SEGMENT, "int64") // job.words.load(Column.WIDTH)).at_least(1)


class _FoldedJob(Job):
    """A job whose partial sums `fold` has added up into those of its first segment."""

    def partial_sums(self, count: int) -> list[Value]:
        totals = [Cell(self.code.value(0.0, "float64")) for _ in range(count)]
        with self.code.when(self.words.load(Column.END) > 0):
            for place, total in enumerate(totals):
                total.set(self.array(Column.PARTIALS, "float64").load(place))
        return [total.get() for total in totals]


class _Sums:
    """float64 sums over a warp. Their order depends neither on the schedule nor on alignment."""

    def __init__(self, code: ThreadCode, count: int) -> None:
        self._code, self._cells = code, [Cell(code.value(0.0, "float64")) for _ in range(count)]

    def add(self, terms: Sequence[Value]) -> None:
        for cell, term in zip(self._cells, terms, strict=True):
            cell.set(cell.get() + term.to("float64"))

    def add_line(self, line: Line, terms: Callable[[Place], Sequence[Value]]) -> None:
        def body(piece: Piece) -> None:
            scales = Scales(line).at(piece.start)
            with piece.items() as (_, offset):
                self.add(terms(line.place(offset, 1, scales)))

        share = Share.of_block(1 if line.lines.sparse else _MOST_LANES)
        sweep(line, self._code.value(0, "int64"), line.length, share, share, body)

    def totals(self) -> list[Value]:
        return [self._code.across_warp(cell.get(), Value.__add__) for cell in self._cells]


@dataclass
class _Writer:
    kernel: Kernel
    knobs: Knobs
    code: ThreadCode
    table: Value
    count: Value

    def _job(self, index: Value) -> Job:
        return _FoldedJob.at(self.code, self.kernel, self.table, index)

    def fetch(self) -> None:
        """Copy a hyperparameter that lives on the device into each job."""
        code = self.code
        address, column, form = code.parameters("address", "column", "form")
        for place, dtype in enumerate(DTYPES):
            with code.when((code.thread < self.count) & form.equals(place)):
                value = storage.widen(code.memory(address, storage.container(dtype)).load(0), dtype)
                self._job(code.thread).numbers.store(column, value.to("float64"))

    def prepare(self) -> None:
        [gate] = self.code.parameters("gate")
        with self.code.when(self.code.thread < self.count):
            coefficients.prepare(self._job(self.code.thread), *coefficients.decide(self.code, gate))

    def combine(self) -> None:
        with self.code.when(self.code.thread < self.count):
            coefficients.combine(self._job(self.code.thread))

    def fold(self) -> None:
        code, width = self.code, partial_width(self.kernel.layout.sums)
        with code.when(code.warp < self.count):
            job, sums = self._job(code.warp), _Sums(code, width)
            partials, lines = job.array(Column.PARTIALS, "float64"), _lines_per_segment(job)
            segments = (job.words.load(Column.END) + lines - 1) // lines
            with code.loop(code.lane, segments + (WARP - 1), WARP) as segment:
                sums.add([partials.load(segment * width + place) for place in range(width)])
            totals = sums.totals()
            with code.one_lane(), code.when(segments > 0):
                for place, total in enumerate(totals):
                    partials.store(place, total)

    def total(self) -> None:
        code = self.code
        gate, sums = code.memory(code.parameters("gate")[0], "float64"), _Sums(code, 2)
        with code.when(code.warp.equals(0)):
            with code.strided(code.lane, self.count, WARP) as index:
                sums.add(self._job(index).partial_sums(2))
            totals = sums.totals()
            with code.one_lane():
                for word, total in zip((GateWord.SQUARES, GateWord.POISON), totals, strict=True):
                    gate.store(word, gate.load(word) + total)

    @contextmanager
    def _units(self) -> Iterator[tuple[Job, Value]]:
        """Runs the block for each of this warp's units, with its job and its number within that."""
        code = self.code
        address, warps = code.parameters("firsts", "warps")
        firsts = code.memory(address, "int64")
        with code.strided(code.warp, firsts.load(self.count), warps) as unit:
            # Bisects for the last job that starts no later, which is never an empty one.
            found = Cell(code.value(0, "int64"))
            with code.follow(self.count - 2) as spare:
                span = spare.get() + 2
                middle = found.get() + (span >> 1)
                found.set((firsts.load(middle) <= unit).select(middle, found.get()))
                spare.set(span - (span >> 1) - 2)
            yield self._job(found.get()), unit - firsts.load(found.get())

    def measure(self) -> None:
        with self._units() as (job, unit):
            sums = _Sums(self.code, 2 if self.kernel.spec.compute_dtype == "float64" else 1)
            with self._segment(job, unit) as line:
                sums.add_line(line, norm_terms)
            totals = sums.totals()
            self._store_partials(job, unit, [totals[0], totals[-1] * 0.0])

    def reduce(self) -> None:
        with self._units() as (job, unit), self.code.when(job.active()):
            sums = _Sums(self.code, self.kernel.layout.sums)
            with self._segment(job, unit) as line:
                load_row_states(line)
                sums.add_line(line, reduced_terms(line, self.kernel.trace.sums))
            self._store_partials(job, unit, sums.totals())

    @contextmanager
    def _segment(self, job: Job, unit: Value) -> Iterator[Line]:
        lines, count = Lines(job), _lines_per_segment(job)
        first = job.words.load(Column.BEGIN) + unit * count
        with self.code.strided(first, (first + count).at_most(job.words.load(Column.END)), 1) as number:
            yield lines.merged(number)

    def _store_partials(self, job: Job, unit: Value, totals: Sequence[Value]) -> None:
        segment = job.words.load(Column.BEGIN) // _lines_per_segment(job) + unit
        partials = job.array(Column.PARTIALS, "float64")
        with self.code.when(self.code.lane.equals(0)):
            for place, total in enumerate(totals):
                partials.store(segment * partial_width(self.kernel.layout.sums) + place, total)

    def update(self) -> None:
        size = tile(self.kernel, self.knobs)
        with self._units() as (job, unit), self.code.when(job.active()):
            lines = Lines(job)
            tiles = (lines.width + (size - 1)) // size
            number = unit // tiles
            begin = (unit - number * tiles) * size
            with lines.updates(job.words.load(Column.BEGIN) + number) as line:
                self._update_range(line, begin, (begin + size).at_most(line.length).at_least(begin))

    def _update_range(self, line: Line, begin: Value, end: Value) -> None:
        element, means = line.lines.element, self.kernel.trace.means
        load_row_states(line)
        if means:
            sums = _Sums(self.code, len(means))
            sums.add_line(line, reduced_terms(line, means))
            set_row_means(line, means, sums.totals())
            self.code.barrier()  # a lane may now write what another has read
        lanes = min(_MOST_LANES, self.knobs.vector // ITEMSIZE[self.kernel.spec.dtype])
        whole = None
        if lanes:
            whole = Share.of_block(lanes) if element.blocked else Share(lanes, self.knobs.unroll)
        sweep(line, begin, end, whole, Share.of_block(1), lambda piece: self._update_piece(line, piece))
        if any(state.per_row for state in element.states.values()):
            with self.code.one_lane():
                element.store_row_states(line.place(begin, 1), line.row)

    def _update_piece(self, line: Line, piece: Piece) -> None:
        """With 8-bit state a piece is a block, whose new values wait until the warp has found their peak."""
        code, element, scales = self.code, line.lines.element, Scales(line)
        old_scales = scales.at(piece.start)
        waiting = {name: code.local("uint16", piece.share.items) for name in element.blocked}
        peaks = {name: Cell(code.value(0, "int32")) for name in element.blocked}
        with piece.items() as (item, offset):
            for name, value in element.update(line.place(offset, 1, old_scales)).items():
                waiting[name].store(item, value)
                peaks[name].set(peaks[name].get().at_least(element.blocked[name].peak(value).to("int32")))
        if not element.blocked:
            return
        new_scales = {
            name: form.scale_byte(code.across_warp(peaks[name].get(), Value.at_least))
            for name, form in element.blocked.items()
        }
        with code.one_lane():
            for name, byte in new_scales.items():
                scales.store(name, piece.start, byte)
        first = line.place(piece.start, 1)
        codings = {name: element.block_coding(name, byte, first) for name, byte in new_scales.items()}
        with piece.items() as (item, offset):
            for name, values in waiting.items():
                element.store_blocked(name, line.place(offset, 1), values.load(item), codings[name])
