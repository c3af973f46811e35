"""A GPU's memory, in the order of the caller's stream."""

import ctypes
import weakref
from dataclasses import dataclass

import numpy as np

from ..base import Buffer
from . import driver
from .streams import Queue


@dataclass
class _Block:
    address: int


class Memory:
    def __init__(self, index: int) -> None:
        self.queue = Queue(index)

    def allocate(self, nbytes: int) -> Buffer:
        size = max(1, nbytes)
        with self.queue as stream:
            address = driver.result("cuMemAllocAsync", ctypes.c_uint64, size, stream)
            buffer = Buffer(_Block(address), 0, nbytes)
            weakref.finalize(buffer.block, self.queue.release, address).atexit = False
            driver.call("cuMemsetD8Async", address, 0, size, stream)
        return buffer

    def _download(self, address: int, nbytes: int) -> np.ndarray:
        copy = np.empty(nbytes, np.uint8)
        if nbytes:
            with self.queue as stream:
                driver.call("cuMemcpyDtoHAsync_v2", copy.ctypes.data, address, nbytes, stream)
                driver.call("cuStreamSynchronize", stream)
        return copy

    def read(self, buffer: Buffer) -> np.ndarray:
        return self._download(buffer.address, buffer.nbytes)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        # The driver has taken pageable memory's bytes by the time it returns; up to 64 KiB, without waiting.
        array = np.ascontiguousarray(array)
        assert array.nbytes == buffer.nbytes
        if array.nbytes:
            with self.queue as stream:
                driver.call("cuMemcpyHtoDAsync_v2", buffer.address, array.ctypes.data, array.nbytes, stream)
