"""Keeping `os.fork()` safe while other threads use nbtasks.

A child has only the thread that forked. Whatever another thread had locked stays locked in it for ever: one of SQLite's
mutexes, a pipe's buffer, or a module that was half imported. So a fork waits until no other thread is in such a place.
"""

import os
import threading
import time
import weakref
from typing import Final

PATIENCE: Final = 35.0  # longer than any wait for the store, after which the fork goes ahead
TURN: Final = 0.5

_guards: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()  # one for each thread
_guards_lock: Final = threading.RLock()
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.guard = threading.RLock()
        self.taken: list[threading.RLock] = []  # for the fork that this thread is making
        with _guards_lock:
            _guards.add(self.guard)


_thread: Final = _ThreadState()


def no_fork() -> "threading.RLock":
    """While a thread is inside `with no_fork():`, other threads' forks wait. Do not sleep for long in there."""
    return _thread.guard


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock that a forked child finds free, if another thread had it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _take_all_guards(taken: "list[threading.RLock]") -> bool:
    if not _guards_lock.acquire(timeout=TURN):
        return False
    taken.append(_guards_lock)
    for guard in list(_guards):
        if not guard.acquire(timeout=TURN):
            return False
        taken.append(guard)
    return True


def _release_guards() -> None:
    while _thread.taken:
        _thread.taken.pop().release()


def _before_fork() -> None:
    deadline = time.monotonic() + PATIENCE
    while not _take_all_guards(_thread.taken) and time.monotonic() < deadline:
        _release_guards()  # the thread that it waits for may be waiting for one that it holds up
        time.sleep(0.01)


def _in_child() -> None:
    _release_guards()
    for lock in [_guards_lock, *_guards, *_locks]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # as `logging` does for its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release_guards, after_in_child=_in_child)
