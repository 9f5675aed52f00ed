"""Which steps of a stored graph need which: the member that an input is for, and what goes when one is pruned."""

from collections.abc import Container, Iterator
from typing import Final

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_STEP, TO_PRUNE
from nbtasks.results.outline import Outline
from nbtasks.results.reader import Reader

ROLES: Final = ("link", "link_error")


def is_graph(outline: Outline) -> bool:
    return any('"inputs":' in step.call and read_call(step.call).inputs for step in outline.steps.values())


def predecessors(reader: Reader) -> dict[int, list[int]]:
    """Each step of a run, with those that the store has it wait for."""
    before: dict[int, list[int]] = {number: [] for number in reader.outline().steps}
    for number, successors in reader.store.successors(reader.run):
        if number in before:
            for successor in successors:
                before[successor].append(number)
    return before


class Dependencies:
    """Of a whole run, whose head is `head`. Linear in its steps and edges."""

    def __init__(self, outline: Outline, head: int) -> None:
        self._outline = outline
        self._head = head
        self._needs: dict[int, list[int]] = {}  # of each step: those that it cannot do without
        self._needed_by: dict[int, list[int]] = {}
        self._members: dict[int, list[int]] = {}  # of each join, which can do without them
        self._callbacks: dict[int, list[tuple[str, int]]] = {}  # "link" or "link_error", and the callback's head
        for number in outline.steps:
            self._add(number)
        # A join that nothing leads to is the compiler's own, and its members are a step's inputs.
        in_use = self._in_use((), ROLES)
        self._member_heads = {head for join in in_use for head in self._members.get(join, ())}

    def _add(self, number: int) -> None:
        step = self._outline.steps[number]
        call = read_call(step.call)
        needs = [step.source, *(call.inputs or ()), self._outline.replacements.get(number, NO_STEP)]
        self._needs[number] = [other for other in dict.fromkeys(needs) if other in self._outline.steps]
        for other in self._needs[number]:
            self._needed_by.setdefault(other, []).append(number)
        if call.side:
            role, trunk = call.side
            self._callbacks.setdefault(trunk, []).append((role, number))
        if step.flags & JOIN:
            self._members[number] = list(self._outline.members(number))

    def _dependents(self, number: int) -> Iterator[int]:
        """The step, and all that cannot run without it."""
        found, seen = [number], {number}
        for step in found:
            yield step
            following = [other for other in self._needed_by.get(step, ()) if other not in seen]
            seen.update(following)
            found += following

    def member_served_by(self, number: int) -> int | None:
        """The head of the one member that needs this step, apart from those that need that member too.

        None if there is no such one, or the run needs the step itself.
        """
        member = None
        lost_with_it: set[int] = set()
        for step in self._dependents(number):
            if step == self._head:
                return None
            if step in self._member_heads and step not in lost_with_it:
                if member is not None:
                    return None
                member, lost_with_it = step, set(self._dependents(step))
        return member

    def is_needed_by_the_run(self, number: int) -> bool:
        return self._head in self._dependents(number)

    def pruned_with(self, member: int) -> list[int]:
        """The steps that cannot run without this member, and those that only they and pruned ones have a use for."""
        gone = {number for number, step in self._outline.steps.items() if step.flags & TO_PRUNE}
        gone.update(self._dependents(member))
        # An errback is left alone: it will not be needed, unless it is already at work on a failure.
        return sorted(self._in_use((), ("link",)) - self._in_use(gone, ROLES))

    def _in_use(self, gone: Container[int], roles: Container[str]) -> set[int]:
        """What the run's head leads to, and the callbacks with these roles on that."""
        found: set[int] = set()
        pending = [self._head]
        while pending:
            number = pending.pop()
            if number in found or number in gone:
                continue
            found.add(number)
            pending += self._needs[number]
            pending += self._members.get(number, ())
            pending += self._outline.spliced.get(number, ())
            pending += [head for role, head in self._callbacks.get(number, ()) if role in roles]
        return found
