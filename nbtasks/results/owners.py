"""Who a local run belongs to, and whether that process, or the supervisor that outlives it, is still there."""

import contextlib
import os
import time
from typing import Final

from nbtasks.exceptions import UnknownResultError
from nbtasks.store.contract import Store

CLOSED: Final = "closed owners"
SUPERVISORS: Final = "supervisors of detached runs"  # by owner
NOBODY: Final = "nobody."  # owns the runs that were interrupted while their workers went on with detached ones
RECENT: Final = 3.0


def new_owner() -> str:
    return _process_name(os.getpid())


def _process_name(pid: int) -> str:
    """A process id, and a moment at which the process was alive, which tells it from a later one with that id."""
    return f"{pid}-{time.time_ns() // 1000}."


def note_closed(owner: str, store: Store) -> None:
    """Say that a process which lives on has stopped its workers, if that left any of their runs unfinished."""
    for unfinished in store.runs(1, owner=owner):
        with contextlib.suppress(UnknownResultError):  # it, or the whole store, has just been deleted
            store.put_entry(CLOSED, owner, b"", run=unfinished.id)


def note_supervisor(owner: str, pid: int, run: str, store: Store) -> None:
    """Say that the owner's runs are seen to for as long as this process lives. The note is deleted with `run`."""
    with contextlib.suppress(UnknownResultError):
        store.put_entry(SUPERVISORS, owner, _process_name(pid).encode(), run=run)


def is_gone(owner: str, store: Store) -> bool:
    if owner == NOBODY:
        return True
    supervisor = store.entry(SUPERVISORS, owner)
    if supervisor is not None and (_has_heartbeat(owner, store) or _is_alive(supervisor.decode())):
        return False
    if store.entry(CLOSED, owner) is not None:
        return True
    return not (_has_heartbeat(owner, store) or _is_alive(owner))


def _has_heartbeat(owner: str, store: Store) -> bool:
    """Its workers' heartbeat also speaks for an owner in another container, whose process cannot be seen."""
    return any(worker.id.endswith(owner) and worker.age < RECENT for worker in store.workers())


def _is_alive(process_name: str) -> bool:
    import psutil

    pid, alive_at = map(int, process_name.rstrip(".").split("-"))
    try:
        process = psutil.Process(pid)
        if process.create_time() > alive_at / 1e6 + 2 or process.status() == psutil.STATUS_ZOMBIE:
            return False
        return bool(process.username() == psutil.Process().username())  # on another host, an older one has the id
    except psutil.Error:
        return False
