"""`@task(cache=True)`. The key is worked out by the executor, from the code and the files that it really has."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any, Final

from nbtasks.codec.fingerprint import CannotFingerprint, Fingerprinter
from nbtasks.codec.notes import Progress
from nbtasks.codec.values import RESULT, join_parts, split_parts
from nbtasks.core.plan import CACHED
from nbtasks.exceptions import DecodeError
from nbtasks.store.records import Outcome
from nbtasks.tasks import files
from nbtasks.tasks.internals import parameters_of
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task

_ENTRY: Final = b"cache entry"


def cache_space(task: str) -> str:
    """Where in the store a task's entries are."""
    return f"cache:{task}"


class CachedCall:
    """Its key stands for its code and arguments. What it needs of the files is in its entry, and checked at a hit."""

    def __init__(self, task: Task[Any, Any], request: Request, attempt: Attempt) -> None:
        self.attempt, self.space = attempt, cache_space(attempt.claim.task)
        args, kwargs = request.args, request.kwargs
        parameters = parameters_of(task)
        if parameters and not attempt.call.over:  # f(1), f(x=1) and a default of 1 are the same call
            bound = parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        code, arguments = Fingerprinter(world=True), Fingerprinter(world=True)
        parts = code.digest(task), arguments.digest([args, kwargs])
        variables = sorted(item for item in os.environ.items() if item[0] in code.texts or item[0] in arguments.texts)
        key = Fingerprinter().digest([*parts, variables, attempt.call.over, attempt.call.json])
        self.codec = attempt.codec
        self.key = self.codec.cipher.digest(key) if self.codec.cipher else key.hex()
        self._texts = arguments.texts, code.texts
        self.named = self._named()
        self.opened: files.Opened = {}

    def _named(self) -> dict[str, files.Status]:
        return {**files.named_files(self._texts[1], False), **files.named_files(self._texts[0], True)}

    def _inputs(self, named: dict[str, files.Status], written: Iterable[str]) -> dict[str, files.Status]:
        return {path: named[path] for path in named.keys() - set(written)}

    def recall(self, outcome: Outcome) -> bool:
        claim, connection = self.attempt.claim, self.attempt.connection
        with contextlib.suppress(KeyError, ValueError, DecodeError):  # no entry, or its blobs have expired
            entry = self.codec.decrypt(_ENTRY, connection.store.entry(self.space, self.key) or b"")
            (made, named, seen, written), (value,) = split_parts(entry)
            if (
                files.are_unchanged(seen)
                and named == self._inputs(self.named, written)
                and all(map(os.path.exists, written))
            ):
                connection.store.put_blobs(
                    claim.run, claim.number, dict.fromkeys(connection.codec.blobs_of(RESULT, value))
                )
                outcome.value, outcome.flags = value, CACHED
                self.attempt.progress = Progress("CACHED", current=made)  # when it was made, for the view
                return True
        files.watch(self.opened)
        return False

    def remember(self, outcome: Outcome) -> None:
        """The entry lasts as long as the run that holds the value's blobs."""
        files.watched.set(None)
        store, opened = self.attempt.connection.store, self.opened
        opened = {path: opened[path] for path in opened if not path.startswith(store.location)}
        written = [path for path, status in opened.items() if status is None and os.path.exists(path)]
        with contextlib.suppress(CannotFingerprint):
            named = self._inputs(self.named, written)
            # An input that changed while the step ran, by its own hand or another's, leaves the result in doubt.
            if outcome.value and named == self._inputs(self._named(), written):
                seen = {path: status for path, status in opened.items() if status is not None}
                seen.update(
                    {
                        path: files.status_of(path)
                        for path in files.named_files(self._texts[0], True).keys() & set(written)
                    }
                )
                entry = join_parts([time.time(), named, seen, written], [outcome.value])
                store.put_entry(self.space, self.key, self.codec.encrypt(_ENTRY, entry), run=self.attempt.claim.run)


def look_up(task: Task[Any, Any], request: Request, attempt: Attempt) -> CachedCall | None:
    """None where something that the result may depend on cannot be told from a changed one."""
    try:
        return CachedCall(task, request, attempt)
    except (CannotFingerprint, TypeError):
        return None
