"""`as_completed`: waiting for whichever of many handles ends next.

A wake-up does not say which run has news. So the oldest few, which are the likeliest, are looked at every time, and all
of them only for a small share of the time.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, TypeVar, overload

from nbtasks.core.calls import read_call
from nbtasks.core.quantities import Duration
from nbtasks.exceptions import StoreUnavailableError, TimeoutError, UnknownResultError
from nbtasks.results.awaited import AwaitedEach, AwaitedGroup, AwaitedRun, Ending
from nbtasks.results.connection import Connection
from nbtasks.results.group import GroupResult
from nbtasks.results.handle import AsyncResult, reference_of
from nbtasks.results.waiting import CHECK_EVERY, Wait, seconds_to_wait
from nbtasks.store.records import Run

R = TypeVar("R")
Handle = AsyncResult[Any]

OLDEST: Final = 32  # runs
BUSY_SHARE: Final = 0.1  # of the time, for looking at all runs while wake-ups come
IDLE_SHARE: Final = 0.005  # and while none does, in case one was lost
OTHER_STORES_EVERY: Final = 0.05  # seconds; a thread can sleep on only one store


@overload
def as_completed(handles: AsyncResult[list[Any]], timeout: Duration | None = None) -> Iterator[AsyncResult[Any]]: ...
@overload
def as_completed(handles: Iterable[AsyncResult[R]], timeout: Duration | None = None) -> Iterator[AsyncResult[R]]: ...
def as_completed(handles: Iterable[Handle] | Handle, timeout: Duration | None = None) -> Iterator[Handle]:
    """Yield each handle once, when it has ended in any way. Its `get()` then returns or raises at once.

    Args:
        handles: Handles of one run or of many, or the handle of a group or an `each` for its members.
        timeout: How long from this call until `TimeoutError`: seconds, or such as "5min". None is no limit.

    Example:
        >>> handles = [square.delay(n) for n in (2, 3)]
        >>> sorted((handle.args, handle.get()) for handle in as_completed(handles))
        [((2,), 4), ((3,), 9)]
    """
    completions = Completions(seconds_to_wait(timeout))
    if isinstance(handles, AsyncResult) and read_call(reference_of(handles).record.call).each:
        completions.add_members(AwaitedEach(handles))
    elif isinstance(handles, GroupResult):
        completions.add_members(AwaitedGroup(handles))
    elif isinstance(handles, Iterable):
        for handle in handles:
            completions.add(handle)
    else:
        raise TypeError(f"as_completed takes a list of handles or a group's handle, not {handles!r:.80}.")
    return completions.all()


class Completions:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._runs: OrderedDict[tuple[Connection, str], AwaitedRun] = OrderedDict()
        self._connections: set[Connection] = set()
        self._ended: list[Ending] = []  # not yet yielded
        self._wait: Wait | None = None  # on the oldest run
        self._may_have_news = True
        self._scanned_at = self._scan_seconds = 0.0

    def add(self, handle: Handle) -> None:
        if not isinstance(handle, AsyncResult):
            raise TypeError(
                f"as_completed takes the handles that delay() returns, not {handle!r:.80}. "
                "For an executor's futures, use concurrent.futures.as_completed."
            )
        handle._refuse_in_task()
        connection, run, number = reference_of(handle).place
        if (connection, run) not in self._runs:
            self._runs[connection, run] = AwaitedRun(connection, run)
            self._connections.add(connection)
        self._runs[connection, run].handles.setdefault(number, handle)

    def add_members(self, run: AwaitedRun) -> None:
        run.any_handle()._refuse_in_task()
        self._runs[run.connection, run.id] = run
        self._connections.add(run.connection)

    def all(self) -> Iterator[Handle]:
        __tracebackhide__ = True
        try:
            while self._runs:
                try:
                    self._look_or_sleep()
                except StoreUnavailableError as outage:
                    self._wait_on_oldest().wait_through(outage)
                if self._ended:
                    ended, self._ended = self._ended, []
                    yield from (ending.handle for ending in sorted(ended, key=lambda ending: ending.time))
                    self._may_have_news = True  # the caller's own waits may have used up a wake-up
        finally:
            self._end_wait()

    # Waiting

    def _look_or_sleep(self) -> None:
        __tracebackhide__ = True
        is_late = time.monotonic() >= self._deadline
        if is_late or len(self._runs) <= OLDEST or time.monotonic() >= self._next_scan():
            self._scan()
        else:
            self._look_at(list(itertools.islice(self._runs.values(), OLDEST)))
        if self._ended or not self._runs:
            return
        if is_late:
            count = sum(len(run.handles) for run in self._runs.values())
            what = "handle has" if count == 1 else "handles have"
            raise TimeoutError(f"{count:,} {what} not finished after {self._timeout:g} s. The work goes on.")
        seconds = min(self._next_scan(), self._deadline) - time.monotonic()
        if len(self._connections) > 1:
            seconds, self._may_have_news = min(seconds, OTHER_STORES_EVERY), True
        if self._wait_on_oldest().for_wake_up(max(seconds, 0)):
            self._may_have_news = True

    def _next_scan(self) -> float:
        if self._may_have_news:
            return self._scanned_at + self._scan_seconds / BUSY_SHARE
        return self._scanned_at + max(self._scan_seconds / IDLE_SHARE, CHECK_EVERY)

    def _wait_on_oldest(self) -> Wait:
        """It shows that run's view, and raises if the run was interrupted."""
        oldest = next(iter(self._runs.values()))
        if self._wait is None or self._wait.run != oldest.id:
            self._end_wait()
            handle = oldest.any_handle()
            self._wait = Wait(handle, reference_of(handle), None)
        return self._wait

    def _end_wait(self) -> None:
        if self._wait:
            self._wait.__exit__()
            self._wait = None

    # Looking

    def _scan(self) -> None:
        self._look_at(list(self._runs.values()))
        self._may_have_news, self._scanned_at = False, time.monotonic()

    def _look_at(self, runs: Sequence[AwaitedRun]) -> None:
        is_all = len(runs) == len(self._runs)
        seconds = 0.0
        for connection in self._connections:
            own = [run for run in runs if run.connection is connection]
            began = time.monotonic()
            stored = connection.store.runs_by_id([run.id for run in own])
            seconds += time.monotonic() - began
            changed = [(run, now) for run, now in zip(own, stored, strict=True) if not now or now.events != run.cursor]
            # Before reading, so that no event can come between the two.
            connection.store.listen([run.id for run, now in changed if now and now.open])
            for run, now in changed:
                self._read(run, now)
        if is_all:
            self._scan_seconds = seconds

    def _read(self, run: AwaitedRun, stored: Run | None) -> None:
        """A run that is gone counts as ended. Its handles say what became of it."""
        try:
            if stored:
                run.read(stored, self._ended)
        except UnknownResultError:
            stored = None
        if stored is None:
            self._ended += [Ending(0, handle) for handle in run.handles.values()]
        if stored is None or run.is_done:
            del self._runs[run.connection, run.id]
