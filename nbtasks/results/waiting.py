"""Waiting on a run: the deadline, a sender that has died, a store that is away, and what a person sees meanwhile."""

import contextlib
import json
import logging
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Final, Self

from nbtasks.core import current, quantities
from nbtasks.core.diversion import advice_on_interruption
from nbtasks.core.plan import STAGED, SUCCESS
from nbtasks.core.quantities import Duration
from nbtasks.core.settings import checked
from nbtasks.exceptions import RunInterruptedError, StoreUnavailableError, TimeoutError, UnknownResultError
from nbtasks.results import doubt
from nbtasks.results.needs_waits import unmet_on_fleet
from nbtasks.results.reader import Reader
from nbtasks.results.reference import StepReference
from nbtasks.store.records import HELD, RESUMED, STATES, Event, Value, served_queues

REFRESH_EVERY: Final = 0.1  # seconds between looks at output and progress
CHECK_EVERY: Final = 1.0  # and at whether anyone is left to do the work


def seconds_to_wait(timeout: Duration | None) -> float:
    if timeout is None or timeout == math.inf:
        return math.inf
    seconds: float = checked("timeout", timeout, quantities.offset, "Argument")
    return seconds


def is_watched() -> bool:
    """Whether a person is looking at this thread's output."""
    if current.in_executor or threading.current_thread() is not threading.main_thread():
        return False
    return current.is_interactive() or bool(sys.stderr and sys.stderr.isatty())


def ended_steps(events: Iterable[Event]) -> Iterator[int]:
    for event in events:
        if event.kind == STATES:
            changes = json.loads(event.data)
            yield from (number for number, state in zip(changes[::2], changes[1::2], strict=True) if state >= SUCCESS)


def has_resume(events: Iterable[Event]) -> bool:
    """A resume may take steps out of the run, and those never end."""
    return any(event.kind == RESUMED for event in events)


def refuse_if_taken_out(reader: Reader, number: int) -> None:
    if reader.steps.taken_out([number]):
        raise UnknownResultError(
            f"{reader.describe(reader.record(number))} is no longer part of its run: resume() ran the step that made "
            "it again. Take the new members from the group's handle."
        )


