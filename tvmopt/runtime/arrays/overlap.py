"""Refuses arrays that share memory with one that a step writes."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InvalidValueError
from .views import View

_MOST_WORK = 1_000_000  # for NumPy's exact test, which is exponential at worst


@dataclass(slots=True)
class Access:
    view: View
    label: str
    written: bool


def check_distinct_elements(view: View, label: str) -> None:
    reach = view.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True)
    ):
        if size > 1 and stride < reach and view.size:
            raise InvalidValueError(
                f"{label} overlaps itself (strides {view.strides}), expected distinct elements"
            )
        reach += stride * (size - 1)


def check_disjoint(accesses: Iterable[Access]) -> None:
    spans = sorted(
        ((*access.view.extent, access) for access in accesses if access.view.size), key=lambda x: x[0]
    )
    open_spans: dict[bool, list[tuple[int, Access]]] = {True: [], False: []}
    for low, high, access in spans:
        for written in (True, False) if access.written else (True,):
            open_spans[written] = [(end, other) for end, other in open_spans[written] if end > low]
            for _, other in open_spans[written]:
                if _share_memory(access.view, other.view):
                    raise InvalidValueError(
                        f"{access.label} overlaps {other.label}, expected separate memory"
                    )
        open_spans[access.written].append((high, access))


def _share_memory(a: View, b: View) -> bool:
    try:
        return np.shares_memory(a.words(), b.words(), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def merged_spans(views: Iterable[View]) -> list[tuple[int, int]]:
    """Sorted, disjoint address ranges that cover the views."""
    spans: list[tuple[int, int]] = []
    for low, high in sorted(view.extent for view in views):
        if spans and low <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(high, spans[-1][1]))
        else:
            spans.append((low, high))
    return spans


def touches(spans: Sequence[tuple[int, int]], view: View) -> bool:
    low, high = view.extent
    first = bisect.bisect_right(spans, low, key=lambda span: span[1])
    return first < len(spans) and spans[first][0] < high
