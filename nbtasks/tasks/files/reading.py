"""Reading a user's file without harm to the locks that this process holds on it.

Closing any descriptor of a file drops all of the process's POSIX locks on it, and a database that a resource has open
relies on those. So a file that is already open is read through that descriptor.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Final

PIECE: Final = 1 << 20


def own_descriptor(path: str) -> int | None:
    """Where this process has the file open. On Windows a lock belongs to its handle, so none is looked for."""
    if not hasattr(os, "pread"):
        return None
    status = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own has been closed
            if os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def pieces_of(path: str, size: int) -> Iterator[bytes]:
    """The file's first `size` bytes."""
    descriptor = own_descriptor(path)
    starts = range(0, size, PIECE)
    if descriptor is not None:
        yield from (os.pread(descriptor, min(PIECE, size - start), start) for start in starts)
        return
    with open(path, "rb") as file:
        yield from (file.read(min(PIECE, size - start)) for start in starts)
