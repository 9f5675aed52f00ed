"""One thread's connection to the database, and the wake-up signals between processes.

SQLite is only ever entered inside `no_fork()`, so a child inherits none of its mutexes locked.
"""

import contextlib
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import apsw

from nbtasks.core.cpus import usable_cores
from nbtasks.core.forks import no_fork
from nbtasks.store.sqlite.errors import explain

LOCK_TIMEOUT = 30.0
LONGEST_POLL: Final = 0.0005  # seconds
LOOPBACK: Final = "127.0.0.1"

# Strong references: a connection has to stay listed until it is closed, which is after its session has gone.
_open_connections: Final[dict[apsw.Connection, socket.socket]] = {}


class Session:
    """A connection, and a loopback socket for wake-ups, which only say "look again". Make it inside `no_fork()`."""

    def __init__(self, path: Path) -> None:
        self.pid = os.getpid()
        self.folder = path.parent
        self._patience = math.inf
        self.db, self.wake_socket = _open(path)
        self.close = weakref.finalize(self, _close, self.db, self.pid, threading.get_ident(), no_fork())
        self.close.atexit = False  # a script still waits for its runs at exit
        self.wake_socket.bind((LOOPBACK, 0))
        self.wake_socket.setblocking(False)
        self.port: int = self.wake_socket.getsockname()[1]
        self._has_spare_core = usable_cores() > 1
        self._is_woken_quickly = False
        self.db.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)  # or some statements are planned anew for each value
        self.rows("PRAGMA synchronous = normal")
        self.rows("PRAGMA wal_autocheckpoint = 8000")  # pages of 1 kB; each checkpoint waits for the disk twice
        self.rows("PRAGMA temp_store = memory")
        self.rows("PRAGMA journal_size_limit = 16777216")

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run a statement that may have to wait for a lock.

        SQLite's own wait sleeps for a millisecond or more, which is longer than a whole round trip.
        """
        pause, waited = 2e-5, 0.0
        while True:
            with no_fork():
                try:
                    return self.db.execute(sql, parameters).fetchall()
                except apsw.Error as error:
                    if not isinstance(error, apsw.BusyError) or waited > min(LOCK_TIMEOUT, self._patience):
                        raise self.explain(error) from error
            time.sleep(pause)
            waited += pause
            pause = min(pause * 1.3, 0.002)

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """Give up on a lock sooner than usual."""
        self._patience = seconds
        try:
            yield
        finally:
            self._patience = math.inf

    def explain(self, error: apsw.Error | OSError) -> Exception:
        return explain(error, self.folder, self.db.system_errno)

    def roll_back(self) -> None:
        if self.db.in_transaction:
            self.rows("ROLLBACK")

    def wake(self, ports: Iterable[int]) -> None:
        for port in ports:
            with contextlib.suppress(OSError):  # a lost wake-up only delays its listener's next look
                self.wake_socket.sendto(b".", (LOOPBACK, port))

    def sleep(self, timeout: float) -> None:
        """Wait until a wake-up comes, which may be spurious.

        A core is slow to come back from idle. So while wake-ups come quickly, it looks for the next without sleeping.
        """
        began = time.perf_counter()
        if not (self._is_woken_quickly and self._poll(began + min(timeout, LONGEST_POLL))):
            self._block(timeout)
        self._is_woken_quickly = self._has_spare_core and time.perf_counter() - began < LONGEST_POLL

    def _poll(self, deadline: float) -> bool:
        while time.perf_counter() < deadline:
            try:
                return bool(self.wake_socket.recv(1))
            except (BlockingIOError, ConnectionResetError):
                continue
        return False

    def _block(self, timeout: float) -> None:
        """It discards any further wake-ups."""
        try:
            self.wake_socket.settimeout(max(timeout, 0))
            self.wake_socket.recv(1)
            self.wake_socket.setblocking(False)
            while True:
                self.wake_socket.recv(1)
        except (BlockingIOError, ConnectionResetError):  # the latter is how Windows reports a lost wake-up
            pass
        except TimeoutError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # from the program's own signal handler
                raise
        finally:
            if self.wake_socket.getblocking():
                self.wake_socket.setblocking(False)


def _open(path: Path) -> tuple[apsw.Connection, socket.socket]:
    with contextlib.ExitStack() as on_failure:
        wake_socket = on_failure.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        try:
            # SQLite must not create the file: it would make it readable by others, and beside a stale log.
            db = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE, statementcachesize=256)
        except apsw.CantOpenError:
            # It does not say why. These raise for the causes that pass: no file, or no descriptor to spare.
            path.stat()
            wake_socket.dup().close()
            raise
        _open_connections[db] = wake_socket
        on_failure.pop_all()
    return db, wake_socket


def _close(db: apsw.Connection, pid: int, thread: int, threads_guard: "threading.RLock") -> None:
    if pid != os.getpid():
        return  # `_close_inherited` does it
    # A thread that is ending has lost its thread-local values, and would leak the new guard that it was given.
    with threads_guard if thread == threading.get_ident() else no_fork():
        db.close(force=True)
        _open_connections.pop(db).close()


def _close_inherited() -> None:
    """While any of a parent's connections is open, SQLite believes that the child has the parent's locks."""
    while _open_connections:
        db, wake_socket = _open_connections.popitem()
        wake_socket.close()
        with contextlib.suppress(apsw.Error):
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # the log is the parent's business
            db.close(force=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
