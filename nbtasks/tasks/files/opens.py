"""Which files no process has opened or read for a while. Only Linux tells, through inotify."""

import contextlib
import functools
import os
import struct
import sys
from collections.abc import Collection
from typing import Any, Final

_ACCESS: Final = 0x1
_OPEN: Final = 0x20
_ONCE: Final = 0x8000_0000
_OVERFLOW: Final = -1  # in place of a watch's number
_EVENT: Final = struct.Struct("iIII")  # a watch on a file has no name after it


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


class OpenMonitor:
    """Watches these regular files from now until `unopened()`. One that it cannot watch counts as opened."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths: dict[int, list[str]] = {}  # links to one file share a watch
        self._events = None
        if sys.platform != "linux" or not paths:
            return
        descriptor = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if descriptor < 0:
            return
        self._events = os.fdopen(descriptor, "rb", buffering=0)
        for path in paths:
            watch = _libc().inotify_add_watch(descriptor, os.fsencode(path), _ACCESS | _OPEN | _ONCE)
            if watch >= 0:
                self._paths.setdefault(watch, []).append(path)

    def unopened(self) -> set[str]:
        if self._events is None:
            return set()
        with self._events:
            opened = self._take_events()
            quiet = {watch: paths for watch, paths in self._paths.items() if watch not in opened}
            if not quiet or _OVERFLOW in opened or not self._reports_opens():
                return set()
        return {path for paths in quiet.values() for path in paths}

    def _take_events(self) -> set[int]:
        watches: set[int] = set()
        while self._events and (data := self._events.read(1 << 16)):
            watches.update(watch for watch, *_ in _EVENT.iter_unpack(data))
        return watches

    def _reports_opens(self) -> bool:
        """Some sandboxes accept a watch and then stay silent."""
        assert self._events
        watch = _libc().inotify_add_watch(self._events.fileno(), os.fsencode(__file__), _OPEN | _ONCE)
        with contextlib.suppress(OSError):
            os.close(os.open(__file__, os.O_RDONLY))
        return watch in self._take_events()
