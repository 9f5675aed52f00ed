"""Telling whether a file still has the content that it had."""

import contextlib
import functools
import hashlib
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from nbtasks.tasks.files.reading import own_descriptor, pieces_of

if sys.platform == "linux":
    import fcntl

TICK: Final = 0.02  # seconds: two writes this close together may leave the same times on a file
WHOLE_TICK: Final = 2.0  # on a file system that keeps whole seconds
MOST_REMEMBERED: Final = 20_000  # files
_HAS_CHANGE_TIME: Final = os.name != "nt"  # there `st_ctime` is when the file was created


class Stamp(NamedTuple):
    size: int
    status: str  # its times and inode; "" if it was so new that another write could have left them the same
    digest: str  # of its content; "" if it was too large to read


ABSENT: Final = Stamp(-1, "absent", "")
NOT_A_FILE: Final = Stamp(-1, "not a file", "")
PRESENT: Final = Stamp(-1, "present", "")  # whatever its content
UNKNOWN: Final = Stamp(-1, "unknown", "")  # no file is ever as this says


class _OwnWork(threading.local):
    active = False


own_work: Final = _OwnWork()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """What nbtasks opens in here is not taken for a step's input."""
    before, own_work.active = own_work.active, True
    try:
        yield
    finally:
        own_work.active = before


def changed_at(path: str) -> float | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return _change_time(status)


def _change_time(status: os.stat_result) -> float:
    return status.st_ctime if _HAS_CHANGE_TIME else max(status.st_ctime, status.st_mtime)


def _summary(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns:x} {status.st_ctime_ns:x} {status.st_ino:x}"


def digest_of(path: str, size: int) -> str:
    """Of the file's first `size` bytes, or "" if it cannot be read."""
    digest = hashlib.sha256()
    try:
        with unwatched():
            for piece in pieces_of(path, size):
                digest.update(piece)
    except OSError:
        return ""
    return digest.hexdigest()[:32]


@functools.lru_cache(maxsize=MOST_REMEMBERED)
def _settled_digest(path: str, size: int, status: str) -> str:
    return digest_of(path, size)


_closed: Final[dict[str, str]] = {}  # the status that each file had when nobody was writing to it


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    with unwatched():
        descriptor = own_descriptor(path)
        with open(path if descriptor is None else descriptor, "rb", buffering=0, closefd=descriptor is None) as file:
            yield file.fileno()


def _is_open_for_writing(path: str, status: os.stat_result) -> bool:
    """By any process. Linux tells, by refusing a read lease."""
    if sys.platform != "linux" or not hasattr(fcntl, "F_SETSIG") or _closed.get(path) == _summary(status):
        return False
    try:
        with _opened(path) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a writer that comes now would send SIGIO, which kills
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    if len(_closed) >= MOST_REMEMBERED:
        _closed.clear()
    _closed[path] = _summary(status)
    return False


def _write_back(path: str) -> None:
    """After this, the next write through a memory map changes the file's times again."""
    with contextlib.suppress(OSError), _opened(path) as file:
        os.fsync(file)


class Stamper:
    """Reads at most `budget` bytes for digests. With `waits`, a new file that it cannot afford is left to settle."""

    def __init__(self, budget: int, waits: bool = True) -> None:
        self.budget = budget
        self.waits = waits

    def stamp(self, path: str) -> Stamp:
        try:
            return self._stamp(path)
        except (OSError, ValueError):
            return ABSENT

    def _stamp(self, path: str) -> Stamp:
        now, status = time.time(), os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return NOT_A_FILE
        tick = TICK if status.st_ctime_ns % 10**9 else WHOLE_TICK
        unsettled_for = _change_time(status) + tick - now
        # A memory map changes a file's times only with its first write to each page.
        if status.st_size > self.budget:
            if self.waits and _is_open_for_writing(path, status):
                _write_back(path)
            if unsettled_for > 0 and self.waits:
                time.sleep(min(unsettled_for, tick))
                status = os.stat(path)
            return Stamp(status.st_size, _summary(status), "")
        self.budget -= status.st_size
        if unsettled_for > 0 or not _HAS_CHANGE_TIME or _is_open_for_writing(path, status):
            digest = digest_of(path, status.st_size)
            return Stamp(status.st_size, "" if digest else _summary(status), digest)
        return Stamp(status.st_size, _summary(status), _settled_digest(path, status.st_size, _summary(status)))


def is_current(path: str, stamp: Stamp) -> bool:
    """Whether the file has the content that it had, even if it was written again."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return stamp == ABSENT
    if not stat.S_ISREG(status.st_mode):
        return stamp == NOT_A_FILE
    if status.st_size != stamp.size:
        return stamp == PRESENT
    if _summary(status) == stamp.status:
        return True
    return bool(stamp.digest) and Stamper(stamp.size).stamp(path).digest == stamp.digest


def begins_with(path: str, stamp: Stamp) -> bool:
    """As `is_current`, for a file that may have been appended to since."""
    if stamp.digest:
        return digest_of(path, stamp.size) == stamp.digest
    return Stamper(0, waits=False).stamp(path).size >= stamp.size
