"""Any handles as one."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

from nbtasks.core.quantities import Duration
from nbtasks.exceptions import TimeoutError
from nbtasks.results.handle import AsyncResult
from nbtasks.results.waiting import seconds_to_wait

Handle = AsyncResult[Any]


class ResultSet:
    """Handles of any runs, to wait for or to revoke together. It is not stored, and has no id.

    Args:
        results: The handles, which it keeps as the list `results`.
        app: Not used, since each handle has its own.

    Example:
        >>> ResultSet([add.delay(1, 2), square.delay(3)]).get()
        [3, 9]
    """

    def __init__(self, results: Iterable[Handle] = (), app: Any = None) -> None:
        self.results = list(map(_checked, results))

    def add(self, result: Handle) -> None:
        """Add a handle, unless it is there.

        Args:
            result: The handle.

        Example:
            >>> ResultSet().add(add.delay(1, 2))
        """
        if _checked(result) not in self.results:
            self.results.append(result)

    def update(self, results: Iterable[Handle]) -> None:
        """Add those of these handles that are not there.

        Args:
            results: The handles.

        Example:
            >>> ResultSet().update(square.each([1, 2]).delay())
        """
        known = set(self.results)
        self.results += [result for result in dict.fromkeys(map(_checked, results)) if result not in known]

    def remove(self, result: Handle | str) -> None:
        """Take a handle out. Raises `KeyError` if it is not there.

        Args:
            result: The handle, or its id.

        Example:
            >>> run = add.delay(1, 2)
            >>> ResultSet([run]).remove(run.id)
        """
        for index, handle in enumerate(self.results):
            if handle == result:
                del self.results[index]
                return
        raise KeyError(str(result))

    def discard(self, result: Handle | str) -> None:
        """Take a handle out, if it is there.

        Args:
            result: The handle, or its id.

        Example:
            >>> ResultSet().discard("absent")
        """
        if result in self.results:
            self.remove(result)

    def clear(self) -> None:
        """Take all handles out. Their runs go on.

        Example:
            >>> ResultSet([add.delay(1, 2)]).clear()
        """
        self.results.clear()

    def get(
        self,
        timeout: Duration | None = None,
        propagate: bool = True,
        interval: Any = None,
        callback: Callable[[str, Any], object] | None = None,
        *,
        disable_sync_subtasks: bool = True,
    ) -> list[Any]:
        """Wait for each in turn, and return their values in that order.

        Args:
            timeout: How long to wait in all. None is no limit.
            propagate: Whether the first failure in the list is raised. With False it is given as the value.
            interval: Not used, since nothing polls.
            callback: Is called with each id and value, which is then left out of the list.
            disable_sync_subtasks: With False, a task may wait too, at the risk of a deadlock.

        Example:
            >>> ResultSet([add.delay(1, 2), fail.delay()]).get(propagate=False)
            [3, ValueError('it failed')]
        """
        __tracebackhide__ = True
        seconds = seconds_to_wait(timeout)
        deadline = time.monotonic() + seconds
        values = []
        for handle in self.results:
            left = None if seconds == math.inf else max(deadline - time.monotonic(), 0)
            try:
                value = handle.get(left, propagate, disable_sync_subtasks=disable_sync_subtasks)
            except TimeoutError:
                if handle.failed():  # the task's own
                    raise
                raise TimeoutError(f"{handle!r} has not finished after {seconds:g} s. The work goes on.") from None
            if callback:
                callback(handle.id, value)
            else:
                values.append(value)
        return values

    join = join_native = get

    def ready(self) -> bool:
        """Whether all have ended.

        Example:
            >>> ResultSet([add.s(1, 2).apply()]).ready()
            True
        """
        return all(handle.ready() for handle in self.results)

    def waiting(self) -> bool:
        """Whether any has not ended.

        Example:
            >>> ResultSet([add.s(1, 2).apply()]).waiting()
            False
        """
        return not self.ready()

    def successful(self) -> bool:
        """Whether all have succeeded.

        Example:
            >>> ResultSet([add.s(1, 2).apply()]).successful()
            True
        """
        return self.completed_count() == len(self.results)

    def completed_count(self) -> int:
        """How many have succeeded.

        Example:
            >>> ResultSet([add.s(1, 2).apply(), fail.apply()]).completed_count()
            1
        """
        return sum(handle.successful() for handle in self.results)

    def failed(self) -> bool:
        """Whether any has failed.

        Example:
            >>> ResultSet([add.s(1, 2).apply(), fail.apply()]).failed()
            True
        """
        return any(handle.failed() for handle in self.results)

    def revoke(self, *, terminate: bool = False, signal: Any = None) -> None:
        """Stop each, as its own `revoke` does.

        Args:
            terminate: Also stop the steps that are running.
            signal: As for one handle.

        Example:
            >>> ResultSet([add.apply_async((1, 2), countdown=60)]).revoke()
        """
        for handle in self.results:
            handle.revoke(terminate=terminate, signal=signal)

    def forget(self) -> None:
        """Delete each from the store, as its own `forget` does.

        Example:
            >>> ResultSet([add.s(1, 2).apply()]).forget()
        """
        for handle in self.results:
            handle.forget()

    @overload
    def __getitem__(self, index: int) -> Handle: ...
    @overload
    def __getitem__(self, index: slice) -> list[Handle]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self.results[index]

    def __iter__(self) -> Iterator[Handle]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResultSet) and self.results == other.results

    def __repr__(self) -> str:
        return f"<ResultSet of {len(self.results):,}>"


def _checked(result: Handle) -> Handle:
    if not isinstance(result, AsyncResult):
        raise TypeError(
            f"A ResultSet holds the handles that delay() returns, not {result!r:.80}. For an id, use AsyncResult(id)."
        )
    return result
