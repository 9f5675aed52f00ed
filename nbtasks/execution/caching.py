"""`@task(cache=True)`. The key is worked out by the executor, from the code and the files that it really has."""

import contextlib
import contextvars
import functools
import os
import stat
import sys
import time
from collections.abc import Iterable
from typing import Any, Final

from nbtasks.app import CACHE
from nbtasks.codec.fingerprint import Doubt, Fingerprinter
from nbtasks.codec.values import RESULT, join_parts, split_parts
from nbtasks.exceptions import DecodeError
from nbtasks.notes import Progress
from nbtasks.plan import CACHED
from nbtasks.request import Attempt, Request
from nbtasks.store.records import Outcome
from nbtasks.task import Task

MOST_FILES: Final = 10_000
_OPENINGS: Final = frozenset({"open", "os.listdir", "os.scandir"})

# For each file or folder that the running cached step has opened: its size and time when it was first read,
# or None if the step has only written to it.
Opened = dict[str, list[int] | None]
_opened: contextvars.ContextVar[Opened | None] = contextvars.ContextVar("nbtasks_opened", default=None)


def _status(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


@functools.cache
def _watch_opened_files() -> None:
    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event in _OPENINGS and (opened := _opened.get()) is not None and not isinstance(details[0], int):
            path = os.path.abspath(os.fsdecode(details[0] or "."))
            if event == "open" and details[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                opened.setdefault(path, None)
            elif path not in opened and not _is_importing():
                opened[path] = _status(path)

    sys.addaudithook(watch)


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _is_data(path: str) -> bool:
    """Libraries count by their versions, and the system's own files change all the time."""
    return not path.startswith(("/proc/", "/sys/", "/dev/", sys.prefix + "/lib", sys.base_prefix + "/lib")) and (
        "-packages" not in path and "__pycache__" not in path
    )


def _files(texts: Iterable[str], folders: bool) -> dict[str, list[int]]:
    """The size and time of each file that one of the texts names or, with `folders`, that is in a folder it names."""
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
            raise Doubt
    return found


class CachedCall:
    """Its key stands for its code and arguments. What it needs of the files is in its entry, and checked at a hit."""

    def __init__(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> None:
        self.attempt, self.space = attempt, CACHE + attempt.claim.task
        args, kwargs = request.args, request.kwargs
        if task.parameters and not attempt.call.over:  # f(1), f(x=1) and a default of 1 are the same call
            bound = task.parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        code, arguments = Fingerprinter(world=True), Fingerprinter(world=True)
        parts = code.digest(task), arguments.digest([args, kwargs])
        variables = sorted(item for item in os.environ.items() if item[0] in code.texts or item[0] in arguments.texts)
        self.key = Fingerprinter().digest([*parts, variables, attempt.call.over, attempt.call.json]).hex()
        self._texts = arguments.texts, code.texts
        self.named = self._named_files()
        self.opened: Opened = {}

    def _named_files(self) -> dict[str, list[int]]:
        return {**_files(self._texts[1], False), **_files(self._texts[0], True)}

    def _inputs(self, named: dict[str, list[int]], written: Iterable[str]) -> dict[str, list[int]]:
        return {path: named[path] for path in named.keys() - set(written)}

    def recall(self, outcome: Outcome) -> bool:
        claim, client = self.attempt.claim, self.attempt.client
        with contextlib.suppress(KeyError, ValueError, DecodeError):  # no entry, or its blobs have expired
            (made, named, seen, written), (value,) = split_parts(client.store.entry(self.space, self.key) or b"")
            unchanged = all(_status(path) == status for path, status in seen.items())
            if unchanged and named == self._inputs(self.named, written) and all(map(os.path.exists, written)):
                client.store.put_blobs(claim.run, claim.number, dict.fromkeys(client.codec.blobs_of(RESULT, value)))
                outcome.value, outcome.flags = value, CACHED
                self.attempt.progress = Progress("CACHED", current=made)  # when it was made, for the view
                return True
        _watch_opened_files()
        _opened.set(self.opened)
        return False

    def remember(self, outcome: Outcome) -> None:
        """The entry lasts as long as the run that holds the value's blobs."""
        _opened.set(None)
        store, opened = self.attempt.client.store, self.opened
        opened = {path: opened[path] for path in opened if _is_data(path) and not path.startswith(store.location)}
        written = [path for path, status in opened.items() if status is None and os.path.exists(path)]
        with contextlib.suppress(Doubt):
            named = self._inputs(self.named, written)
            # An input that changed while the step ran, by its own hand or another's, leaves the result in doubt.
            if outcome.value and named == self._inputs(self._named_files(), written):
                seen = {path: status for path, status in opened.items() if status is not None}
                seen.update({path: _status(path) for path in _files(self._texts[0], True).keys() & set(written)})
                entry = join_parts([time.time(), named, seen, written], [outcome.value])
                store.put_entry(self.space, self.key, entry, run=self.attempt.claim.run)


def look_up(task: Task[Any, Any], request: Request, attempt: Attempt) -> CachedCall | None:
    """None where something that the result may depend on cannot be told from a changed one."""
    try:
        return CachedCall(task, request, attempt)
    except (Doubt, TypeError):
        return None
