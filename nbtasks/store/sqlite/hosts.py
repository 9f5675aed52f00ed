"""One host at a time may use a store, since SQLite's log needs its processes to share memory.

The file `host` names the host that has it, and is touched while the store is in use. Another host is refused
until that has stopped, and then takes over. The old one may only have been asleep, so the new one moves the
database to a fresh file, where the old one's open connections cannot reach.
"""

import contextlib
import os
import shutil
import socket
import time
from pathlib import Path
from typing import Final

from nbtasks.exceptions import StoreUnavailableError

RENEW_AFTER: Final = 2.0
LAPSES_AFTER: Final = 10.0
BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")


def this_host(folder: Path) -> str:
    """Containers that share a kernel and a mount count as one host, whatever their names."""
    return f"{BOOT_ID.read_text().strip()}:{folder.stat().st_dev}" if BOOT_ID.exists() else socket.gethostname()


def claim(database: Path, host: str) -> None:
    """Take or renew this host's claim, or raise."""
    path = database.with_name("host")
    with open(path, "r+b", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)) as file:
        holder, _, age = _read(file.fileno())
        if holder != host or age > LAPSES_AFTER / 2:  # another host may be about to take it
            if os.name == "posix":
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            holder, its_name, age = _read(file.fileno())
            if holder not in ("", host):
                if age < LAPSES_AFTER:
                    raise StoreUnavailableError(
                        f"The store in {database.parent} is in use on another host ({its_name}), and SQLite serves "
                        f"one at a time. It is free {LAPSES_AFTER:g} s after its last use there. To work on both, "
                        "give each a folder of its own (NBTASKS_HOME), or use Redis."
                    )
                _move_to_fresh_files(database)
            if holder != host:
                file.seek(0)
                file.write(f"{host}\n{socket.gethostname()}\n".encode())
                file.truncate()
        os.utime(path, (now := time.time(), now))  # not the file server's time, which may be off


def _read(file: int) -> tuple[str, str, float]:
    os.lseek(file, 0, os.SEEK_SET)
    holder, name, *_ = *os.read(file, 1000).decode(errors="replace").split("\n"), ""
    return holder, name, abs(time.time() - os.fstat(file).st_mtime)


def _move_to_fresh_files(database: Path) -> None:
    """Each step leaves a whole store, so a takeover that is cut short is simply done again."""
    log, draft = Path(f"{database}-wal"), Path(f"{database}-draft")
    if not log.exists():  # every connection was closed
        return
    try:
        for path in database, log:
            with path.open("rb") as old, open(draft, "wb", opener=lambda name, how: os.open(name, how, 0o600)) as new:
                shutil.copyfileobj(old, new)
                new.flush()
                os.fsync(new.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{database}-shm")
