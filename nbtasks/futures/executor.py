"""A `concurrent.futures.Executor` on an app's workers."""

import concurrent.futures
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from nbtasks.canvas import Signature
from nbtasks.core.quantities import Duration
from nbtasks.engine import EngineApp
from nbtasks.futures.functions import name_of, task_for
from nbtasks.futures.future import Future
from nbtasks.futures.submitting import Submitter, given_options, withdraw
from nbtasks.runs.extending import MOST_AT_ONCE
from nbtasks.tasks.task import Task

P = ParamSpec("P")
R = TypeVar("R")


class Executor(concurrent.futures.Executor):
    """Runs functions on an app's workers, as the members of one run. `app.executor()` makes one.

    Args:
        app: The app whose workers it uses.
        queue: The queue of its calls.
        priority: Their priority.
        time_limit: How long each may run: seconds, or such as "5min".

    Example:
        >>> with app.executor() as pool:
        ...     list(pool.map(abs, [-1, -2]))
        [1, 2]
    """

    def __init__(
        self,
        app: EngineApp,
        *,
        queue: str | None = None,
        priority: int | None = None,
        time_limit: Duration | None = None,
    ) -> None:
        self._options = given_options(queue=queue, priority=priority, time_limit=time_limit)
        self._submitter = Submitter(app, "executor")
        self._latest: tuple[Callable[..., Any], Task[Any, Any]] | None = None  # a task remembers its pickle

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Send a call, with the function's globals and the arguments as they are now. Raises if they cannot be sent.

        Args:
            fn: Any callable. A task keeps its options, such as its retries and its cache.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Example:
            >>> with app.executor() as pool:
            ...     pool.submit(int, "ff", base=16).result()
            255
        """
        [future] = self._send(fn, [args], kwargs)
        return future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Send a call for each item, and yield the results in order. Closing the iterator cancels what has not started.

        Args:
            fn: Any callable.
            *iterables: One for each of its arguments.
            timeout: Seconds from this call until `TimeoutError`. None is no limit.
            chunksize: Ignored, since workers take tiny calls in batches by themselves.
            buffersize: The most calls whose results have not been yielded. With None, all are sent now.

        Example:
            >>> with app.executor() as pool:
            ...     list(pool.map(pow, [2, 3], [2, 2]))
            [4, 9]
        """
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or at least 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = zip(*iterables, strict=False)
        futures: deque[Future[R]] = deque()

        def send(count: int | None) -> None:
            some = itertools.islice(calls, count)
            while piece := list(itertools.islice(some, MOST_AT_ONCE)):
                futures.extend(self._send(fn, piece, {}))

        def results() -> Iterator[R]:
            try:
                while futures:
                    futures[0].exception(None if deadline is None else deadline - time.monotonic())
                    if buffersize:
                        send(1)
                    yield futures.popleft().result()
            finally:
                withdraw(futures)

        try:
            send(buffersize)
        except BaseException:
            withdraw(futures)
            raise
        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. The app's workers stay.

        Args:
            wait: Whether to return only when every future is done.
            cancel_futures: Whether to cancel the calls that have not started.

        Example:
            >>> pool = app.executor()
            >>> future = pool.submit(abs, -1)
            >>> pool.shutdown()
            >>> future.done()
            True
        """
        self._submitter.close()
        if cancel_futures:
            self._submitter.withdraw_all()
        if wait:
            self._submitter.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        """An interrupt stops the calls, as it does a process pool's."""
        is_interrupted = isinstance(error, KeyboardInterrupt)
        try:
            self.shutdown(wait=not is_interrupted)
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            if is_interrupted:
                self._submitter.kill_all()
        return False

    def __repr__(self) -> str:
        state = ", shut down" if self._submitter.is_closed else ""
        return f"<Executor of {self._submitter.app.main or '__main__'}{state}>"

    def _send(
        self, function: Callable[..., R], calls: list[tuple[Any, ...]], kwargs: dict[str, Any]
    ) -> list[Future[R]]:
        task, app = self._task_for(function), self._submitter.app
        signatures = [Signature(task, args, kwargs, self._options, app=app) for args in calls]
        return self._submitter.submit(name_of(function), signatures)

    def _task_for(self, function: Callable[..., Any]) -> Task[Any, Any]:
        if isinstance(function, Task):
            return function
        if not callable(function):
            raise TypeError(
                f"An executor takes a function and its arguments, as in submit(f, 1), not {function!r:.60}."
            )
        latest = self._latest
        if latest is None or latest[0] is not function:
            latest = self._latest = function, task_for(self._submitter.app, function, "executor", name_of(function))
        return latest[1]
