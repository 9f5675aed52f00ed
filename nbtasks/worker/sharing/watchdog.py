"""Time limits and stops for steps that share a process. It has a thread, since the loop may be blocked.

A coroutine is cancelled, or interrupted by a signal if it blocks the loop. A thread is sent an exception. A step that
still goes on is abandoned, and its process ends once the others have. Where not even that can be done, since C code
holds the loop or the interpreter, the supervisor kills the process at the deadline that the journal gives.
"""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Final

from nbtasks.core.plan import AT_MOST_ONCE, FAILURE, QUEUED, REVOKED
from nbtasks.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded, WorkerLostError
from nbtasks.worker.journal import Deadline, SharingWriter, Ticket
from nbtasks.worker.sharing import slices
from nbtasks.worker.sharing.step import SharedStep, StepStopped, Verdict

LOOK_EVERY: Final = 0.02
# Seconds from the stop.
ABANDON_AFTER: Final = 1.0
KILL_AFTER: Final = 3.0


def soft_limit_message(step: SharedStep, seconds: float) -> str:
    return f"{step.attempt.claim.task} passed its soft_time_limit of {seconds:g} s."


class Watchdog:
    """`abandon` is called on the loop."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_loop: slices.Slices,
        journal: SharingWriter,
        abandon: Callable[[SharedStep], None],
    ) -> None:
        self._loop = loop
        self._slices = on_loop
        self._journal = journal
        self._abandon = abandon
        self._watched: dict[Ticket, SharedStep] = {}
        self._deadline: Deadline | None = None
        self._deadline_lock = threading.Lock()
        self._is_over = threading.Event()
        self._can_signal = hasattr(signal, "pthread_kill")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """In the main thread, which runs the loop."""
        with contextlib.ExitStack() as stack:
            if self._can_signal:
                stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, self._on_signal))
            thread = threading.Thread(target=self._watch, name="nbtasks-watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._is_over.set)
            yield

    def watch(self, step: SharedStep) -> None:
        """Its deadline is written now, since this thread may not get to run again."""
        self._watched[step.ticket] = step
        deadline = self._deadline_of(step)
        with self._deadline_lock:
            if deadline and (self._deadline is None or deadline < self._deadline):
                self._deadline = deadline
                self._journal.note_deadline(deadline)

    def forget(self, step: SharedStep) -> None:
        self._watched.pop(step.ticket, None)

    def terminate(self, steps: Collection[SharedStep]) -> None:
        for step in steps:
            self._stop(step, REVOKED, TaskRevokedError("The step was terminated. resume() runs it again."))

    def hand_back(self, steps: Collection[SharedStep]) -> None:
        for step in steps:
            claim = step.attempt.claim
            if claim.flags & AT_MOST_ONCE:
                said = f"{claim.task} was stopped with its sender. It has acks_late=False, so it is not started again."
                self._stop(step, FAILURE, WorkerLostError(said))
            else:
                self._stop(step, QUEUED, TaskRevokedError())

    def _stop(self, step: SharedStep, state: int, error: Exception) -> None:
        with step.lock:
            is_past_its_call = step.was_called and not step.in_call
            if step.verdict or is_past_its_call:
                return
            step.verdict = Verdict(state, error, self._slices.clock_of(step))
            self._watched[step.ticket] = step
            self._interrupt(step, StepStopped())

    def _interrupt(self, step: SharedStep, error: BaseException) -> None:
        with step.lock:
            if not step.in_call:
                return
            if step.thread is not None:
                step.raise_in_thread(type(error))
                return
            step.interruption = error
        self._loop.call_soon_threadsafe(self._cancel, step)

    def _cancel(self, step: SharedStep) -> None:
        if step.interruption and step.work:
            step.is_cancelled = True
            step.work.cancel()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        step = self._slices.running
        if not (step and step.in_call and frame) or frame.f_code.co_filename == slices.__file__:
            return
        if step.verdict:
            raise StepStopped
        error = step.take_interruption()
        if error:
            raise error

    def _watch(self) -> None:
        while not self._is_over.wait(LOOK_EVERY):
            for step in list(self._watched.values()):
                if step.has_ended:
                    self.forget(step)
                elif step.in_call:
                    self._look_at(step)
            with self._deadline_lock:
                deadlines = filter(None, map(self._deadline_of, list(self._watched.values())))
                self._deadline = min(deadlines, default=None)
                self._journal.note_deadline(self._deadline)
            self._journal.note_pulse()

    def _look_at(self, step: SharedStep) -> None:
        seconds = self._slices.clock_of(step)
        if step.verdict:
            if seconds > step.verdict.at + ABANDON_AFTER:
                self._loop.call_soon_threadsafe(self._abandon, step)
        elif step.hard_limit and seconds >= step.hard_limit:
            self._stop(step, FAILURE, TimeLimitExceeded(f"The step passed its time_limit of {step.hard_limit:g} s."))
        elif step.soft_limit and seconds >= step.soft_limit:
            limit, step.soft_limit = step.soft_limit, None
            self._interrupt(step, SoftTimeLimitExceeded(soft_limit_message(step, limit)))
        is_blocking = self._slices.running is step and self._slices.running_for()
        if is_blocking and self._can_signal and (step.interruption or step.verdict):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _deadline_of(self, step: SharedStep) -> Deadline | None:
        stop_at = step.verdict.at if step.verdict else step.hard_limit
        if stop_at is None or not step.in_call:
            return None
        left = stop_at + KILL_AFTER - self._slices.clock_of(step)
        return Deadline(time.monotonic() + left, step.mark, step.hard_limit or 0)
