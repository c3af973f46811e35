"""How a warp walks part of a line: whole pieces through registers, and the rest an element at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ...runtime.abi.spec import BLOCK
from ..ir.emit import Array, Cell, Operand, Value
from ..stages.lines import Line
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

    def __init__(self, code: ThreadCode, share: Share, start: Value, end: Value) -> None:
        self.code, self.share, self.start, self._end = code, share, start, end
        self.first = start + code.lane * share.lanes

    def _offset(self, item: Value) -> Value:
        lanes = self.share.lanes
        return self.first + item // lanes * (WARP * lanes) + (item & (lanes - 1))

    @contextmanager
    def items(self) -> Iterator[tuple[Value, Value]]:
        """Runs the block for each of this thread's elements, with its number and its offset in the line."""
        with self.code.repeat(self.share.items, unrolled=False) as item:
            offset = self._offset(item)
            with self.code.when(offset < self._end):
                yield item, offset


class _WholePiece(Piece):
    """A piece with no end in it, whose arrays are aligned."""

    @contextmanager
    def items(self) -> Iterator[tuple[Value, Value]]:
        with self.code.repeat(self.share.items, unrolled=True) as self.item:
            yield self.item, self._offset(self.item)

    @contextmanager
    def in_registers(self, line: Line) -> Iterator[None]:
        """While it lasts, the element stage works on registers, which vector accesses fill and empty."""
        holders = _streams(line)
        windows = [_Window(self, holder[name], start) for holder, name, start in holders]

        def fill() -> None:
            for window in windows:
                window.move(inward=True)

        for (holder, name, _), window in zip(holders, windows, strict=True):
            holder[name] = window
        with self.code.preceded_by(fill):
            yield
        for (holder, name, _), window in zip(holders, windows, strict=True):
            holder[name] = window.memory
            window.move(inward=False)


class _Window(Array):
    """Stands in for an array within a whole piece. Any index means the element that the thread is at."""

    def __init__(self, piece: _WholePiece, memory: Memory, start: Value) -> None:
        super().__init__(memory.code, memory.buffer, memory.dtype)
        self.memory, self._piece, self._start = memory, piece, start
        self._read = self._written = False
        self._registers = piece.code.local(memory.dtype, piece.share.items)

    def load(self, index: Value | int, lanes: int = 1) -> Value:
        self._read = True
        return self._registers.load(self._piece.item)

    def store(self, index: Value | int, item: Operand) -> None:
        self._written = True
        self._registers.store(self._piece.item, item)

    def move(self, inward: bool) -> None:
        if not (self._read if inward else self._written):
            return
        code, share, itemsize = self._piece.code, self._piece.share, np.dtype(self.dtype).itemsize
        mine = code.memory(self.memory.address + (self._start + self._piece.first) * itemsize, self.dtype)
        for done in range(0, share.items, share.lanes):
            far, near = (mine, done * WARP), (self._registers, done)
            code.copy(*(far if inward else near), *(near if inward else far), share.lanes)


def _streams(line: Line) -> list[tuple[dict[str, Any], str, Value]]:
    """The arrays with an item for each element: the dict that holds each, its key, and the line's start."""
    element = line.lines.element
    return [
        (vars(element), "weight", line.weight_start),
        (vars(element), "gradient", line.gradient_start),
        (vars(element), "out", line.start),
        *((element.slots, name, line.start) for name in element.element_slots),
    ]


def _aligned(line: Line, lanes: int) -> Value:
    excess = line.start.code.value(0, "int64")
    for holder, name, start in _streams(line):
        itemsize = np.dtype(holder[name].dtype).itemsize
        excess |= (holder[name].address + start * itemsize) & (min(WIDEST_ACCESS, lanes * itemsize) - 1)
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
                piece = _WholePiece(code, whole, start, end)
                with piece.in_registers(line):
                    body(piece)
            done.set(end - ((end - begin) & (whole.piece - 1)))
        begin = done.get()
    with code.strided(begin, end, rest.piece) as start:
        body(Piece(code, rest, start, end))
