"""Reading runs, and waiting for them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from nbtasks.store.records import Event, Ready, Record, Run, RunPage, Shape, Value


class Reading(ABC):
    """What handles and views ask. However much it is asked for, a read takes a few round trips to a server."""

    @abstractmethod
    def run(self, run: str) -> Run | None: ...

    @abstractmethod
    def runs_by_id(self, ids: Sequence[str]) -> list[Run | None]:
        """In the order asked for, with None for one that is not there."""

    @abstractmethod
    def runs(self, limit: int, *, owner: str | None = None) -> list[Run]:
        """The newest runs, newest first. With `owner`, only its runs that have open steps."""

    @abstractmethod
    def older_runs(self, cursor: float, limit: int) -> RunPage:
        """About `limit` more of all the runs. The first cursor is infinity.

        Runs that come or go meanwhile make it skip or repeat no other.
        """

    @abstractmethod
    def named_run(self, its_name: str) -> Run | None:
        """The newest of the runs that were sent with this name and `is_named`."""

    @abstractmethod
    def footprints(self, ids: Sequence[str]) -> dict[str, int]:
        """About how many bytes each of these runs takes, its blobs included. One that is not there is left out."""

    @abstractmethod
    def locate(self, fixed_id: str) -> tuple[str, int] | None:
        """The run and the number of the step that has this fixed id."""

    @abstractmethod
    def records(self, run: str, numbers: Sequence[int]) -> list[Record]:
        """In the order asked for. Raises `UnknownResultError` if one is not there."""

    @abstractmethod
    def records_at(self, places: Sequence[tuple[str, int]]) -> list[Record | None]:
        """Steps of any runs, by run and number, in the order asked for, with None for one that is not there."""

    @abstractmethod
    def values(self, run: str, numbers: Sequence[int]) -> list[Value]:
        """As `records`, but cheaper."""

    @abstractmethod
    def shapes(self, run: str, first: int, stop: int) -> dict[int, Shape]:
        """The steps written under numbers in `range(first, stop)`."""

    @abstractmethod
    def successors(self, run: str) -> Iterator[tuple[int, list[int]]]:
        """Every written step's number with its `next`, in order."""

    @abstractmethod
    def blob(self, digest: str) -> Any:
        """A blob as a bytes-like object whose changes nobody else sees, or `KeyError`."""

    @abstractmethod
    def blobs(self, digests: Sequence[str]) -> dict[str, Any]:
        """The first blob, and as many of the next as are worth fetching with it: up to about 64 MB in all.

        One that is not there is left out. So the first is in the result unless the store does not have it.
        """

    @abstractmethod
    def events(self, run: str, cursor: int, limit: int = 1000) -> list[Event]:
        """The log from position `cursor` on. A plan's first states are in its steps, not always in the log."""

    @abstractmethod
    def notes(self, run: str, numbers: Sequence[int]) -> list[Event]:
        """The events that name any of these steps, in the log's order. Its cost does not grow with the run."""

    @abstractmethod
    def wait(self, run: str, number: int, timeout: float) -> tuple[Value, bool]:
        """Block until the step has ended, or for `timeout` seconds. Raises `UnknownResultError`.

        Returns the step, and whether the run has any OUTPUT or DISPLAY events.
        """

    @abstractmethod
    def wait_for_events(self, run: str, cursor: int, timeout: float) -> None:
        """Block until the log has more than `cursor` events, or for `timeout` seconds."""

    @abstractmethod
    def listen(self, runs: Sequence[str]) -> None:
        """Have this thread woken once for each of these runs, at its next event. One that is not there is ignored."""

    @abstractmethod
    def sleep(self, timeout: float) -> None:
        """Block until this thread is woken, or for `timeout` seconds, which is at most one.

        A wake-up may be spurious or lost, and any other wait of this thread may use it up.
        """

    @abstractmethod
    def queues(self, owner: str = "") -> dict[str, int]:
        """How many steps of this owner's runs are QUEUED in each queue that has any."""

    @abstractmethod
    def ready(self) -> Ready:
        """Of the runs that have no owner. Its cost does not grow with the length of the queues."""

    @abstractmethod
    def scheduled(self, limit: int) -> list[tuple[str, int]]:
        """The DELAYED steps that are due first, as run and number."""
