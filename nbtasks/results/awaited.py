"""Finding which of the steps that `as_completed` awaits in one run have ended, by following the run's log."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbtasks.core.plan import STAGED, SUCCESS
from nbtasks.results.connection import Connection
from nbtasks.results.group import GroupResult
from nbtasks.results.handle import AsyncResult, reference_of
from nbtasks.results.nodes import join_of
from nbtasks.results.waiting import ended_steps, has_resume
from nbtasks.store.pieces import PIECE, pieces
from nbtasks.store.records import Event, Run


class Ending(NamedTuple):
    time: float
    handle: AsyncResult[Any]


class AwaitedRun:
    """A read that fails can be repeated."""

    def __init__(self, connection: Connection, id: str) -> None:
        self.connection = connection
        self.id = id
        self.handles: OrderedDict[int, AsyncResult[Any]] = OrderedDict()  # by step, of those that have not ended
        self.cursor: int | None = None  # in its log; None before the first read

    @property
    def is_done(self) -> bool:
        return not self.handles

    def any_handle(self) -> AsyncResult[Any]:
        return next(iter(self.handles.values()))

    def read(self, stored: Run, ended: list[Ending]) -> None:
        """Move the handles that have ended to that list."""
        if self.cursor is None or len(self.handles) == 1:
            self._take(list(self.handles), ended)
            self.cursor = stored.events
            return
        for events in self._new_events():
            self._take(self._may_have_ended(events), ended)

    def _may_have_ended(self, events: list[Event]) -> Iterable[int]:
        return list(self.handles) if has_resume(events) else ended_steps(events)

    def _new_events(self) -> Iterator[list[Event]]:
        """The cursor passes each piece when the next is asked for."""
        while True:
            cursor = self.cursor or 0
            events = self.connection.store.events(self.id, cursor, PIECE)
            yield events
            self.cursor = cursor + len(events)
            if len(events) < PIECE:
                return

    def _take(self, numbers: Iterable[int], ended: list[Ending]) -> None:
        for some in pieces([number for number in dict.fromkeys(numbers) if number in self.handles]):
            records = self.connection.store.records(self.id, some)
            gone = self._taken_out([record.number for record in records if record.state == STAGED])
            for record in records:
                if record.state >= SUCCESS or record.number in gone:  # not so if it was resumed since
                    ended.append(Ending(record.ended, self.handles.pop(record.number)))

    def _taken_out(self, numbers: list[int]) -> set[int]:
        """These count as ended. Their handles say what became of them."""
        return self.connection.reader(self.id).steps.taken_out(numbers)


class AwaitedGroup(AwaitedRun):
    """A group's members, with those that are added before it ends. Its log is read from the start, to miss none."""

    def __init__(self, group: GroupResult) -> None:
        connection, run, self._join = reference_of(group).place
        super().__init__(connection, run)
        self._group = group
        self._seen: set[int] = set()
        self._has_ended = False
        self._add(group.results)

    @property
    def is_done(self) -> bool:
        return self._has_ended and not self.handles

    def any_handle(self) -> AsyncResult[Any]:
        return self._group

    def read(self, stored: Run, ended: list[Ending]) -> None:
        for events in self._new_events():
            added = self._group._members_added([event for event in events if event.step == self._join], self._seen)
            if added:
                self._add(self._group._handles(sorted(added)))
            self._take(self._may_have_ended(events), ended)
            if self._join in ended_steps(events) or (has_resume(events) and self._taken_out([self._join])):
                self._has_ended = True

    def _add(self, members: list[AsyncResult[Any]]) -> None:
        for member in members:
            number = reference_of(member).place.number
            self.handles[number] = member
            self._seen.add(number)


class AwaitedEach(AwaitedRun):
    """The members of an `each` over a step's list. One that ends without having made any is given itself."""

    def __init__(self, each: AsyncResult[Any]) -> None:
        connection, run, number = reference_of(each).place
        super().__init__(connection, run)
        self.handles[number] = self._each = each
        self._members: AwaitedGroup | None = None

    @property
    def is_done(self) -> bool:
        return self._members.is_done if self._members else not self.handles

    def any_handle(self) -> AsyncResult[Any]:
        return self._each

    def read(self, stored: Run, ended: list[Ending]) -> None:
        if self._members is None:
            record = reference_of(self._each).record
            join = join_of(reference_of(self._each).reader, record)
            if join is None:
                self.cursor = stored.events
                if record.state >= SUCCESS:
                    ended.append(Ending(record.ended, self.handles.pop(record.number)))
                return
            [group] = self._each._handles([join.number])
            assert isinstance(group, GroupResult)
            self._members = AwaitedGroup(group)
            self.handles = self._members.handles
        self._members.read(stored, ended)
        self.cursor = self._members.cursor
