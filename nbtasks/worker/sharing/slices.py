"""Whose code the event loop is running. A *slice* is a coroutine's run from one `await` to the next."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Final

from nbtasks.worker.journal import SharingWriter
from nbtasks.worker.sharing.generators import GeneratorSwitcher
from nbtasks.worker.sharing.step import SharedStep, current_step

BLOCKING: Final = 0.02  # seconds; a longer slice is not counted against the time limits of the steps that it held up


class Slices:
    """Every task that a step makes runs through `run`."""

    def __init__(self, journal: SharingWriter, generators: GeneratorSwitcher) -> None:
        self.running: SharedStep | None = None
        self.since = 0.0
        self.blocked = 0.0  # seconds, in all
        self._is_held = False
        self._journal = journal
        self._generators = generators

    def make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        """The loop's task factory."""
        context = options.get("context")
        step = current_step.get() if context is None else context.get(current_step)
        if step and asyncio.iscoroutine(coroutine):
            coroutine = _Sliced(coroutine, step, self)
        return asyncio.Task(coroutine, loop=loop, **options)

    def run(self, step: SharedStep, resume: Callable[[Any], Any], given: Any) -> Any:
        if self.running or step.has_ended:  # an eager task inside another's slice, or one that outlives its step
            return resume(given)
        if step.thread is None:
            self._generators.give_to(step)
        self._journal.note_on_loop(step.mark)
        self.since, self.running = time.monotonic(), step
        try:
            return resume(given)
        finally:
            self._count(step)
            self.running = None
            self._journal.note_on_loop(0)

    def begin_anew(self, step: SharedStep) -> None:
        """As the running step's function is called: its loading is not its time, and may have drawn numbers."""
        self._count(step)
        self._generators.start_over(step)

    def _count(self, step: SharedStep) -> None:
        now = time.monotonic()
        seconds, self.since = now - self.since, now
        if seconds > BLOCKING:
            self.blocked += seconds
            step.not_blocked += seconds

    @contextlib.contextmanager
    def holding_loop(self) -> Iterator[None]:
        """For the executor's own work on the loop, which is no step's time either."""
        self.since, self._is_held = time.monotonic(), True
        try:
            yield
        finally:
            self.blocked += self.running_for()
            self._is_held = False

    def blocked_so_far(self) -> float:
        """With the running slice."""
        return self.blocked + self.running_for()

    def running_for(self) -> float:
        """The length of the running slice, if that blocks the loop."""
        seconds = time.monotonic() - self.since
        return seconds if (self.running or self._is_held) and seconds > BLOCKING else 0

    def clock_of(self, step: SharedStep) -> float:
        """Seconds since its call began, without those in which another step blocked the loop."""
        blocked = self.blocked if self.running is step else self.blocked_so_far()
        return time.monotonic() - step.began - (blocked - step.not_blocked)


class _Sliced(Coroutine[Any, Any, Any]):
    """Stands in for a coroutine, also to libraries that inspect a task's."""

    __slots__ = ("_coroutine", "_slices", "_step")

    def __init__(self, coroutine: Any, step: SharedStep, slices: Slices) -> None:
        self._coroutine = coroutine
        self._step = step
        self._slices = slices

    def send(self, value: Any) -> Any:
        return self._slices.run(self._step, self._coroutine.send, value)

    def throw(self, error: Any, *details: Any) -> Any:
        step = self._step
        if step.is_cancelled and step.work is asyncio.current_task() and isinstance(error, asyncio.CancelledError):
            error = self._in_place_of(error)
        return self._slices.run(step, self._coroutine.throw, error)

    def _in_place_of(self, cancellation: BaseException) -> BaseException:
        """A stop stays a cancellation, which is what libraries clean up after. A soft limit has its own exception."""
        step = self._step
        step.is_cancelled = False
        error = step.take_interruption()
        if step.work and isinstance(error, Exception):
            step.work.uncancel()
            return error
        return cancellation

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        waiting: Generator[Any, None, Any] = self._coroutine.__await__()
        return waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)
