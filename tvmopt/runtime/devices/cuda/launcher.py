"""Runs a job table on a GPU, where a mirror of it lives. See compiler/cuda/glue/launch.h."""

import math
from functools import cached_property

import numpy as np

from ...abi.formats import DTYPES
from ...abi.job import Column
from ...abi.passes import Phase
from ...arrays.views import View
from ...errors import DeviceError
from ..base import Buffer, LoadedKernel
from . import driver
from .memory import Memory

_STREAM, _MIRROR, _COLUMN, _FORM, _SENT = range(5)


class Outcome:
    """Whether a step went ahead, where a GPU decided that. Asking for its truth waits for the GPU."""

    def __init__(self, gpu: Memory, flag: Buffer) -> None:
        self._gpu, self._flag = gpu, flag

    @cached_property
    def _taken(self) -> bool:
        return bool(self._gpu.read(self._flag).any())

    def __bool__(self) -> bool:
        return self._taken

    def __eq__(self, other: object) -> bool:
        return self._taken == other

    def __hash__(self) -> int:
        return hash(self._taken)

    def __repr__(self) -> str:
        return repr(self._taken)


class GpuLauncher:
    def __init__(self, gpu: Memory, kernel: LoadedKernel, table: np.ndarray) -> None:
        self._gpu, self._kernel, self._table = gpu, kernel, table
        words = table.size + 2 * (len(table) + 1)
        self._mirror = gpu.allocate(8 * words)
        self._record = np.zeros(_SENT + words, np.int64)
        self._record[_MIRROR] = self._mirror.address
        self._addresses = table.ctypes.data, self._record.ctypes.data
        # Loads the module and sends the table, so that either fails before a step's first write.
        self.run(0, 0, 0)

    def run(self, phases: int, gate: int, threads: int) -> None:
        table, record = self._addresses
        with self._gpu.queue.turn() as stream:
            self._record[_STREAM] = stream
            if status := self._kernel.jobs(
                phases, table, len(self._table), gate, record, *self._kernel.knobs
            ):
                if status == driver.NO_BLAS:
                    raise DeviceError(
                        f"{self._kernel.layout.spec.rule} needs cuBLAS, which is missing or has failed; "
                        f"put {' or '.join(driver.BLAS)} on the library path, or import a torch that has it"
                    )
                driver.check(status, f"running {self._kernel.layout.spec.name}")

    def fetch(self, column: int, value: View) -> None:
        """Set a column of every job to a number on this GPU, without reading it."""
        # NaN is never sent for such a column, so the next number that the host gives will count as a change.
        self._table.view(np.float64)[:, column] = math.nan
        self._record[_COLUMN:_SENT] = column, DTYPES.index(value.dtype)
        self.run(Phase.FETCH, value.address, 0)

    def outcome(self) -> Outcome:
        flag = self._gpu.allocate(8)
        with self._gpu.queue.turn() as stream:
            active = self._mirror.address + 8 * Column.ACTIVE
            driver.call("cuMemcpyDtoDAsync_v2", flag.address, active, flag.nbytes, stream)
        return Outcome(self._gpu, flag)
