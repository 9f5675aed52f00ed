"""A `concurrent.futures.Future` for a step."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from nbtasks.core.ids import step_id
from nbtasks.results import AsyncResult, reference_of
from nbtasks.runs.extending import ExtensibleRun

R = TypeVar("R")


class Follower(Protocol):
    """What a future needs of the follower of its run."""

    run: ExtensibleRun

    def withdraw(self, futures: "Sequence[Future[Any]]") -> None: ...


class Future(concurrent.futures.Future[R]):
    """The result of one call that an executor was given.

    Example:
        >>> with app.executor() as pool:
        ...     future = pool.submit(pow, 2, 5)
        >>> future.result()
        32
    """

    def __init__(self, follower: Follower, number: int) -> None:
        super().__init__()
        self._follower = follower
        self._number = number

    @property
    def handle(self) -> AsyncResult[R]:
        """The handle of its step. In a notebook it shows the live view.

        Example:
            >>> with app.executor() as pool:
            ...     pool.submit(pow, 2, 5).handle.args
            (2, 5)
        """
        run = self._follower.run
        handle: AsyncResult[R] = AsyncResult(step_id(run.id, self._number, None), app=run.handle.app)
        reference_of(handle).place = reference_of(run.handle).place._replace(number=self._number)
        return handle

    def running(self) -> bool:
        """Whether a worker has the call now.

        Example:
            >>> with app.executor() as pool:
            ...     future = pool.submit(pow, 2, 5)
            >>> future.running()
            False
        """
        # Asked each time, since a worker may hand a step back, which can then be cancelled after all.
        return not self.done() and self.handle.state not in ("PENDING", "REVOKED")

    def cancel(self) -> bool:
        """Cancel the call unless it has started, and say whether it is cancelled. `handle.revoke` can kill it.

        Example:
            >>> with app.executor() as pool:
            ...     future = pool.submit(pow, 2, 5)
            >>> future.cancel()
            False
        """
        if not self.done():
            self._follower.withdraw([self])
        return self.cancelled()


def number_of(future: Future[Any]) -> int:
    return future._number


def follower_of(future: Future[Any]) -> Follower:
    return future._follower


def mark_cancelled(future: Future[Any]) -> None:
    """Once its step is revoked. Safe to repeat."""
    concurrent.futures.Future.cancel(future)
