"""Refuses arrays that share memory with one that a step writes."""

import bisect
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InvalidValueError
from .views import View

_MOST_WORK = 1_000_000  # for NumPy's exact test, which is exponential at worst
_PERIODS_TRIED = 8

_Span = tuple[int, int, Any]  # the lowest address, one past the highest, and whose they are
_low = operator.itemgetter(0)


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


def check_disjoint(accesses: Callable[[], Iterable[Access]]) -> None:
    """`accesses` is called again if any two ranges meet. Only then are they all kept at once."""
    lows, ends = _lows_and_ends(access.view for access in accesses())
    if (lows[1:] >= ends[:-1]).all():
        return
    spans = sorted(((*access.view.extent, access) for access in accesses() if access.view.size), key=_low)
    crowds = _crowds(spans)
    while crowds:
        crowd = crowds.pop()
        parts = _interleaved(crowd)
        if parts is None:
            _check_pairs(crowd)
        else:
            crowds += parts


def _crowds(spans: Sequence[_Span]) -> list[list[_Span]]:
    """The runs of two or more sorted spans that reach into one another."""
    runs: list[list[_Span]] = []
    reach = 0
    for span in spans:
        if not runs or span[0] >= reach:
            runs.append([])
        runs[-1].append(span)
        reach = max(reach, span[1])
    return [run for run in runs if len(run) > 1]


def _interleaved(crowd: Sequence[_Span]) -> list[list[_Span]] | None:
    """Smaller crowds, if addresses modulo a common stride tell the views apart, as with columns."""
    strides = Counter(abs(stride) for *_, access in crowd for stride in access.view.strides if stride)
    for period, _ in strides.most_common(_PERIODS_TRIED):
        folded = []
        for span in crowd:
            view, low = span[2].view, (span[0] - crowd[0][0]) % period
            axes = zip(view.shape, view.strides, strict=True)
            length = view.itemsize + sum((size - 1) * abs(stride) for size, stride in axes if stride % period)
            folded.append((low, low + length, span))
        if all(high <= period for _, high, _ in folded):
            parts = _crowds(sorted(folded, key=_low))
            if all(len(part) < len(crowd) for part in parts):
                return [x for part in parts for x in _crowds(sorted((span for *_, span in part), key=_low))]
    return None


def _check_pairs(spans: Sequence[_Span]) -> None:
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


def _lows_and_ends(views: Iterable[View]) -> np.ndarray:
    """Each sorted by itself. Two ranges meet wherever the next one begins before this many have ended."""
    extents = np.fromiter((view.extent for view in views), (np.int64, 2))
    extents.sort(axis=0)
    return extents.T


def merged_spans(views: Iterable[View]) -> np.ndarray:
    """Sorted, disjoint address ranges that cover the views. Each row is a lowest address and an end."""
    lows, ends = _lows_and_ends(views)
    gaps = np.flatnonzero(lows[1:] > ends[:-1])
    return np.stack([np.append(lows[:1], lows[gaps + 1]), np.append(ends[gaps], ends[-1:])], axis=1)


def touches(spans: np.ndarray, view: View) -> bool:
    low, high = view.extent
    first = bisect.bisect_right(spans[:, 1], low)  # searchsorted would copy the column
    return bool(first < len(spans) and spans[first, 0] < high)
