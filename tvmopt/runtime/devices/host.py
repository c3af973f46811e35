"""The CPU as a `Device`."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..arrays.views import View, numpy_dtype, row_major, view_of
from ..errors import RowIndexError
from .base import Buffer, Groups, KeyIndex, LoadedKernel

_CACHE_LINE, _PAGE = 64, 4096
_STAGGERED_FROM = 1 << 20
_allocations = itertools.count()


class _Launcher:
    def __init__(self, kernel: LoadedKernel, table: np.ndarray) -> None:
        self._kernel, self._table, self._address = kernel, table, table.ctypes.data

    def run(self, phases: int, gate: int, threads: int) -> None:
        self._kernel.jobs(phases, self._address, len(self._table), gate, threads, *self._kernel.knobs)


class Host:
    def allocate(self, nbytes: int) -> Buffer:
        # NumPy asks for huge pages for large blocks. Those get different offsets within a page, so that the
        # streams of one loop neither share cache sets nor look to the CPU like the same address.
        period, offset = _CACHE_LINE, 0
        if nbytes >= _STAGGERED_FROM:
            period, offset = _PAGE, (next(_allocations) % 7 + 1) * 512
        block = np.zeros(nbytes + period, np.uint8)
        address = block.ctypes.data
        start = (offset - address) % period
        return Buffer(address + start, nbytes, block[start : start + nbytes])

    def read(self, buffer: Buffer) -> np.ndarray:
        return buffer.owner.copy()

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        buffer.owner.view(array.dtype).reshape(array.shape)[...] = array

    def to_host(self, view: View) -> np.ndarray:
        return view.words().view(numpy_dtype(view.dtype))

    def compact(self, kernel: LoadedKernel, view: View) -> View:
        return view if view.is_dense(row_major(view.shape)) else view_of(self.to_host(view).copy(), "a copy")

    def copy_range(
        self, kernel: LoadedKernel, view: View, first: int, count: int, flat: Buffer, gather: bool
    ) -> None:
        words = view.words()
        staged, done = flat.owner[: count * view.itemsize].view(words.dtype), 0
        for slab in _slabs(np.atleast_1d(words), first, first + count):
            piece = staged[done : done + slab.size].reshape(slab.shape)
            np.copyto(*((piece, slab) if gather else (slab, piece)))
            done += slab.size

    def copy_rows(self, kernel: LoadedKernel, view: View, groups: Groups, flat: Buffer, gather: bool) -> None:
        words, rows = view.words(), groups.owner[1 : 1 + groups.count]
        staged = flat.owner.view(words.dtype).reshape(groups.count, *view.shape[1:])
        if gather:
            staged[...] = words[rows]
        else:
            words[rows] = staged

    def group(
        self, kernel: LoadedKernel, indices: View, height: int, keys: KeyIndex | None, label: str
    ) -> Groups:
        if keys is not None:
            indices = view_of(rows_of_keys(keys, self.to_host(indices).reshape(-1), label), label)
        indices, count = self.compact(kernel, indices), indices.size
        workspace = np.empty(1 + 6 * count, np.int64)
        address = workspace.ctypes.data
        kernel.group(indices.address, indices.itemsize, count, height, address)
        result = int(workspace[0])
        if result < 0:
            raise bad_row(label, self.to_host(indices).reshape(-1)[-1 - result], -1 - result, height)
        return Groups(result, address + 8, address + 8 + 8 * count, address + 8 + 16 * count, workspace)

    def launcher(self, kernel: LoadedKernel, table: np.ndarray) -> _Launcher:
        return _Launcher(kernel, table)


HOST = Host()


def bad_row(label: str, row: int, position: int, height: int) -> RowIndexError:
    return RowIndexError(f"{label} names row {row} at position {position}, expected 0 <= row < {height}")


def rows_of_keys(index: KeyIndex, wanted: np.ndarray, label: str) -> np.ndarray:
    places = np.searchsorted(index.keys, wanted)
    found = places < len(index.keys)
    found[found] = index.keys[places[found]] == wanted[found]
    if not found.all():
        raise RowIndexError(f"{label} names the key {wanted[~found][0]}, which the table lacks")
    return index.rows[places]


def _slabs(array: np.ndarray, begin: int, end: int) -> Iterator[np.ndarray]:
    """Rectangular views that cover a row-major range. NumPy copies those far faster than a flat iterator."""
    if begin == end:
        return
    inner = math.prod(array.shape[1:])
    first_whole, last_whole = -(-begin // inner), end // inner
    if first_whole > last_whole:
        yield from _slabs(array[last_whole], begin % inner, end % inner)
        return
    if begin % inner:
        yield from _slabs(array[first_whole - 1], begin % inner, inner)
    yield array[first_whole:last_whole]
    if end % inner:
        yield from _slabs(array[last_whole], 0, end % inner)
