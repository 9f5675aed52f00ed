"""One host at a time may use a store, since SQLite's log needs its processes to share memory.

The file `host` names the host that has it, and is touched while the store is in use. Another host is refused
until that has stopped, and then takes over. The old one may only have been asleep, so the new one moves the
database to a fresh file, where the old one's open connections cannot reach.
"""

import functools
import os
import socket
from pathlib import Path
from typing import BinaryIO, Final

from nbtasks.exceptions import StoreUnavailableError
from nbtasks.store.sqlite import files

RENEW_AFTER: Final = 2.0
LAPSES_AFTER: Final = 10.0
BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")


def this_host(folder: Path) -> str:
    """Never its name, which a laptop changes with its network.

    Containers that share a kernel and a mount count as one host.
    """
    if BOOT_ID.exists():
        return f"{BOOT_ID.read_text().strip()}:{folder.stat().st_dev}"
    return _machine_id()


@functools.cache  # on macOS it runs a program
def _machine_id() -> str:
    try:
        import machineid

        return str(machineid.hashed_id("nbtasks"))
    except (ImportError, RuntimeError):  # Linux with no /proc, or a system that has no id: the name is all there is
        return socket.gethostname()


def open_claim(folder: Path) -> BinaryIO:
    """The claim's file. Its lock is also the lock for opening or replacing the database's files."""
    return open(folder / "host", "r+b", buffering=0, opener=files.private)


def claim(database: Path) -> bytes:
    """Take or renew this host's claim, or raise. What it returns changes whenever the store changes hands."""
    path, mine = database.with_name("host"), f"{this_host(database.parent)}\n".encode()
    with open_claim(path.parent) as file:
        found, age = _read(file.fileno(), path.parent)
        if not found.startswith(mine) or age > LAPSES_AFTER / 2:  # another host may be about to take it
            files.lock(file)
            found, age = _read(file.fileno(), path.parent)
        if not found.startswith(mine):
            if found and age < LAPSES_AFTER:
                raise StoreUnavailableError(
                    f"The store in {path.parent} is in use on another host "
                    f"({found.splitlines()[-1].decode(errors='replace')}), and SQLite serves one at a time. It is free "
                    f"{LAPSES_AFTER:g} s after its last use there. To work on both, give each a folder of its own "
                    "(NBTASKS_HOME), or use Redis."
                )
            if found and files.inodes(database).log is not None:  # with no log, every connection was closed
                files.move_to_fresh_files(database)
            found = mine + f"{os.urandom(8).hex()}\n{socket.gethostname()}\n".encode()
            file.seek(0)
            file.write(found)
            file.truncate()
        os.utime(path)
    return found


def _read(file: int, folder: Path) -> tuple[bytes, float]:
    """The claim, and its age by the file server's clock, which is the only one that the hosts share."""
    os.utime(folder)
    os.lseek(file, 0, os.SEEK_SET)
    return os.read(file, 1000), abs(folder.stat().st_mtime - os.fstat(file).st_mtime)
