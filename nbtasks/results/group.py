"""A handle on a group."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, overload

from nbtasks.core import current, plan
from nbtasks.core.plan import SUCCESS
from nbtasks.core.quantities import Duration
from nbtasks.results.handle import AsyncResult, handle_by_id
from nbtasks.results.nodes import join_of, members_of
from nbtasks.results.reference import ResultApp
from nbtasks.results.stored_steps import growth_of
from nbtasks.results.waiting import Wait, ended_steps, has_resume, refuse_if_taken_out
from nbtasks.store.records import GROWN, Event, Record


class GroupResult(AsyncResult[list[Any]]):
    """A handle on a group. Its value is the list of its members' values, and indexing gives their handles.

    A pruned member is left out of the value, and keeps its place among the handles. An `each` over a step's list
    has members only once that list is there. Until then `len()`, indexing and `results` raise `LookupError`.

    Args:
        id: The group's id.
        app: The app whose store has it. By default the current app.

    Example:
        >>> run = square.each([1, 2, 3]).delay()
        >>> run.get(), run[2].get()
        ([1, 4, 9], 9)
    """

    @property
    def results(self) -> list[AsyncResult[Any]]:
        """The members' handles, in declared order.

        Example:
            >>> [member.get() for member in square.each([2, 3]).delay().results]
            [4, 9]
        """
        return self._handles(self._members())

    @property
    def children(self) -> list[AsyncResult[Any]]:
        """The handles of the members that it has so far.

        Example:
            >>> len(square.each([2, 3]).delay().children)
            2
        """
        return self._handles(self._members_so_far())

    def _members(self) -> Sequence[int]:
        return members_of(self._reference.reader, self._reference.record)

    def _members_so_far(self) -> Sequence[int]:
        reader = self._reference.reader
        join = join_of(reader, self._reference.record)
        return reader.members(join) if join else []

    def _member_states(self) -> list[int]:
        return [stored.state for stored in self._reference.reader.steps.values(self._members_so_far())]

    def completed_count(self) -> int:
        """How many members have succeeded.

        Example:
            >>> run = square.each([2, 3]).delay()
            >>> run.get()
            [4, 9]
            >>> run.completed_count()
            2
        """
        return self._member_states().count(SUCCESS)

    def waiting(self) -> bool:
        """Whether it has not ended yet.

        Example:
            >>> run = square.each([2, 3]).delay()
            >>> run.get()
            [4, 9]
            >>> run.waiting()
            False
        """
        return not self.ready()

    def failed(self) -> bool:
        """Whether any member has failed, even while others still run.

        Example:
            >>> run = square.each([2, 3]).delay()
            >>> run.get()
            [4, 9]
            >>> run.failed()
            False
        """
        return super().failed() or not {plan.FAILURE, plan.SKIPPED}.isdisjoint(self._member_states())

    join = join_native = AsyncResult.get

    def iterate(self, timeout: Duration | None = None, propagate: bool = True) -> Iterator[Any]:
        """Yield the members' values in the order in which they finish. Pruned members are left out.

        An `each` whose list is never made counts as one member that has failed.

        Args:
            timeout: How long to wait in all, without the time between values. None is no limit.
            propagate: Whether a failure is raised, as the original exception. With False it is given as the value.

        Example:
            >>> sorted(square.each([1, 2, 3]).delay().iterate())
            [1, 4, 9]
        """
        __tracebackhide__ = True
        self._refuse_in_task()
        reader = self._reference.reader
        cursor = 0
        with Wait(self, self._reference, timeout) as wait:
            group = self._wait_for_members(wait)
            left = set(reader.members(group)) if group.flags & plan.JOIN else {group.number}
            seen = set(left)
            while left:
                events = wait.for_events(cursor)
                cursor += len(events)
                added = self._members_added([event for event in events if event.step == group.number], seen)
                left |= added
                seen |= added
                if has_resume(events):
                    refuse_if_taken_out(reader, group.number)
                    left -= reader.steps.taken_out(list(left))
                ended = list(dict.fromkeys(number for number in ended_steps(events) if number in left))
                results = reader.steps.values(ended)
                loaded = reader.for_results(ended, results)
                for number, stored in zip(ended, results, strict=True):
                    if stored.state == plan.PRUNED:
                        left.discard(number)
                    elif stored.state >= SUCCESS:  # not so if it was resumed since
                        left.discard(number)
                        value, error = self._outcome(loaded, number, stored, propagate)
                        if error is not None:
                            raise error
                        paused = time.monotonic()
                        yield value
                        wait.extend(time.monotonic() - paused)

    def _wait_for_members(self, wait: Wait) -> Record:
        """The join that has them, or else the step of an `each` that has ended without making any."""
        __tracebackhide__ = True
        reader = self._reference.reader
        cursor = 0
        while True:
            record = self._reference.record
            join = join_of(reader, record)
            if join or record.state >= SUCCESS:
                return join or record
            cursor += len(wait.for_events(cursor))

    def _members_added(self, notes: list[Event], seen: set[int]) -> set[int]:
        growths = [growth_of(note.step, note.data) for note in notes if note.kind == GROWN]
        new = [growth for growth in growths if growth.head not in seen]
        return {growth.head for growth in self._reference.reader.steps.in_the_run(new)}

    def save(self) -> "GroupResult":
        """Every group is stored from its send, so this only checks that it is there.

        Example:
            >>> run = square.each([2, 3]).delay()
            >>> run.get()
            [4, 9]
            >>> run.save() is run
            True
        """
        self._reference.reader.info()
        return self

    @classmethod
    def restore(cls, id: str, *, app: ResultApp | None = None) -> "GroupResult | None":
        """The handle of the group with this id, or None if the store has no such group.

        Args:
            id: The group's id.
            app: The app whose store has it. By default the current app.

        Example:
            >>> GroupResult.restore(square.each([2, 3]).delay().id).get()
            [4, 9]
        """
        found = handle_by_id(app or current.current_app(), id)
        return found if isinstance(found, GroupResult) else None

    @overload
    def __getitem__(self, index: slice) -> list[AsyncResult[Any]]: ...
    @overload
    def __getitem__(self, index: Any) -> AsyncResult[Any]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._handles(self._members()[index])
        return super().__getitem__(index)

    def __len__(self) -> int:
        return len(self._members())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[AsyncResult[Any]]:
        return iter(self.results)
