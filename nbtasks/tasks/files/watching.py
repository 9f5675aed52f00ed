"""Seeing what Python opens, lists and starts, in any thread, through its audit events."""

import contextlib
import functools
import glob
import itertools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, Final

from nbtasks.tasks.files.mentions import words_in
from nbtasks.tasks.files.places import MOST_FILES, ignore_store, is_ignored, is_module
from nbtasks.tasks.files.stamps import Stamp, Stamper, own_work, unwatched
from nbtasks.tasks.files.usage import Usage

SMALL_BUDGET: Final = 1 << 20  # bytes read for digests, by a step that is not cached


class Watch:
    """Is told of all that its step does while it is in `watches`. It sets nothing up until then."""

    is_cached = False
    is_used = False
    started_child = False
    used_resource = False
    overflowed = False

    @functools.cached_property
    def stamper(self) -> Stamper:
        return Stamper(SMALL_BUDGET, waits=False)

    @functools.cached_property
    def seen(self) -> Usage:
        """Its `written` stays empty: those files are stamped at the end."""
        self.is_used = True
        return Usage()

    @functools.cached_property
    def writes(self) -> dict[str, bool]:
        """For each file, whether it was only appended to."""
        self.is_used = True
        return {}

    @functools.cached_property
    def handed_over(self) -> set[str]:
        """Words that it was seen to give to SQLite or to a child process, which may be paths."""
        return set()

    def _has_room(self) -> bool:
        if len(self.seen.read) + len(self.seen.listings) + len(self.writes) >= MOST_FILES:
            self.overflowed = True
        return not self.overflowed

    def read(self, path: str, stamp: Stamp | None = None) -> None:
        is_own_output = self.writes.get(path) is False
        if path not in self.seen.read and not is_own_output and self._has_room():
            self.seen.read[path] = stamp or self.stamper.stamp(path)

    def write(self, path: str, appends: bool = False) -> None:
        if self._has_room():
            self.writes[path] = appends and self.writes.get(path, True)

    def list(self, pattern: str) -> None:
        if pattern not in self.seen.listings and self._has_room():
            found = self.seen.listings[pattern] = matches(pattern)
            self.overflowed = len(found) > MOST_FILES

    def usage(self) -> Usage:
        written = {path: self.stamper.stamp(path) for path in list(self.writes)}
        return Usage(dict(self.seen.read), dict(self.seen.listings), written)


watches: Final[list[Watch]] = []


class StepWatches:
    """Those of one step, where several share the process.

    They are in `watches` too, so that all are told of what happens in a thread that belongs to no known step.
    """

    def __init__(self, own: list[Watch] | None = None) -> None:
        self.told = [] if own is None else own  # of what happens in its context

    def append(self, watch: Watch) -> None:
        watches.append(watch)
        if self.told is not watches:
            self.told.append(watch)

    def remove(self, watch: Watch) -> None:
        watches.remove(watch)
        if self.told is not watches:
            self.told.remove(watch)

    def close(self) -> None:
        """What the step has left running may work for any other."""
        self.told = watches


own_watches: Final[ContextVar[StepWatches]] = ContextVar("nbtasks_watches", default=StepWatches(watches))  # noqa: B039


def current_watches() -> list[Watch]:
    """Those that are told of what this code does."""
    return own_watches.get().told


def matches(pattern: str) -> list[str]:
    with unwatched():
        found = itertools.filterfalse(is_ignored, glob.iglob(pattern, recursive=True, include_hidden=True))
        return sorted(itertools.islice(found, MOST_FILES + 1))


def _is_inside(is_meant: Callable[[str, str], bool]) -> bool:
    """Whether a caller's file and function are the ones meant."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_meant(frame.f_code.co_filename, frame.f_code.co_name):
        frame = frame.f_back
    return frame is not None


def is_importing() -> bool:
    return _is_inside(lambda file, function: file.startswith("<frozen importlib"))


def _is_import(file: str, function: str) -> bool:
    """Also the search for an installed package's metadata."""
    return file.startswith("<frozen importlib") or f"importlib{os.sep}metadata" in file


def _is_glob(file: str, function: str) -> bool:
    return file == glob.__file__ or (function in ("glob", "rglob") and "pathlib" in file)


def _data_path(given: Any) -> str | None:
    if isinstance(given, int):
        return None
    path = os.path.abspath(os.fsdecode(given or "."))
    return None if is_ignored(path) or _is_inside(_is_import) or is_module(path) else path


def _opened(watch: Watch, given: Any, mode: Any, flags: int) -> None:
    path = _data_path(given)
    if path is None:
        return
    if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        watch.read(path)
    if flags & (os.O_WRONLY | os.O_RDWR) and not os.path.isdir(path):
        watch.write(path, appends=bool(flags & os.O_APPEND))


def _removed(watch: Watch, given: Any, folder: int | None) -> None:
    path = _data_path(given)
    if path and folder in (None, -1):
        watch.write(path)


def _renamed(watch: Watch, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
    _removed(watch, source, source_folder)
    _removed(watch, target, target_folder)


def _listed(watch: Watch, given: Any) -> None:
    path = _data_path(given)
    if path and not _is_inside(_is_glob):  # a glob depends only on the names that match it
        watch.list(os.path.join(glob.escape(path), "*"))


def _globbed(watch: Watch, pattern: Any, recursive: bool, root: Any, folder: int | None) -> None:
    start = glob.escape(os.path.abspath(os.fsdecode(root or ".")))
    path = _data_path(os.path.join(start, os.fsdecode(pattern)))
    if path:
        watch.list(path)


def _started_child(watch: Watch, *details: Any) -> None:
    if not _is_inside(_is_import):
        watch.started_child = True


def _ran_command(watch: Watch, program: Any, arguments: Any, folder: Any = None, environment: Any = None) -> None:
    _started_child(watch)
    if not isinstance(arguments, list | tuple):
        arguments = [arguments]
    for argument in map(os.fsdecode, [*arguments, folder or ""]):
        watch.handed_over.update([argument], words_in(argument))


def _connected(watch: Watch, database: Any) -> None:
    watch.handed_over.add(os.path.abspath(os.fsdecode(database).removeprefix("file:").partition("?")[0]))


_HANDLERS: Final[dict[str, Callable[..., None]]] = {
    "open": _opened,
    "os.remove": _removed,
    "os.rename": _renamed,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "glob.glob/2": _globbed,
    "pathlib.Path.glob": lambda watch, root, pattern: _globbed(watch, pattern, True, root, None),
    "pathlib.Path.rglob": lambda watch, root, pattern: _globbed(watch, f"**/{pattern}", True, root, None),
    "sqlite3.connect": _connected,
    "subprocess.Popen": _ran_command,
    "os.system": lambda watch, command: _ran_command(watch, None, command),
    **dict.fromkeys(("os.fork", "os.posix_spawn", "os.spawn"), _started_child),
}


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if event in _HANDLERS and watches and not own_work.active:
        for watch in current_watches()[:]:
            with contextlib.suppress(OSError, TypeError, ValueError):  # the call itself says what is wrong with it
                _HANDLERS[event](watch, *details)


def listen(store_location: str) -> None:
    """Begin to tell `watches` of events, except of those in the store's folder."""
    ignore_store(store_location)
    _add_hook()


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)
