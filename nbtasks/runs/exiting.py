"""What a process does about its local runs as it ends: it waits for them, and tells of failures that nobody saw."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from types import FrameType
from typing import Final

from nbtasks.core import current
from nbtasks.core.calls import read_call
from nbtasks.core.plan import FAILURE, NO_STEP, SUCCESS
from nbtasks.exceptions import NbtasksError, StoreError
from nbtasks.results.connection import Connection
from nbtasks.results.detaching import Detached
from nbtasks.results.reader import Reader
from nbtasks.store.records import Run

MOST_REPORTED: Final = 5

_connections: set[Connection] = set()  # their runs go on even if nothing else refers to their app
_is_ending = False


def watch(connection: Connection) -> None:
    """See to this connection's runs when the process ends."""
    _connections.add(connection)
    if _is_multiprocessing_child():
        _prepare_child()


def forget(connection: Connection) -> None:
    _connections.discard(connection)


def finish(connection: Connection) -> None:
    """Wait for the runs of its local workers, if it has any. Detached ones go on without it."""
    if connection.pool.is_local:
        _wait_for_own_runs(connection)
        if not _has_a_person():
            _report_unseen_failures(connection)


def _wait_for_own_runs(connection: Connection) -> None:
    store, detached = connection.store, Detached(connection.store)
    while True:
        unfinished = _run_to_wait_for(connection, detached)
        if unfinished is None:
            return
        connection.pool.keep_running()
        store.wait_for_events(unfinished.id, unfinished.events, 1)


def _run_to_wait_for(connection: Connection, detached: Detached) -> Run | None:
    limit = 100
    while True:
        runs = connection.store.runs(limit, owner=connection.pool.owner)
        for run in runs:
            if run not in detached and not connection.lacks_a_dispatcher(run):
                return run
        if len(runs) < limit:
            return None
        limit *= 4


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _has_a_person() -> bool:
    return current.is_interactive() and not _is_multiprocessing_child()


def _prepare_child() -> None:
    """Such a child ends without calling `atexit`'s functions, and a pool ends its workers with SIGTERM."""
    import multiprocessing.util

    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    may_handle = threading.current_thread() is threading.main_thread()
    if multiprocessing.current_process().daemon and may_handle and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _leave)


def _leave(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
    if not _is_ending:
        raise SystemExit


@atexit.register
def _at_exit() -> None:
    """A script waits for what it sent. A kernel does not, and nor does a script that was interrupted."""
    global _is_ending
    _is_ending = True
    cause = sys.exception() or getattr(sys, "last_value", None)
    waits = not _has_a_person() and not isinstance(cause, KeyboardInterrupt)
    for connection in [connection for connection in _connections if connection.pid == os.getpid()]:
        try:
            if waits:
                finish(connection)
        except KeyboardInterrupt:
            waits = False
        except NbtasksError as error:
            print(f"nbtasks: what this process sent may not have run. {error}", file=sys.stderr)
        forget(connection)
        with contextlib.suppress(StoreError):
            connection.close()


def _own_runs(connection: Connection) -> list[Run]:
    """Oldest first. The store may also have other processes' runs, and many older ones."""
    limit = 100
    runs = connection.store.runs(limit)
    while len(runs) == limit and runs[-1].created >= connection.opened_at:
        limit *= 4
        runs = connection.store.runs(limit)
    return [run for run in reversed(runs) if run.owner == connection.pool.owner]


def _report_unseen_failures(connection: Connection) -> None:
    unseen = [run for run in _own_runs(connection) if run.failed and run.id not in connection.seen_failures]
    reported = 0
    for run in unseen:
        if reported == MOST_REPORTED:
            print("nbtasks: more runs may have failed. app.runs() lists them.", file=sys.stderr)
            return
        reader = connection.reader(run.id)
        failed = _untolerated_failures(reader, run)
        if failed:
            reported += 1
            record = reader.record(failed[0])
            error = reader.stored_error(reader.origin(record))
            others = f", and so did {len(failed) - 1:,} more steps" if len(failed) > 1 else ""
            print(f"nbtasks: in run {run.id}, {reader.describe(record)} failed{others}:", file=sys.stderr)
            print(error.text if error else "", file=sys.stderr)


def _untolerated_failures(reader: Reader, run: Run) -> list[int]:
    """A member that failed in a run that succeeded all the same was allowed to."""
    has_succeeded = reader.record(run.head).state == SUCCESS
    return [
        number
        for number, step in reader.store.shapes(run.id, 0, run.size).items()
        if step.state == FAILURE and not (has_succeeded and read_call(step.call).join != NO_STEP)
    ]