class Wait:
    """A thread that waits for another passes `watched`: whether a person is looking at that one's output."""

    def __init__(
        self, handle: object, reference: StepReference, timeout: Duration | None, watched: bool = False
    ) -> None:
        self.handle = handle
        self.id = reference.id
        self.connection, self.run, self.number = reference.place
        self.timeout = seconds_to_wait(timeout)
        self.began = time.monotonic()
        self.deadline = self.began + self.timeout
        self._next_check = 0.0
        self._display: current.WaitDisplay | None = None
        self._may_be_watched = True
        self._is_watched_elsewhere = watched
        self._has_warned = False
        self._lost_workers = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._display:
            self._display.close()

    def extend(self, seconds: float) -> None:
        self.deadline += seconds

    def _slice(self) -> float:
        longest = REFRESH_EVERY if self._may_be_watched else CHECK_EVERY
        return max(min(longest, self.deadline - time.monotonic()), 0)

    def _look(self, seconds: float) -> tuple[Value | None, bool]:
        try:
            stored, has_output = self.connection.store.wait(self.run, self.number, seconds)
            if stored.state == STAGED:
                refuse_if_taken_out(self.connection.reader(self.run), self.number)
        except StoreUnavailableError as error:
            self.wait_through(error)
            return None, False
        if stored.state < SUCCESS:
            return None, has_output
        return stored, has_output

    def wait_through(self, outage: StoreUnavailableError) -> None:
        if time.monotonic() >= self.deadline:
            raise outage
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("nbtasks").warning("%s Waiting for it.", outage)

    def until_ended(self) -> Value:
        __tracebackhide__ = True
        while True:
            stored, has_output = self._look(self._slice())
            if self._after_look(stored, has_output) and stored:
                return stored

    async def until_ended_later(self) -> Value:
        """Short looks with pauses between them, so that any number of waits share the loop's few threads."""
        import asyncio

        pause = 0.001
        while True:
            stored, has_output = await asyncio.to_thread(self._look, 0)
            if self._after_look(stored, has_output) and stored:
                return stored
            pause = min(pause * 1.5, REFRESH_EVERY)
            await asyncio.sleep(pause)

    def _after_look(self, stored: Value | None, has_output: bool) -> bool:
        __tracebackhide__ = True
        if has_output or (stored is None and time.monotonic() - self.began >= REFRESH_EVERY):
            self._show()
        if stored is None:
            self._check()
        return stored is not None

    def for_events(self, cursor: int) -> list[Event]:
        while True:
            events = self.briefly_for_events(cursor)
            if events:
                return events

    def briefly_for_events(self, cursor: int) -> list[Event]:
        """The run's events from `cursor` on. With none yet, it waits a moment for one, and the caller asks again."""
        events = []
        try:
            events = self.connection.store.events(self.run, cursor)
            if not events:
                self._check()
                self.connection.store.wait_for_events(self.run, cursor, self._slice())
            self._show()
        except StoreUnavailableError as error:
            self.wait_through(error)
        return events

    def for_wake_up(self, seconds: float) -> bool:
        """Sleep for that long at most, and say whether a run that this thread listens to may have woken it."""
        __tracebackhide__ = True
        self._after_look(None, False)
        seconds, began = min(seconds, self._slice()), time.monotonic()
        self.connection.store.sleep(seconds)
        return time.monotonic() - began < seconds

    def _show(self) -> None:
        if self._display is None and self._may_be_watched:
            self._may_be_watched = self._is_watched_elsewhere or is_watched()
            if self._may_be_watched:
                self._display = current.display().waiting(self.handle, self.began)
        if self._display:
            self._display.tick()

    def _check(self) -> None:
        __tracebackhide__ = True
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + CHECK_EVERY
            self.connection.pool.keep_running()
            if self._is_interrupted():
                run = self.connection.reader(self.run).info()
                if run.status == HELD:
                    raise RunInterruptedError(f"Run {self.run} is in doubt. {doubt.ADVICE}")
                advice = advice_on_interruption(run.context)
                if advice:
                    raise RunInterruptedError(f"Run {self.run} was interrupted. {advice}")
                raise RunInterruptedError(
                    f"Run {self.run} was interrupted: the process that sent it has ended, and its workers with it. "
                    "resume() goes on with it here."
                )
            if now - self.began >= CHECK_EVERY:
                self._warn_of_lost_workers()
        if now >= self.deadline:
            raise TimeoutError(f"{self.id} has not finished after {self.timeout:g} s. {self._outlook()}")

    def _warn_of_lost_workers(self) -> None:
        """The wait goes on, since any worker that starts takes their steps back."""
        before, self._lost_workers = self._lost_workers, self._about_lost_workers()
        if self._lost_workers and self._lost_workers != before:
            logging.getLogger("nbtasks").warning("%s", self._lost_workers)

    def _about_lost_workers(self) -> str:
        try:
            holders = self.connection.lost_steps(self.run).values()
            if not holders or self.connection.store.workers():  # a live one is about to take them back
                return ""
        except StoreUnavailableError:
            return ""
        names = ", ".join(sorted({holder.rpartition("/")[0] for holder in holders}))
        return f"Worker {names} is lost, and the run waits for steps that it held. Start another with: nbtasks worker"

    def _outlook(self) -> str:
        store = self.connection.store
        lost_workers = self._about_lost_workers() if self.timeout else ""
        if lost_workers:
            return lost_workers
        if self.timeout and not self.connection.pool.owner:
            with contextlib.suppress(StoreUnavailableError, ValueError):
                queues, workers = store.queues(), store.workers()
                unserved = queues.keys() - served_queues(workers)
                if unserved:
                    return f"The run goes on, but no worker serves the queue {min(unserved)!r}, where steps wait."
                return f"The run goes on. {unmet_on_fleet(store, queues, workers)}".rstrip()
        return "The run goes on."

    def _is_interrupted(self) -> bool:
        try:
            run = self.connection.store.run(self.run)
            return bool(run and self.connection.is_interrupted(run) and not self._look(0)[0])
        except StoreUnavailableError:
            return False
