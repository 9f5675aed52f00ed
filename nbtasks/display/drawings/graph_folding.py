"""Which steps of a graph are drawn as one box, and the arrows between the boxes. Linear in steps and edges."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Final, NamedTuple

from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK, JOIN, NO_STEP
from nbtasks.results.outline import Outline, entries

LONGEST: Final = 12  # boxes in a row, or side by side
MOST_ARROWS: Final = 64
WIDEST: Final = (6, 3, 1)  # calls of one task that are drawn side by side, from more detail to less
BANDS: Final = 6  # of mixed steps, in a graph with too many tasks


class Stack(NamedTuple):
    steps: list[int]
    is_of_one_kind: bool
    is_recurrent: bool  # some of them take the values of others
    on_error: bool
    role: str  # "link", "link_error" or "replacement" if they all begin one, and else "next"


class Quotient(NamedTuple):
    stacks: list[Stack]
    edges: list[tuple[int, int, str]]  # places in `stacks`, and a role or "back"
    extent: tuple[int, int]


class StepGraph:
    """A join is not drawn: its members' arrows go to whatever follows it."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._steps: Any = outline.steps
        self._roles: dict[int, str] = {}  # of the steps that begin a callback or a replacement
        self._before = {number: self._predecessors(number) for number in self._steps}
        self._add_branches()
        self._depths: dict[int, int] = {}  # each step comes after its predecessors here
        self._on_error: set[int] = set()
        self._measure()
        self._kinds = {number: self._kind(number) for number in self._depths if not self._is_join(number)}

    def _is_join(self, number: int) -> bool:
        return bool(self._steps[number].flags & JOIN)

    def _predecessors(self, number: int) -> list[int]:
        step = self._steps[number]
        call = read_call(step.call)
        if step.flags & JOIN:
            found = list(self._outline.members(number)) or [step.source, call.after]
        else:
            found = [step.source, *(call.inputs or [call.after])]
        return [self._last_replacement(it) for it in found if it != NO_STEP and it in self._steps]

    def _last_replacement(self, number: int) -> int:
        while number in self._outline.replacements:
            number = self._outline.replacements[number]
        return number

    def _add_branches(self) -> None:
        for sides in self._outline.sides().values():
            for role, side in sides:
                self._roles.update(dict.fromkeys(entries(side), role))
        for replaced, head in self._outline.replacements.items():
            for number in entries(self._outline.node(head)):
                self._roles[number] = "replacement"
                if not (self._is_join(number) and self._before[number]):
                    self._before[number].append(replaced)

    def _measure(self) -> None:
        waits = {number: len(before) for number, before in self._before.items()}
        following: dict[int, list[int]] = {}
        for number, before in self._before.items():
            for other in before:
                following.setdefault(other, []).append(number)
        ready = [number for number, count in waits.items() if not count]
        for number in ready:
            before = self._before[number]
            self._depths[number] = max((self._depths[it] for it in before), default=0) + (not self._is_join(number))
            if self._steps[number].flags & ERRBACK or not self._on_error.isdisjoint(before):
                self._on_error.add(number)
            for after in following.get(number, ()):
                waits[after] -= 1
                if not waits[after]:
                    ready.append(after)

    def _kind(self, number: int) -> Hashable:
        step = self._steps[number]
        call = read_call(step.call)
        return step.task, step.queue, call.over, call.each, call.shadow, number in self._on_error

    def fold(self, most_boxes: int) -> Quotient:
        """With as much detail as fits."""
        in_order = sorted(self._kinds, key=lambda number: (self._depths[number], number))
        for stack_of in self._groupings():
            stacks: dict[Hashable, list[int]] = {}
            for number in in_order:
                stacks.setdefault(stack_of(number), []).append(number)
            if len(stacks) <= most_boxes:
                quotient = self._quotient(list(stacks.values()))
                if max(quotient.extent) <= LONGEST and len(quotient.edges) <= MOST_ARROWS:
                    break
        return quotient

    def _groupings(self) -> Iterator[Callable[[int], Hashable]]:
        """Each says which box a step is in. The last always fits."""
        layers = {number: (kind, self._depths[number]) for number, kind in self._kinds.items()}
        widths = Counter(layers.values())

        def stacking_more_than(widest: int) -> Callable[[int], Hashable]:
            return lambda number: layers[number] if widths[layers[number]] > widest else number

        yield from map(stacking_more_than, WIDEST)
        yield self._kinds.__getitem__
        deepest = max(self._depths.values())
        yield lambda number: ((self._depths[number] - 1) * BANDS // deepest, number in self._on_error)
        yield lambda number: number in self._on_error

    def _quotient(self, stacks: list[list[int]]) -> Quotient:
        places = {number: place for place, steps in enumerate(stacks) for number in steps}
        tails: dict[int, set[int]] = {}  # of each step: the boxes that an arrow from it starts at
        edges: dict[tuple[int, int], str] = {}
        for number in self._depths:
            before = set[int]().union(*(tails[other] for other in self._before[number]))
            if self._is_join(number):
                tails[number] = before
                continue
            tails[number] = {places[number]}
            for tail in sorted(before):
                edges.setdefault((tail, places[number]), self._role(number, tail, tails))
        made = [self._stack(steps, (place, place) in edges) for place, steps in enumerate(stacks)]
        arrows = [(tail, head, role) for (tail, head), role in edges.items() if tail < head]
        back = [(tail, head, "back") for tail, head in edges if tail > head]
        return Quotient(made, arrows + back, _extent(len(stacks), arrows))

    def _role(self, number: int, tail: int, tails: dict[int, set[int]]) -> str:
        """An arrow from an input is plain, also where it ends at a callback."""
        if number not in self._roles:
            return "next"
        inputs = [self._last_replacement(it) for it in read_call(self._steps[number].call).inputs or ()]
        if any(tail in tails.get(it, ()) for it in inputs):
            return "next"
        return self._roles[number]

    def _stack(self, steps: list[int], is_recurrent: bool) -> Stack:
        is_of_one_kind = len({self._kinds[number] for number in steps}) == 1
        roles = {self._roles.get(number, "next") for number in steps}
        role = roles.pop() if len(roles) == 1 else "next"
        return Stack(steps, is_of_one_kind, is_recurrent and is_of_one_kind, steps[0] in self._on_error, role)


def _extent(count: int, arrows: list[tuple[int, int, str]]) -> tuple[int, int]:
    """The length and the breadth of that many boxes, whose arrows all lead to later ones."""
    columns = [1] * count
    for tail, head, _ in sorted(arrows):
        columns[head] = max(columns[head], columns[tail] + 1)
    return max(columns), max(Counter(columns).values())
