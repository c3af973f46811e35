"""Puts this package's work for one GPU on the caller's current stream."""

import contextlib
import ctypes
import os
import sys
from collections import deque
from ctypes import c_int, c_void_p

from ...errors import DeviceError
from ...process.locks import new_lock
from . import driver

_NO_TIMING = 2  # of CUevent_flags


def current_stream(index: int) -> int:
    """The stream that torch, CuPy or apache-tvm-ffi has been switched to, or else the default one."""
    torch, cupy, ffi = map(sys.modules.get, ("torch", "cupy", "tvm_ffi"))
    return (
        (torch and torch.cuda.is_initialized() and torch.cuda.current_stream(index).cuda_stream)
        or (cupy and cupy.cuda.get_current_stream(index).ptr)
        or (ffi and ffi.get_raw_stream(ffi.device("cuda", index)))
        or 0
    )


class Queue:
    """`with queue as stream:` makes the GPU's primary context current for the while.

    Each turn is ordered after the one before, even on another stream: the caller knows nothing of states and
    tables, so can't be asked to guard them.
    """

    def __init__(self, index: int) -> None:
        self._index, self._lock, self._process = index, new_lock(), os.getpid()
        self._context = driver.result("cuDevicePrimaryCtxRetain", c_void_p, driver.handle(index))
        self._stream, self._unused = 0, deque[int]()
        self._push()
        try:
            self._done = driver.result("cuEventCreate", c_void_p, _NO_TIMING)
        finally:
            self._pop()

    def _push(self) -> None:
        driver.call("cuCtxPushCurrent_v2", self._context)
        self._lock.acquire()

    def _pop(self) -> None:
        self._lock.release()
        driver.result("cuCtxPopCurrent_v2", c_void_p)

    def __enter__(self) -> int:
        stream = current_stream(self._index)
        self._push()
        try:
            driver.call("cuStreamIsCapturing", stream, ctypes.byref(capturing := c_int()))
            if capturing.value:
                raise DeviceError("a step can't be captured in a CUDA graph; call it outside the capture")
            # Even for the same handle, which may name a new stream, or each thread's own.
            driver.call("cuStreamWaitEvent", stream, self._done, 0)
            self._stream = stream
            with contextlib.suppress(IndexError):  # a finalizer may empty the list at any moment
                while self._unused:
                    driver.call("cuMemFreeAsync", self._unused.pop(), stream)
        except BaseException:
            self._pop()
            raise
        return stream

    def __exit__(self, *error: object) -> None:
        try:
            driver.call("cuEventRecord", self._done, self._stream)
        finally:
            self._pop()

    def release(self, address: int) -> None:
        """Free memory after the work on the caller's stream, which may read a state through a torch tensor.

        Any thread may collect garbage at any time. During a capture or another thread's turn, the memory is
        left to the next turn.
        """
        self._unused.append(address)
        # A forked child, such as a data loader, has no context.
        if os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(DeviceError), self:
                    pass
            finally:
                self._lock.release()
