"""Waiting on a run: the deadline, a sender that has died, a store that is away, and what a person sees meanwhile."""

import contextlib
import logging
import math
import sys
import threading
import time
from typing import Any, Final, Self

from nbtasks.core import current, quantities
from nbtasks.core.plan import SUCCESS
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.exceptions import RunInterruptedError, StoreUnavailableError, TimeoutError
from nbtasks.results.reference import StepReference
from nbtasks.store.records import Event, Value, served_queues

GLANCE: Final = 0.1  # seconds between looks at output and progress
CHECK: Final = 1.0  # and at whether anyone is left to do the work


def seconds_to_wait(timeout: Duration | None) -> float:
    if timeout is None or timeout == math.inf:
        return math.inf
    seconds: float = checked("timeout", timeout, quantities.offset, "Argument")
    return seconds


class Wait:
    def __init__(self, handle: object, reference: StepReference, timeout: Duration | None) -> None:
        self.handle = handle
        self.id = reference.id
        self.connection, self.run, self.number = reference.place
        self.timeout = seconds_to_wait(timeout)
        self.began = time.monotonic()
        self.deadline = self.began + self.timeout
        self._next_check = 0.0
        self._watcher: Any = None
        self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._watcher:
            self._watcher.close()

    def extend(self, seconds: float) -> None:
        self.deadline += seconds

    def _slice(self) -> float:
        return max(min(GLANCE if self._watcher is not False else CHECK, self.deadline - time.monotonic()), 0)

    def _look(self, seconds: float) -> tuple[Value | None, bool]:
        try:
            stored, noisy = self.connection.store.wait(self.run, self.number, seconds)
        except StoreUnavailableError as error:
            self._ride_out(error)
            return None, False
        return stored if stored.state >= SUCCESS else None, noisy

    def _ride_out(self, outage: StoreUnavailableError) -> None:
        if time.monotonic() >= self.deadline:
            raise outage
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("nbtasks").warning("%s Waiting for it.", outage)

    def until_ended(self) -> Value:
        __tracebackhide__ = True
        while True:
            stored, noisy = self._look(self._slice())
            if self._after_look(stored, noisy) and stored:
                return stored

    async def until_ended_later(self) -> Value:
        """Short looks with pauses between them, so that any number of waits share the loop's few threads."""
        import asyncio

        pause = 0.001
        while True:
            stored, noisy = await asyncio.to_thread(self._look, 0)
            if self._after_look(stored, noisy) and stored:
                return stored
            await asyncio.sleep(pause := min(pause * 1.5, GLANCE))

    def _after_look(self, stored: Value | None, noisy: bool) -> bool:
        __tracebackhide__ = True
        if noisy or (stored is None and time.monotonic() - self.began >= GLANCE):
            self._show()
        if stored is None:
            self._check()
        return stored is not None

    def for_events(self, cursor: int) -> list[Event]:
        while True:
            try:
                if events := self.connection.store.events(self.run, cursor):
                    self._show()
                    return events
                self._check()
                self.connection.store.wait_for_events(self.run, cursor, self._slice())
                self._show()
            except StoreUnavailableError as error:
                self._ride_out(error)

    def _show(self) -> None:
        if self._watcher is None:
            watched = current.is_interactive() or (sys.stderr and sys.stderr.isatty())
            mine = threading.current_thread() is threading.main_thread() and not current.in_executor
            self._watcher = current.display().waiting(self.handle, self.began) if watched and mine else False
        if self._watcher:
            self._watcher.tick()

    def _check(self) -> None:
        __tracebackhide__ = True
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + CHECK
            self.connection.pool.keep_running()
            if self._is_interrupted():
                raise RunInterruptedError(
                    f"Run {self.run} was interrupted: the process that sent it has ended, and its workers with it. "
                    "resume() goes on with it here."
                )
        if now >= self.deadline:
            raise TimeoutError(f"{self.id} has not finished after {self.timeout:g} s. {self._outlook()}")

    def _outlook(self) -> str:
        store = self.connection.store
        with contextlib.suppress(StoreUnavailableError, ValueError):
            waiting = store.queues().keys() if self.timeout and not self.connection.pool.owner else None
            if waiting and (unserved := waiting - served_queues(store.workers())):
                return f"The run goes on, but no worker serves the queue {min(unserved)!r}, where steps wait."
        return "The run goes on."

    def _is_interrupted(self) -> bool:
        try:
            run = self.connection.store.run(self.run)
            return bool(run and self.connection.is_interrupted(run) and not self._look(0)[0])
        except StoreUnavailableError:
            return False
