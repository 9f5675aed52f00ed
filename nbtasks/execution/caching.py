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

# For each file that the running cached step has opened, whether it has only written to it.
_opened: contextvars.ContextVar[dict[str, bool] | None] = contextvars.ContextVar("nbtasks_opened", default=None)


@functools.cache
def _watch_opened_files() -> None:
    def watch(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None and not isinstance(details[0], int):
            path = os.path.abspath(os.fsdecode(details[0]))
            opened[path] = opened.get(path, True) and bool(details[2] & os.O_WRONLY)

    sys.addaudithook(watch)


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
    """Files that its arguments name are part of its key. Those that its code or globals name are checked at a
    hit, except for any that the step only wrote to, such as a log."""

    def __init__(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> None:
        self.attempt, self.space = attempt, CACHE + attempt.claim.task
        args, kwargs = request.args, request.kwargs
        if task.parameters and not attempt.call.over:  # f(1), f(x=1) and a default of 1 are the same call
            bound = task.parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        code, arguments = Fingerprinter(world=True), Fingerprinter(world=True)
        parts = code.digest(task), arguments.digest([args, kwargs]), sorted(_files(arguments.texts, True).items())
        self.key = Fingerprinter().digest([*parts, attempt.call.over, attempt.call.json]).hex()
        self.files = _files(code.texts, False)
        self.opened: dict[str, bool] = {}

    def _inputs(self, written: list[str]) -> dict[str, list[int]]:
        return {path: status for path, status in self.files.items() if path not in written}

    def recall(self, outcome: Outcome) -> bool:
        claim, client = self.attempt.claim, self.attempt.client
        with contextlib.suppress(KeyError, ValueError, DecodeError):  # no entry, or its blobs have expired
            (made, inputs, written), (value,) = split_parts(client.store.entry(self.space, self.key) or b"")
            if inputs == self._inputs(written):
                client.store.put_blobs(claim.run, claim.number, dict.fromkeys(client.codec.blobs_of(RESULT, value)))
                outcome.value, outcome.flags = value, CACHED
                self.attempt.progress = Progress("CACHED", current=made)  # when it was made, for the view
                return True
        _watch_opened_files()
        _opened.set(self.opened)
        return False

    def remember(self, outcome: Outcome) -> None:
        """The entry lasts as long as the run that holds the value's blobs."""
        if outcome.value:
            written = [path for path, only_written in self.opened.items() if only_written]
            entry = join_parts([time.time(), self._inputs(written), written], [outcome.value])
            self.attempt.client.store.put_entry(self.space, self.key, entry, run=self.attempt.claim.run)


def look_up(task: Task[Any, Any], request: Request, attempt: Attempt) -> CachedCall | None:
    """None where something that the result may depend on cannot be told from a changed one."""
    try:
        return CachedCall(task, request, attempt)
    except (Doubt, TypeError):
        return None
