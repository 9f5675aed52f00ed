"""When a graph's inputs may start: after whatever all the steps that take them have to wait for anyway.

So in `prepare.si() | flow` nothing of `flow` runs before `prepare`, and an errback's own inputs run only if it does.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbtasks.core.plan import ERRBACK, NO_STEP, Step


class Start(NamedTuple):
    after: int = NO_STEP
    delay: float = 0
    eta: float = 0


@dataclass(eq=False)
class Part:
    """Steps that were compiled together: the canvas that is sent, or an input that has no place in it."""

    start: Start = field(default_factory=Start)


class Use(NamedTuple):
    """A step of one part takes the value of a step of another."""

    user: Part
    start: Start  # of that step, within its part
    used: Part


class StartFinder:
    """`parts` has the part of each of `steps`, which are numbered from `first`, and `starts` its start within that.

    A step that `starts` lacks waits for no countdown, as an empty group does.
    `triggers` has, for each step that begins an errback, the step that succeeds if that errback is needed.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        parts: Sequence[Part],
        starts: Mapping[int, Start],
        triggers: Mapping[int, int],
        first: int,
    ) -> None:
        self._steps = steps
        self._parts = parts
        self._starts = starts
        self._triggers = triggers
        self._first = first

    def set_starts(self, uses: Sequence[Use]) -> None:
        """A part is seen to after all that use it. Where parts use each other, one of them has to go first."""
        root = self._parts[0]
        uses_by: dict[Part, list[Use]] = {}
        users: dict[Part, set[Part]] = {}  # of each part that has no start yet: its users that are not seen to
        for use in uses:
            if use.used is not root and use.used is not use.user:
                uses_by.setdefault(use.user, []).append(use)
                users.setdefault(use.used, set()).add(use.user)
        starts: dict[Part, list[Start]] = {}  # of each such part: those of its uses so far
        ready = [root]
        while ready or starts:
            part = ready.pop() if ready else next(iter(starts))
            if part is not root:
                part.start = self._earliest(_starts_leading_to(part, users, starts))
                del users[part], starts[part]
            open_uses = [use for use in uses_by.get(part, ()) if use.used in users]
            for use in open_uses:
                starts.setdefault(use.used, []).append(within(part, use.start))
            for used in dict.fromkeys(use.used for use in open_uses):
                users[used].remove(part)
                if not users[used]:
                    ready.append(used)

    def _earliest(self, starts: list[Start]) -> Start:
        after = self._common_predecessor({start.after for start in starts})
        if Start(after) in starts:  # nothing is earlier, so no chain has to be followed
            return Start(after)
        firsts = [start for start in starts if start.after == after]
        firsts += self._first_on_the_way({start.after for start in starts}, after)
        if any(start.after != after for start in firsts):
            return Start(after)
        return Start(after, min(start.delay for start in firsts), min(start.eta for start in firsts))

    def _first_on_the_way(self, numbers: set[int], common: int) -> Iterator[Start]:
        """The starts of the steps that lead from `common` to these, which may have a countdown."""
        seen = {common, NO_STEP}
        for number in numbers:
            while number not in seen:
                seen.add(number)
                before = self._before(number)
                if before in (common, NO_STEP):
                    yield self._start_of(number)
                number = before

    def _start_of(self, number: int) -> Start:
        if number not in self._starts:
            return Start(self._before(number))
        return within(self._parts[number - self._first], self._starts[number])

    def has_waited_for(self, number: int, start: Start) -> bool:
        """Whether a step, or one before it, had that start."""
        while number not in (start.after, NO_STEP):
            if self._start_of(number) == start:
                return True
            number = self._before(number)
        return False

    def _common_predecessor(self, numbers: set[int]) -> int:
        """The last step that each of these is or comes after. A step's predecessor has a lower number."""
        common, *others = sorted(numbers)
        passed: set[int] = set()  # these come after `common`
        for number in others:
            while number != common and number not in passed and common != NO_STEP:
                if number < common:
                    number, common = common, number
                passed.add(number)
                number = self._predecessor(number)
        return common

    def _before(self, number: int) -> int:
        """The last step that has to end, in any way, before this one can start."""
        source = self._steps[number - self._first].source
        return self._parts[number - self._first].start.after if source == NO_STEP else source

    def _predecessor(self, number: int) -> int:
        """The last step that has to succeed before this one can."""
        if number in self._triggers:
            return self._triggers[number]
        step = self._steps[number - self._first]
        if step.source == NO_STEP:
            return self._parts[number - self._first].start.after
        before = step.source
        while step.flags & ERRBACK and before >= step.floor:  # it follows the failure of one of these
            before = self._predecessor(before)
        return before


def _starts_leading_to(part: Part, users: Mapping[Part, set[Part]], starts: Mapping[Part, list[Start]]) -> list[Start]:
    """Its own so far, and those of the parts without a start that need it. None of those can start any earlier."""
    found, seen = [part], {part}
    for used in found:
        new = users.get(used, set()) - seen
        found += new
        seen |= new
    return [start for other in found for start in starts.get(other, ())]


def within(part: Part, start: Start) -> Start:
    """A step that follows no other of its part starts with the part."""
    if start.after != NO_STEP:
        return start
    return Start(part.start.after, part.start.delay + start.delay, max(part.start.eta, start.eta))
