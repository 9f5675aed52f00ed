"""One host at a time may use a store, since SQLite's log needs its processes to share memory.

The file `host` names the host that has it, and is touched while the store is in use. Another host is refused
until that has stopped, and then takes over. The old one may only have been asleep, so the new one moves the
database to a fresh file, where the old one's open connections cannot reach.
"""

import contextlib
import functools
import os
import socket
from pathlib import Path
from typing import Final

from nbtasks.exceptions import StoreUnavailableError

RENEW_AFTER: Final = 2.0
LAPSES_AFTER: Final = 10.0
BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")


def this_host(folder: Path) -> str:
    """Containers that share a kernel and a mount count as one host, whatever their names."""
    return f"{BOOT_ID.read_text().strip()}:{folder.stat().st_dev}" if BOOT_ID.exists() else socket.gethostname()


def claim(database: Path, host: str) -> bytes:
    """Take or renew this host's claim, or raise. What it returns changes whenever the store changes hands."""
    path, mine = database.with_name("host"), f"{host}\n".encode()
    with open(path, "r+b", buffering=0, opener=_private) as file:
        found, age = _read(file.fileno(), path.parent)
        if not found.startswith(mine) or age > LAPSES_AFTER / 2:  # another host may be about to take it
            if os.name == "posix":
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
            found, age = _read(file.fileno(), path.parent)
        if not found.startswith(mine):
            if found and age < LAPSES_AFTER:
                raise StoreUnavailableError(
                    f"The store in {path.parent} is in use on another host "
                    f"({found.splitlines()[-1].decode(errors='replace')}), and SQLite serves one at a time. It is free "
                    f"{LAPSES_AFTER:g} s after its last use there. To work on both, give each a folder of its own "
                    "(NBTASKS_HOME), or use Redis."
                )
            if found:
                _move_to_fresh_files(database)
            file.seek(0)
            file.write(found := mine + f"{os.urandom(8).hex()}\n{socket.gethostname()}\n".encode())
            file.truncate()
        os.utime(path)
    return found


def _private(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_CREAT, 0o600)


def _read(file: int, folder: Path) -> tuple[bytes, float]:
    """The claim, and its age by the file server's clock, which is the only one that the hosts share."""
    os.utime(folder)
    os.lseek(file, 0, os.SEEK_SET)
    return os.read(file, 1000), abs(folder.stat().st_mtime - os.fstat(file).st_mtime)


def _move_to_fresh_files(database: Path) -> None:
    """Each step leaves a whole store, so a takeover that is cut short is simply done again."""
    log, draft = Path(f"{database}-wal"), Path(f"{database}-draft")
    if not log.exists():  # every connection was closed
        return
    try:
        for path in database, log:
            with path.open("rb") as old, open(draft, "wb", opener=_private) as new:
                new.writelines(iter(functools.partial(old.read, 1 << 20), b""))
                new.flush()
                os.fsync(new.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{database}-shm")
