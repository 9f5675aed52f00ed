"""One of the steps that share an executor."""

import asyncio
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbtasks.codec.notes import pack_output
from nbtasks.core.plan import SUCCESS
from nbtasks.store.records import OUTPUT, Outcome
from nbtasks.tasks.request import Attempt, Request
from nbtasks.worker.journal import Ticket
from nbtasks.worker.output import OwnOutput


class StepStopped(BaseException):
    """Raised inside a step that was terminated, or has passed its time limit. `except Exception` lets it through."""


class Verdict(NamedTuple):
    """How a stopped step ends, whatever its function makes of that."""

    state: int
    error: Exception
    at: float  # by the step's clock


class SharedStep:
    """Its own thread or the loop runs it, while the watchdog's thread and the session look at it."""

    def __init__(self, attempt: Attempt, output_limit: int, blocked_so_far: float) -> None:
        claim = attempt.claim
        self.attempt = attempt
        self.ticket = Ticket(claim.run, claim.number, claim.token)
        self.mark = self.ticket.mark
        self.outcome = Outcome(*self.ticket, SUCCESS, started=time.time())
        self.output = OwnOutput(output_limit)
        self.work: asyncio.Task[None] | None = None
        self.request: Request | None = None
        self.has_ended = False
        self.generators: dict[str, Any] = {}  # the states of seeded ones, while another step has the loop

        self.began = time.monotonic()
        self.not_blocked = blocked_so_far  # of the seconds for which the loop was blocked, those that count as its time
        self.soft_limit: float | None = None
        self.hard_limit: float | None = None
        self.verdict: Verdict | None = None
        self.interruption: BaseException | None = None  # waits to be raised inside its coroutine
        self.is_cancelled = False  # its task was cancelled, as the way to raise that

        self.lock = threading.RLock()
        self.in_call = False  # only then may it be interrupted: its function runs, and nothing of nbtasks'
        self.was_called = False
        self.thread: int | None = None
        self._was_interrupted = False

    def begin_call(self, blocked_so_far: float, soft: float | None, hard: float | None, thread: int | None) -> None:
        with self.lock:
            if self.verdict:
                raise StepStopped
            self.began, self.not_blocked = time.monotonic(), blocked_so_far
            self.soft_limit, self.hard_limit, self.thread = soft or None, hard or None, thread
            self.was_called = self.in_call = True

    def end_call(self) -> None:
        with self.lock:
            self.in_call, self.interruption = False, None
            if self._was_interrupted:
                self._set_async_exception(None)  # in case it has not arrived yet
                self._was_interrupted = False

    def raise_in_thread(self, kind: type[BaseException]) -> None:
        """It arrives with the thread's next line of Python. Hold the lock."""
        self._was_interrupted = True
        self._set_async_exception(ctypes.py_object(kind))

    def _set_async_exception(self, kind: Any) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread or 0), kind)

    def take_interruption(self) -> BaseException | None:
        """On the loop's thread."""
        error, self.interruption = self.interruption, None
        return error

    def take_notes(self, log: Callable[..., None] | None, is_last: bool = False) -> list[tuple[int, bytes]]:
        """What it has to report since the last call. `log` is given its claim and what it printed."""
        with self.lock:
            printed = self.output.finish() if is_last else self.output.so_far()
            notes = self.attempt.take_notes()
        if printed:
            with contextlib.suppress(Exception):  # its arguments are damaged, as its outcome says
                notes.append((OUTPUT, pack_output(printed, self.attempt.codec)))
            if log:
                log(self.attempt.claim, printed)
        return notes

    def add_note(self, kind: int, data: bytes, log: Callable[..., None] | None) -> None:
        """After all that it has printed so far."""
        with self.lock:
            self.attempt.notes[:0] = [*self.take_notes(log), (kind, data)]


current_step: ContextVar[SharedStep | None] = ContextVar("nbtasks_shared_step", default=None)
