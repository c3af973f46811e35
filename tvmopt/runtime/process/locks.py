"""Locks that a fork waits for, so that the child finds them free and no step or compilation half done."""

import os
import threading
import time
import weakref
from typing import Any

# Doubling, up to about a minute in all: what a holder waits for may itself be waiting for the fork.
_PATIENCE = [0.01 * 2**turn for turn in range(13)]

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_listing = threading.RLock()
_forks: dict[int, list[Any]] = {}  # for each thread that is forking, the locks that it has taken


def new_lock() -> threading.RLock:
    with _listing:
        _locks.add(lock := threading.RLock())
    return lock


def give_way() -> None:
    """Call before taking a lock in a loop. Locks are not fair, so a fork might never get its turn."""
    if _forks:
        time.sleep(0.001)


def _take_all() -> None:
    if threading.get_ident() in _forks:
        return
    held = _forks[threading.get_ident()] = []

    def take(lock: Any, seconds: float) -> bool:
        if taken := lock.acquire(timeout=seconds):
            held.append(lock)
        return taken

    for seconds in _PATIENCE:
        if take(_listing, seconds) and all(take(lock, seconds) for lock in list(_locks)):
            return
        # The holder of one lock may need another that is taken here.
        _release(held)
        give_way()


def _release(held: list[Any]) -> None:
    while held:
        held.pop().release()


def _in_parent() -> None:
    _release(_forks.pop(threading.get_ident(), []))


def _in_child() -> None:
    _in_parent()
    _forks.clear()
    for lock in (_listing, *_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:  # patience ran out, and its holder is not in this process
            lock._at_fork_reinit()  # type: ignore[union-attr]


def guard_forks() -> None:
    """The latest hook runs first. So call this again after importing a library that is used under one of
    these locks and has a hook of its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_take_all, after_in_parent=_in_parent, after_in_child=_in_child)


guard_forks()
