"""The database file, each thread's connection to it, and the wake-up signals between processes."""

import contextlib
import errno
import os
import select
import socket
import sqlite3
import stat
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.sqlite import hosts

FORMAT = 1
LOCK_TIMEOUT = 30.0
LONGEST_PATH = 504
LOOPBACK = "127.0.0.1"


class Session:
    """One thread's connection, and its bell: a loopback datagram that only says "look again"."""

    def __init__(self, path: Path) -> None:
        self.pid = os.getpid()
        self.db = sqlite3.connect(
            path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        self.bell = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.close = weakref.finalize(self, _close, self.db, self.bell)
        self.close.atexit = False  # a script still waits for its runs at exit
        self.bell.bind((LOOPBACK, 0))
        self.bell.setblocking(False)
        self.port: int = self.bell.getsockname()[1]
        self.rows("PRAGMA synchronous = normal")
        self.rows("PRAGMA temp_store = memory")
        self.rows("PRAGMA journal_size_limit = 16777216")

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run a statement that may have to wait for a lock.

        SQLite's own wait sleeps for a millisecond or more, which is longer than a whole round trip.
        """
        pause, waited = 2e-5, 0.0
        while True:
            try:
                return self.db.execute(sql, parameters).fetchall()
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY or waited > LOCK_TIMEOUT:
                    raise explain(error) from error
            time.sleep(pause)
            waited += pause
            pause = min(pause * 1.3, 0.002)

    def ring(self, ports: Iterable[int]) -> None:
        for port in ports:
            with contextlib.suppress(OSError):  # a lost ring only delays its listener's next look
                self.bell.sendto(b".", (LOOPBACK, port))

    def listen(self, timeout: float) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            if hasattr(select, "poll"):  # select() fails on descriptors above 1023
                poller = select.poll()
                poller.register(self.bell, select.POLLIN)
                poller.poll(max(timeout, 0) * 1000)
            else:
                select.select([self.bell], [], [], max(timeout, 0))
            while True:
                self.bell.recv(1)


def _close(db: sqlite3.Connection, bell: socket.socket) -> None:
    bell.close()
    db.close()


def explain(error: Exception) -> Exception:
    if isinstance(error, sqlite3.Error) and not hasattr(error, "sqlite_errorcode"):
        return ValueError(str(error))  # from Python's side: a stored text is not UTF-8, say
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
        return StoreUnavailableError(
            "The SQLite store cannot be used for now: another process keeps it locked. If one is suspended (Ctrl-Z, "
            "a debugger), continue it or end it."
        )
    if isinstance(error, sqlite3.OperationalError | OSError):
        return StoreUnavailableError(f"The SQLite store cannot be used for now: {error}.")
    return StoreError(f"The SQLite store cannot be used: {error}. If it is damaged, move its folder away.")


class Database:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "store.db"
        self._local = threading.local()
        if os.name == "posix" and len(os.fsencode(self.path.resolve())) > LONGEST_PATH:
            raise StoreError(
                f"SQLite cannot open a path of over {LONGEST_PATH} bytes. Use a shorter one than {folder}."
            )
        self._claimed_at = 0.0
        self._claim = b""
        try:
            _make_private(self.path)
            self._host = hosts.this_host(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise explain(error) from error
            raise StoreError(
                f"The store cannot be kept in {folder}: {error.strerror}. Name another folder, with NBTASKS_HOME or "
                "in the sqlite:/// URL."
            ) from error
        try:
            self._create()
        finally:
            self.roll_back()

    def _renew_claim(self) -> None:
        now = time.time()  # the wall clock, since the monotonic one stands still during a sleep
        try:
            claim = hosts.claim(self.path, self._host)
        except FileNotFoundError:  # the folder was deleted, and only open connections can reach the store
            claim = self._claim
        except OSError as error:
            raise explain(error) from error
        if claim != self._claim:  # another host has had it in between
            self.close()
        self._claimed_at, self._claim = now, claim

    def roll_back(self) -> None:
        session: Session | None = getattr(self._local, "session", None)
        if session and session.pid == os.getpid():
            session.db.rollback()

    def session(self) -> Session:
        if not 0 <= time.time() - self._claimed_at < hosts.RENEW_AFTER:
            self._renew_claim()
        session: Session | None = getattr(self._local, "session", None)
        if session is None or session.pid != os.getpid():
            if session:
                session.close()  # while it is open, SQLite believes that this process has its parent's locks
                self._local.session = None
            try:
                session = self._local.session = Session(self.path)
            except (OSError, sqlite3.Error) as error:
                raise explain(error) from error
        return session

    def close(self) -> None:
        # Another thread may be inside a call, so its session closes when the thread lets go of it.
        self._local = threading.local()

    def _create(self) -> None:
        session = self.session()
        [(found,)] = session.rows("PRAGMA user_version")
        if found > FORMAT:
            raise StoreError(
                f"The store at {self.path} has format {found}, and this nbtasks reads up to {FORMAT}. "
                "Upgrade nbtasks, or set NBTASKS_HOME to another folder."
            )
        if found:
            return
        session.rows("PRAGMA page_size = 1024")  # a small change writes several pages, each whole
        session.rows("PRAGMA auto_vacuum = incremental")
        session.rows("PRAGMA journal_mode = wal")
        session.rows("BEGIN IMMEDIATE")
        if session.rows("PRAGMA user_version") == [(0,)]:
            for statement in Path(__file__).with_name("schema.sql").read_text("utf-8").split(";\n"):
                session.rows(statement)
            session.rows(f"PRAGMA user_version = {FORMAT}")
        session.rows("COMMIT")


def _make_private(path: Path) -> None:
    """Create the store for this user alone. SQLite gives its side files the database's mode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Never open a database that is there: closing any descriptor of it drops this process's locks.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if os.name != "posix":
        return
    for item in (path.parent, path):
        status = item.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise StoreError(
                f"Other users can write to {item}, and loading what they put there would run their code. "
                "Make it yours alone (chmod go-w), or use another folder."
            )
