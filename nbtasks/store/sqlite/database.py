"""The database, and each thread's session with it, which is made anew when the files are no longer the same."""

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import apsw

from nbtasks.core.forks import no_fork
from nbtasks.exceptions import StoreError
from nbtasks.store.sqlite import files, hosts
from nbtasks.store.sqlite.errors import explain
from nbtasks.store.sqlite.formats import bring_up_to_date
from nbtasks.store.sqlite.session import Session

LONGEST_PATH: Final = 504


@dataclass(slots=True)
class _Opened:
    """A session, and what the store was when it was opened."""

    session: Session
    inodes: files.Inodes
    claim: bytes
    checked_at: float  # by the wall clock, since the monotonic one stands still during a sleep


class Database:
    """Hands each thread its session."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / files.DATABASE
        if os.name == "posix" and len(os.fsencode(self.path.resolve())) > LONGEST_PATH:
            raise StoreError(
                f"SQLite cannot open a path of over {LONGEST_PATH} bytes. Use a shorter one than {folder}."
            )
        self._name = str(self.path)
        self._local = threading.local()
        self._inode: int | None = None  # of the file that any thread opened last
        self.session()

    def session(self) -> Session:
        """For reading. It may show a store that was deleted or taken over up to `hosts.RENEW_AFTER` ago."""
        opened = self._opened()
        if opened and 0 <= time.time() - opened.checked_at < hosts.RENEW_AFTER:
            return opened.session
        return self._checked_session(opened)

    def session_for_writing(self) -> Session:
        """With the database that is there now. If it was deleted, this makes a fresh one."""
        opened = self._opened()
        if opened and files.inode(self._name) != opened.inodes.database:
            return self._checked_session(opened)
        return self.session()

    def roll_back(self) -> None:
        opened = self._opened()
        if opened:
            opened.session.roll_back()

    def close(self) -> None:
        # Another thread may be inside a call, so its session closes when the thread lets go of it.
        self._local = threading.local()

    def _opened(self) -> _Opened | None:
        opened: _Opened | None = getattr(self._local, "opened", None)
        if opened and opened.session.pid == os.getpid():
            return opened
        return None

    def _checked_session(self, opened: _Opened | None) -> Session:
        now = time.time()
        with no_fork():  # a child would also inherit the lock on the claim's file
            try:
                files.make_folder(self.folder)
                claim = hosts.claim(self.path)
                if opened is None or claim != opened.claim or files.inodes(self.path) != opened.inodes:
                    opened = self._open(claim, opened)
            except (apsw.Error, OSError) as error:
                raise explain(error, self.folder) from error
        opened.checked_at = now
        return opened.session

    def _open(self, claim: bytes, stale: _Opened | None) -> _Opened:
        # SQLite opens its three files one by one, by name. The lock makes sure that they belong together.
        with hosts.open_claim(self.folder) as file:
            files.lock(file)
            files.create_if_absent(self.path)
            files.check_private(self.path)
            found = files.inodes(self.path)
            if stale and found.database == stale.inodes.database and found != stale.inodes:
                files.move_to_fresh_files(self.path)  # its log was deleted, and two logs would corrupt it
            database = files.inode(self._name)  # taken first, so that a deletion from here on is noticed
            session = Session(self.path)
            try:
                bring_up_to_date(session)
            except BaseException:
                session.close()
                raise
            opened = _Opened(session, files.inodes(self.path)._replace(database=database), claim, 0)
        if database != self._inode:  # no other thread may go on reading the old one
            self._inode = database
            self.close()
        self._local.opened = opened
        return opened
