"""When a graph's inputs may start: after whatever all the steps that take them have to wait for anyway.

So in `prepare.si() | flow` nothing of `flow` runs before `prepare`, and an errback's own inputs run only if it does.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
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
    """`parts` has the part of each of `steps`, which are numbered from `first`.

    `triggers` has, for each step that begins an errback, the step that succeeds if that errback is needed.
    """

    def __init__(self, steps: Sequence[Step], parts: Sequence[Part], triggers: Mapping[int, int], first: int) -> None:
        self._steps = steps
        self._parts = parts
        self._triggers = triggers
        self._first = first

    def set_starts(self, uses: Sequence[Use]) -> None:
        """A part is seen to after all that use it. Parts that use each other keep no start."""
        root = self._parts[0]
        uses_by: dict[Part, list[Use]] = {}
        starts: dict[Part, list[Start]] = {}
        left: Counter[Part] = Counter()
        for use in uses:
            if use.used is not root and use.used is not use.user:
                uses_by.setdefault(use.user, []).append(use)
                left[use.used] += 1
        ready = [root]
        for part in ready:
            for use in uses_by.get(part, ()):
                starts.setdefault(use.used, []).append(within(part, use.start))
                left[use.used] -= 1
                if not left[use.used]:
                    use.used.start = self._earliest(starts.pop(use.used))
                    ready.append(use.used)

    def _earliest(self, starts: list[Start]) -> Start:
        after = self._common_predecessor({start.after for start in starts})
        if any(start.after != after for start in starts):
            return Start(after)
        return Start(after, min(start.delay for start in starts), min(start.eta for start in starts))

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


def within(part: Part, start: Start) -> Start:
    """A step that follows no other of its part starts with the part."""
    if start.after != NO_STEP:
        return start
    return Start(part.start.after, part.start.delay + start.delay, max(part.start.eta, start.eta))
