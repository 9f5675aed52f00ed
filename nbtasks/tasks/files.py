"""The files that a piece of a step's work depends on: those that it names, and those that it opens."""

import contextlib
import contextvars
import functools
import os
import stat
import sys
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

from nbtasks.codec.fingerprint import CannotFingerprint

MOST_FILES: Final = 10_000
_OPENINGS: Final = frozenset({"open", "os.listdir", "os.scandir"})
_NOT_DATA: Final = ("/proc/", "/sys/", "/dev/", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")

Status: TypeAlias = list[int]  # size and time; empty for a file that is not there
# For each file or folder that was opened: its status when it was first read, or None if it was written first.
Opened: TypeAlias = dict[str, Status | None]

watched: contextvars.ContextVar[Opened | None] = contextvars.ContextVar("nbtasks_opened", default=None)


def status_of(path: str) -> Status:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


def are_unchanged(files: dict[str, Status]) -> bool:
    return all(status_of(path) == status for path, status in files.items())


def named_files(texts: Iterable[str], folders: bool) -> dict[str, Status]:
    """Each file that one of the texts names or, with `folders`, that is in a folder which one names."""
    found, paths = {}, [os.path.expanduser(text) for text in texts if "\0" not in text]
    most = len(paths) + MOST_FILES
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                found[os.path.abspath(path)] = [status.st_size, status.st_mtime_ns]
            elif folders:
                paths += [os.path.join(path, name) for name in os.listdir(path)]
        if len(paths) > most:
            raise CannotFingerprint
    return found


def watch(opened: Opened) -> contextvars.Token[Opened | None]:
    """Note in `opened` what this context opens from now on."""
    _listen()
    return watched.set(opened)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, details: tuple[Any, ...]) -> None:
    if event not in _OPENINGS or (opened := watched.get()) is None or isinstance(details[0], int):
        return
    path = os.path.abspath(os.fsdecode(details[0] or "."))
    # Libraries count by their versions, and the system's own files change all the time.
    if path in opened or path.startswith(_NOT_DATA) or "-packages" in path or is_importing():
        return
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    opened[path] = None if writes else status_of(path)


def is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
