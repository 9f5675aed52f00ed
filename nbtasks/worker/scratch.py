"""The temporary files that an executor shares with its supervisor.

Each is opened once for every use, so that each use has its own file position, and is then deleted. The executor
inherits its descriptors. So no cleaner can take the files away, and no kill leaves them behind.
"""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Final

JOURNAL_SIZE: Final = 1 << 18
# None is the temporary folder. The journal is best kept in memory; output can be large, and is best kept out of it.
JOURNAL_FOLDERS: Final = ("/dev/shm", None, "/tmp")
OUTPUT_FOLDERS: Final = (None, "/tmp", "/dev/shm")
WINDOWS_FLAGS: Final[int] = getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)


def open_journal() -> list[int]:
    """The supervisor's descriptor, and the executor's for its records and for its output's position.

    All of its room is taken now, in case the disk fills later.
    """
    return _open_in_any(JOURNAL_FOLDERS, [os.O_RDWR, os.O_RDWR, os.O_WRONLY], JOURNAL_SIZE)


def open_output() -> list[int]:
    """The supervisor's descriptor, and the executor's for reading and for writing."""
    return _open_in_any(OUTPUT_FOLDERS, [os.O_RDONLY, os.O_RDWR, os.O_WRONLY | os.O_APPEND], 0)


def _open_in_any(folders: Sequence[str | None], modes: Sequence[int], size: int) -> list[int]:
    reasons = []
    for folder in folders:
        try:
            return _open_in(folder, modes, size)
        except OSError as error:
            reasons.append(f"{folder or 'the temporary folder'}: {error.strerror}")
    raise OSError(f"there is nowhere to keep a temporary file; {'; '.join(reasons)}")


def _open_in(folder: str | None, modes: Sequence[int], size: int) -> list[int]:
    descriptors = []
    with contextlib.ExitStack() as on_failure:
        with tempfile.NamedTemporaryFile(prefix="nbtasks-worker-", dir=folder) as named:
            for mode in modes:
                descriptors.append(os.open(named.name, mode | WINDOWS_FLAGS))
                on_failure.callback(os.close, descriptors[-1])
        if size:
            with open(descriptors[0], "wb", closefd=False) as file:
                file.write(bytes(size))
        on_failure.pop_all()
    return descriptors
