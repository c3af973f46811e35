"""The CPU design space. No choice here changes a result."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from tvmopt.runtime.abi.spec import Layout


@dataclass(frozen=True)
class Knobs:
    run_time: ClassVar = ("tile", "grain")  # each call passes these, so one build serves all their values

    lanes: int  # elements in a vector
    unroll: int  # vectors in one turn of the main loop
    prefetch: int  # how many elements ahead to prefetch, or 0
    tile: int  # the most elements that a thread claims at once
    grain: int  # the fewest elements that are worth threads
    locality: int = 3  # of a prefetch: 3 fetches into the first-level cache, 2 the second, 0 as a stream


def space(native_lanes: int, layout: "Layout | None" = None) -> dict[str, list[int]]:
    """The values that each knob may take, for registers of `native_lanes` float32 values.

    A knob that can't matter to a kernel of `layout` is left out. With none, any kernel's values are there.
    """
    return {
        "lanes": sorted(
            {max(1, native_lanes // 2), native_lanes, 2 * native_lanes, min(4 * native_lanes, 64)}
        ),
        "unroll": [1, 2, 4],
        "prefetch": [0, 64, 128, 256, 512, 1024, 2048],
        "locality": [0, 2, 3],
        "tile": [1 << 14, 1 << 16, 1 << 18, 1 << 20],
        "grain": [1 << 14, 1 << 15, 1 << 16, 1 << 17],
    }


def default(native_lanes: int) -> Knobs:
    # Two registers of float32 fill one of 16-bit values.
    return Knobs(lanes=2 * native_lanes, unroll=1, prefetch=256, tile=1 << 18, grain=1 << 15)


def unscheduled(native_lanes: int) -> Knobs:
    """One element at a time. Tuning checks each candidate's results against this."""
    return replace(default(native_lanes), lanes=1, unroll=1, prefetch=0)


def streaming(native_lanes: int) -> list[Knobs]:
    """For a loop with no arithmetic. The fastest of these stands for the speed of memory."""
    fetches = [(0, 3), (256, 3), (1024, 3), (1024, 2)]
    return [replace(default(native_lanes), prefetch=ahead, locality=level) for ahead, level in fetches]
