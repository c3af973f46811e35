"""The update of a line, and of a block of 8-bit state, given a back end's way to sweep them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..ir.emit import Value
from .element import Element
from .lines import Line, Place
from .sums import Fold, Reader, read_row

# Runs a body on each place of a block, with the number that this thread gives to its first element.
Sweep = Callable[[Callable[[Place, Value], None]], None]


@contextmanager
def updating(element: Element, reader: Reader, line: Line) -> Iterator[None]:
    """What goes around the update of a line's elements."""
    read_row(
        element, reader, line, [element.trace.amount, element.trace.weight, *element.trace.states.values()]
    )
    yield
    if element.per_row:
        element.store_row_states(line)


def update_block(
    element: Element, line: Line, start: Value, sweep: Sweep, lanes: Sequence[int], held: int
) -> None:
    """Two sweeps: the `held` new values wait until their largest has set the block's scale."""
    code, columns = element.code, element.lines.columns
    waiting = {name: code.local("uint16", held) for name in element.blocked}
    peaks = {name: Fold(code, "int16", Value.at_least, lanes) for name in element.blocked}

    def compute(place: Place, item: Value) -> None:
        for name, value in element.update(place).items():
            waiting[name].store(item, value)
            peaks[name].add(element.blocked[name].peak(value))

    sweep(compute)
    if not element.blocked:
        return
    scales = {name: form.scale_byte(peaks[name].result()) for name, form in element.blocked.items()}
    with code.one_lane():
        for name, byte in scales.items():
            line.arrays[columns[name] + 1].store(line.block(start), byte)
    codings = {name: element.block_coding(name, byte, line, start) for name, byte in scales.items()}

    def encode(place: Place, item: Value) -> None:
        for name, form in element.blocked.items():
            place.store(columns[name], form.encode(waiting[name].load(item, place.lanes), codings[name]))

    sweep(encode)
