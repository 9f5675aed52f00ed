"""Who a local run belongs to, and whether that process is still there."""

import os
import time
from typing import Final

from nbtasks.store.contract import Store

CLOSED: Final = "closed owners"
RECENT: Final = 3.0


def new_owner() -> str:
    """A process id, and a moment at which the process was alive, which tells it from a later one with that id."""
    return f"{os.getpid()}-{time.time_ns() // 1000}."


def note_closed(owner: str, store: Store) -> None:
    """Say that a process which lives on has stopped its workers, if that left any of their runs unfinished."""
    for unfinished in store.runs(1, owner=owner):
        store.put_entry(CLOSED, owner, b"", run=unfinished.id)


def is_gone(owner: str, store: Store) -> bool:
    if store.entry(CLOSED, owner) is not None:
        return True
    # Its workers' heartbeat also speaks for an owner in another container, whose process cannot be seen.
    if any(worker.id.endswith(owner) and worker.age < RECENT for worker in store.workers()):
        return False
    import psutil

    pid, alive_at = map(int, owner.rstrip(".").split("-"))
    try:
        process = psutil.Process(pid)
        if process.create_time() > alive_at / 1e6 + 2 or process.status() == psutil.STATUS_ZOMBIE:
            return True
        return bool(process.username() != psutil.Process().username())  # on another host, an older one has the id
    except psutil.Error:
        return True
