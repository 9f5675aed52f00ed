"""Calling a task's function when it is a coroutine, has a soft time limit, or forks."""

import contextvars
import os
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

from nbtasks.exceptions import SoftTimeLimitExceeded

if TYPE_CHECKING:
    import asyncio


class Coroutines:
    """One event loop for all of a runner's steps, so that a `@resource` can hold an async connection."""

    def __init__(self) -> None:
        self._runner: Any = None

    def loop(self) -> "asyncio.AbstractEventLoop":
        import asyncio

        self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop: asyncio.AbstractEventLoop = self._runner.get_loop()
        return loop

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            loop = self.loop()
            work = loop.create_task(coroutine, context=contextvars.copy_context())
            try:
                return loop.run_until_complete(work)
            finally:
                if not work.done():  # a time limit broke in: it must not go on during a later step
                    work.cancel()
                    loop.run_until_complete(asyncio.wait([work]))
        with ThreadPoolExecutor(1) as thread:  # an eager run in a notebook, whose own loop is busy with the cell
            return thread.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def end_forked_child(error: BaseException | None) -> NoReturn:
    """A task forked, and its child has left the function. It ends as a program would: the step is its parent's."""
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit(error.code or 0)
        if error is not None:
            traceback.print_exception(error)
    finally:
        os._exit(error is not None)


def soft_limit(seconds: float, task: str, call: Callable[[], Any]) -> Any:
    """Raise SoftTimeLimitExceeded inside `call` when the time is up. That takes a signal, so the main thread."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        return call()
    running = True

    def interrupt(number: int, frame: Any) -> None:
        if running:
            raise SoftTimeLimitExceeded(f"{task} passed its soft_time_limit of {seconds:g} s.")

    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        return call()
    finally:
        running = False
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, before)
