"""Keeps Ctrl-C from landing where it would leave work half done or print a traceback."""

import _signal  # the `signal` module's wrappers cost more than a small step
import ctypes
import functools
import os
import sys
import threading
from types import FrameType
from typing import Any

_STOPS = (_signal.SIGINT, _signal.SIGTERM)  # a job scheduler's handler for the latter often saves
_Action = ctypes.c_char * 256  # room for a struct sigaction


@functools.cache
def _sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction


class Uninterrupted:
    """`with Uninterrupted():` puts Python's handlers of Ctrl-C and SIGTERM off until the block has ended."""

    def __enter__(self) -> None:
        self._arrived: dict[int, FrameType | None] = {}
        self._before: dict[int, tuple[Any, Any]] = {}
        if threading.get_ident() != threading.main_thread().ident:
            return  # handlers run there alone
        try:
            for number in _STOPS:
                if callable(handler := _signal.getsignal(number)):
                    # A library's C handler, or asyncio's flags, may lie on top of what Python knows of.
                    _sigaction()(number, None, action := _Action())
                    self._before[number] = handler, action
                    _signal.signal(number, self._arrived.__setitem__)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if self._before:
            number, (handler, action) = self._before.popitem()
            try:
                _signal.signal(number, handler)
                _sigaction()(number, action, None)
            finally:
                self.__exit__()
            if number in self._arrived:
                handler(number, self._arrived[number])


def _is_the_command() -> bool:
    """Whether the process is starting as `tvmopt`, or as `python -m` of the package with this runtime."""
    first, *arguments = sys.argv or [""]
    started = sys.orig_argv[-1 - len(arguments)].removeprefix("-m") if first == "-m" else first
    return os.path.basename(started) == __name__.partition(".")[0]


# The package's imports come before any code of the command's. Until `program.start`, Ctrl-C just ends it.
ENDS_ON_CTRL_C = _is_the_command() and _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
if ENDS_ON_CTRL_C:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
