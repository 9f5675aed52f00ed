"""What stands behind a handle: which step it means, and where that is stored."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from nbtasks.core import ids
from nbtasks.core.plan import FORGOTTEN, STAGED
from nbtasks.exceptions import NotSentError, UnknownResultError
from nbtasks.results.connection import Connection
from nbtasks.results.reader import Reader
from nbtasks.store.records import Record


class ResultEngine(Protocol):
    """What a handle needs of the layers above."""

    def connections(self) -> Iterator[Connection]:
        """Where a run of the app may be."""

    def where_else(self, id: str) -> str:
        """Which other store has an id, and how to open it. Empty if none has."""

    def resume(
        self, connection: Connection, run: str, stale: bool | None, allow_failures: bool, use_current_code: bool
    ) -> Connection:
        """Returns the connection that now serves the run."""

    def running_task(self) -> str | None:
        """The name of the task whose step this code runs in."""


class ResultApp(Protocol):
    @property
    def _engine(self) -> ResultEngine: ...


class Place(NamedTuple):
    connection: Connection
    run: str
    number: int


class StepReference:
    __slots__ = ("_place", "app", "applied", "dropped", "id", "nodes", "unsent")

    def __init__(self, id: str, app: ResultApp) -> None:
        self.id = id
        self.app = app
        self.unsent: str | None = None  # why the store does not have it, while it waits for a commit
        self.dropped = False  # by a rollback, so it never will
        self.applied = False  # it came from `apply()`, so it has ended and nobody can block on it
        self.nodes: dict[str, int] | None = None  # the run's steps by their nodes' keys, once one is asked for
        self._place: Place | None = None

    @property
    def place(self) -> Place:
        """Where it is stored. Raises if it is not."""
        if self.unsent:
            raise NotSentError(self.unsent)
        place = self._place or self._locate()
        if place is None:
            elsewhere = self.app._engine.where_else(self.id)
            reason = f". {elsewhere}" if elsewhere else ": it was never sent there, or it has expired."
            raise UnknownResultError(f"The store has nothing with the id {self.id!r}{reason}")
        return place

    @place.setter
    def place(self, place: Place) -> None:
        self._place = place

    def _locate(self) -> Place | None:
        for connection in self.app._engine.connections():
            step = connection.store.locate(self.id) or ids.split(self.id)
            run = connection.store.run(step[0] if step else self.id)
            if run:
                self._place = Place(connection, run.id, step[1] if step else run.head)
                break
        return self._place

    def has_place(self) -> bool:
        """Cheaper than `place` where it has none, as that searches other stores for its error."""
        return not self.unsent and bool(self._place or self._locate())

    @property
    def reader(self) -> Reader:
        connection, run, _ = self.place
        return connection.reader(run)

    @property
    def record(self) -> Record:
        return self.reader.record(self.place.number)

    def known_record(self) -> Record | None:
        """None if the store does not have it, or it was forgotten, or a resume has taken it out."""
        if not self.has_place():
            return None
        try:
            record = self.record
            if record.state == STAGED and self.reader.steps.taken_out([record.number]):
                return None
        except (UnknownResultError, NotSentError):
            return None
        return None if record.flags & FORGOTTEN else record
