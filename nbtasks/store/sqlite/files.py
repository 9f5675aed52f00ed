"""The store's folder and the database's files: making them, telling when they were replaced, and replacing them."""

import errno
import os
import shutil
import stat
import time
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from nbtasks.exceptions import StoreError
from nbtasks.store.sqlite import session
from nbtasks.store.sqlite.errors import TRANSIENT_ERRNOS, locked_error

DATABASE: Final = "store.db"
LOG: Final = "-wal"
LOG_INDEX: Final = "-shm"


class Inodes(NamedTuple):
    """Which files the store's names stand for. No inode is given to another file while a connection has it open."""

    database: int | None
    log: int | None
    log_index: int | None


def inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def inodes(database: Path) -> Inodes:
    return Inodes(inode(f"{database}"), inode(f"{database}{LOG}"), inode(f"{database}{LOG_INDEX}"))


def private(name: str, flags: int) -> int:
    """An opener that creates the file, for this user alone."""
    return os.open(name, flags | os.O_CREAT, 0o600)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in TRANSIENT_ERRNOS - {errno.ENOENT}:
            raise
        raise StoreError(
            f"The store cannot be kept in {folder}: {error.strerror}. Name another folder, with NBTASKS_HOME or "
            "in the sqlite:/// URL."
        ) from error
    check_private(folder)


def check_private(path: Path) -> None:
    if os.name != "posix":
        return
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise StoreError(
            f"Other users can write to {path}, and loading what they put there would run their code. "
            "Make it yours alone (chmod go-w), or use another folder."
        )


def lock(file: BinaryIO) -> None:
    """Hold the file's lock until it is closed. Windows needs none, as it lets nobody replace a file that is in use."""
    if os.name != "posix":
        return
    import fcntl

    deadline = time.monotonic() + session.LOCK_TIMEOUT
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise locked_error() from None
        time.sleep(0.001)


def create_if_absent(database: Path) -> None:
    """Only under the lock. SQLite gives its side files the database's mode."""
    # Never open a database that is there: closing any descriptor of it drops this process's locks.
    if database.exists():
        return
    for suffix in LOG, LOG_INDEX:  # those of a deleted database, which other processes may still be writing
        Path(f"{database}{suffix}").unlink(missing_ok=True)
    os.close(private(str(database), os.O_WRONLY))


def move_to_fresh_files(database: Path) -> None:
    """Put the store out of the reach of all open connections. Only under the lock.

    Each step leaves a whole store, so a move that is cut short is simply made again.
    """
    draft = Path(f"{database}-draft")
    try:
        for path in filter(Path.exists, [database, Path(f"{database}{LOG}")]):
            with path.open("rb") as old, open(draft, "wb", opener=private) as new:
                shutil.copyfileobj(old, new, 1 << 20)
                new.flush()
                os.fsync(new.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    Path(f"{database}{LOG_INDEX}").unlink(missing_ok=True)
