"""The thread that settles a run's futures as their steps end, and shows what `get()` would meanwhile."""

import atexit
import contextlib
import contextvars
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from nbtasks.core import current
from nbtasks.core.plan import REVOKED, SUCCESS
from nbtasks.exceptions import UnknownResultError
from nbtasks.futures.future import Future, mark_cancelled, number_of
from nbtasks.results import reference_of
from nbtasks.results.reader import Reader
from nbtasks.results.waiting import Wait, ended_steps, is_watched
from nbtasks.runs.extending import ExtensibleRun
from nbtasks.store.pieces import pieces
from nbtasks.store.records import Value

LINGER: Final = 1.0  # seconds that an idle thread stays, since calls often come one after another

_followers: "weakref.WeakSet[Follower]" = weakref.WeakSet()


class Caller(NamedTuple):
    """The thread that the futures are for. In its context, output goes to its cell."""

    context: contextvars.Context
    is_watched: bool


class Follower:
    """Whoever takes a future out of `_pending` settles it."""

    def __init__(self, run: ExtensibleRun) -> None:
        self.run = run
        self._reader = run.connection.reader(run.id)
        self._pending: dict[int, Future[Any]] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._caller = Caller(contextvars.Context(), False)
        self._is_settling = False
        self._is_closed = False
        self._cursor = 0
        self._pid = os.getpid()
        _followers.add(self)

    # For the sender

    def expect(self, numbers: Sequence[int]) -> list[Future[Any]]:
        """Call it before the thread could read of these steps' ends."""
        futures: list[Future[Any]] = [Future(self, number) for number in numbers]
        with self._changed:
            if threading.current_thread() is not self._thread:
                self._caller = Caller(contextvars.copy_context(), is_watched())
            self._pending.update(zip(numbers, futures, strict=True))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="nbtasks futures", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return futures

    def take(self, numbers: Sequence[int]) -> list[Future[Any]]:
        """Those of these steps' futures that nobody has taken yet."""
        with self._changed:
            taken = [self._pending.pop(number) for number in numbers if number in self._pending]
            self._changed.notify_all()
        return taken

    def pending(self) -> list[Future[Any]]:
        with self._changed:
            return list(self._pending.values())

    def withdraw(self, futures: Sequence[Future[Any]]) -> None:
        """Cancel those that have not started."""
        store = self.run.connection.store
        with contextlib.suppress(UnknownResultError):  # the thread tells each future of that
            for some in pieces(futures[::-1]):  # workers take them from the other end
                numbers = list(map(number_of, some))
                store.withdraw(self.run.id, numbers)
                for future, stored in zip(some, store.values(self.run.id, numbers), strict=True):
                    if stored.state == REVOKED:
                        mark_cancelled(future)
                        if self.take([number_of(future)]):
                            future.set_running_or_notify_cancel()

    @property
    def is_idle(self) -> bool:
        """In a forked child the futures are the parent's."""
        return not (self._pending or self._is_settling) or self._pid != os.getpid()

    def close(self) -> None:
        """No more futures will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def join(self) -> None:
        """Wait for every future and its callbacks. A callback cannot wait for itself, and returns at once."""
        if not self.is_idle and threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: self.is_idle)

    # The thread

    def _serve(self) -> None:
        began = time.monotonic()
        while self._wait_for_futures():
            try:
                self._caller.context.copy().run(self._follow, began)
            except BaseException as error:  # such as an interrupted run; no future may be left waiting
                for future in self.take(list(self._pending)):
                    _fail(future, error)

    def _wait_for_futures(self) -> bool:
        with self._changed:
            self._is_settling = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._pending or self._is_closed, LINGER)
            self._is_settling = bool(self._pending)
            if not self._pending:
                self._thread = None
            return self._is_settling

    def _follow(self, began: float) -> None:
        """The last futures are settled after the wait, so that the steps' output is shown before their cell ends."""
        handle = self.run.handle
        ended: list[Future[Any]] = []
        try:
            with Wait(handle, reference_of(handle), None, self._caller.is_watched) as wait:
                wait.began = began
                while self._pending:
                    self._settle(ended)
                    ended = []
                    events = wait.briefly_for_events(self._cursor)
                    self._cursor += len(events)
                    ended = self.take(list(ended_steps(events)))
        finally:
            self._settle(ended)

    def _settle(self, futures: Sequence[Future[Any]]) -> None:
        for some in pieces(futures):
            numbers = list(map(number_of, some))
            try:
                results = self._reader.steps.values(numbers)
                reader = self._reader.for_results(numbers, results)
            except Exception as error:
                for future in some:
                    _fail(future, error)
                continue
            for future, stored in zip(some, results, strict=True):
                if stored.state >= SUCCESS:
                    _settle_one(future, reader, stored)
                else:  # it was resumed since, and will end again
                    with self._changed:
                        self._pending[number_of(future)] = future


def _settle_one(future: Future[Any], reader: Reader, stored: Value) -> None:
    try:
        if stored.state != SUCCESS:
            _settle_unsuccessful(future, reader)
            return
        value = reader.value(number_of(future), stored)
    except Exception as error:
        _fail(future, error)
    else:
        if future.set_running_or_notify_cancel():
            future.set_result(value)


def _settle_unsuccessful(future: Future[Any], reader: Reader) -> None:
    record = reader.record(number_of(future))
    if reader.origin(record).state == REVOKED:
        mark_cancelled(future)
        future.set_running_or_notify_cancel()
    else:
        _fail(future, reader.exception(record))


def _fail(future: Future[Any], error: BaseException) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error)


@atexit.register
def _at_exit() -> None:
    """A script waits for its futures and their callbacks. A kernel does not, nor does a script that was interrupted."""
    if not current.is_interactive() and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for follower in list(_followers):
            follower.join()
