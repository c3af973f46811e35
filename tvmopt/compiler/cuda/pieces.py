"""How a warp walks part of a line: whole pieces through registers, and the rest an element at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...runtime.abi.formats import BLOCK
from ..formats import noise
from ..ir.emit import Array, Cell, Value
from ..stages.lines import Access, Line, Place
from .code import WARP, WIDEST_ACCESS, Memory, ThreadCode


@dataclass(frozen=True)
class Share:
    """A thread's share of a piece: `vectors` runs of `lanes` neighbours, interleaved with other threads'."""

    lanes: int
    vectors: int

    @classmethod
    def of_block(cls, lanes: int) -> "Share":
        return cls(lanes, BLOCK // WARP // lanes)

    @property
    def items(self) -> int:
        return self.lanes * self.vectors

    @property
    def piece(self) -> int:
        return WARP * self.items


class Piece:
    """The elements of a line from `start` on that a warp takes in one turn. None from `end` on is touched."""

    def __init__(self, line: Line, share: Share, start: Value, end: Value) -> None:
        self.code, self.line = cast(ThreadCode, start.code), line
        self.share, self.start, self._end, self._scales = share, start, end, line.scales(start)
        self._first = start + self.code.lane * share.lanes

    def _offset(self, item: Value) -> Value:
        lanes = self.share.lanes
        return self._first + item // lanes * (WARP * lanes) + (item & (lanes - 1))

    def sweep(self, body: Callable[[Place, Value], None]) -> None:
        """Run `body` for each of this thread's elements, with its number."""
        with self.code.repeat(self.share.items, unrolled=False) as item:
            offset = self._offset(item)
            with self.code.when(offset < self._end):
                body(Place(self.line, offset, 1, self._scales), item)


class _WholePiece(Piece, Access):
    """A piece with no end in it, whose arrays are aligned. Its places reach registers in place of memory."""

    def sweep(self, body: Callable[[Place, Value], None]) -> None:
        counted = self.line.counters(self._first, 1)
        with self.code.repeat(self.share.items, unrolled=True) as self._item:
            place = Place(self.line, self._offset(self._item), 1, self._scales, self)
            # From a constant distance, nvcc sees that two neighbours share their random word.
            place.counted = noise.following(counted, (place.offset - self._first) >> 1)
            body(place, self._item)

    def load(self, place: Place, column: int) -> Value:
        return self._read.setdefault(column, self._registers[column]).load(self._item)

    def store(self, place: Place, column: int, item: Value) -> None:
        self._written.setdefault(column, self._registers[column]).store(self._item, item)

    def run(self, body: Callable[[Piece], None]) -> None:
        """Vector accesses fill the registers that `body` reads, and empty those that it writes."""
        code, line = self.code, self.line
        self._registers = {x: code.local(line.arrays[x].dtype, self.share.items) for x in line.lines.streams}
        self._read: dict[int, Array] = {}
        self._written: dict[int, Array] = {}
        with code.preceded_by(lambda: self._move(self._read, inward=True)):
            body(self)
        self._move(self._written, inward=False)

    def _move(self, columns: dict[int, Array], inward: bool) -> None:
        for column, registers in sorted(columns.items()):
            mine = self.code.memory(_address(self.line, column, self._first), registers.dtype)
            for done in range(0, self.share.items, self.share.lanes):
                far, near = (mine, done * WARP), (registers, done)
                self.code.copy(*(far if inward else near), *(near if inward else far), self.share.lanes)


def _address(line: Line, column: int, offset: Value | int) -> Value:
    array = cast(Memory, line.arrays[column])
    return array.address + (line.start_in(column) + offset) * np.dtype(array.dtype).itemsize


def _aligned(line: Line, lanes: int) -> Value:
    excess = line.start.code.value(0, "int64")
    for column in line.lines.streams:
        widest = min(WIDEST_ACCESS, lanes * np.dtype(line.arrays[column].dtype).itemsize)
        excess |= _address(line, column, 0) & (widest - 1)
    return excess.equals(0)


def sweep(
    line: Line, begin: Value, end: Value, whole: Share | None, rest: Share, body: Callable[[Piece], None]
) -> None:
    """Run `body` over a range of the line, from a multiple of BLOCK. Listed rows are never in registers."""
    code = cast(ThreadCode, line.start.code)
    if whole and not line.lines.sparse:
        done = Cell(begin)
        with code.when(_aligned(line, whole.lanes)):
            with code.loop(begin, end, whole.piece) as start:
                _WholePiece(line, whole, start, end).run(body)
            done.set(end - ((end - begin) & (whole.piece - 1)))
        begin = done.get()
    with code.strided(begin, end, rest.piece) as start:
        body(Piece(line, rest, start, end))
