"""The nesting of a plan, worked out again from its flat steps. A plain number stands for one call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_STEP


class Shaped(Protocol):
    """A `plan.Step`, or a store's `Shape` or `Record`."""

    @property
    def flags(self) -> int: ...
    @property
    def source(self) -> int: ...
    @property
    def call(self) -> str: ...


@dataclass(slots=True)
class Series:
    """A chain of two or more. A chord is a `Fork` with something after it."""

    items: list["Node"]


@dataclass(slots=True)
class Fork:
    join: int
    members: list["Node"]
    size: int  # of its list, in which each member of a spliced group has a place


Node: TypeAlias = int | Series | Fork


@dataclass
class Outline:
    steps: Mapping[int, Shaped]
    members: Callable[[int], Sequence[int]]  # of a join: each member's head
    replacements: Mapping[int, int] = field(default_factory=dict)  # replaced step -> its replacement's head

    def node(self, head: int, stop: int = NO_STEP) -> Node:
        """The canvas that ends in `head` and begins after `stop`."""
        items: list[Node] = []
        while head not in (stop, NO_STEP):
            step = self.steps[head]
            if step.flags & JOIN:
                items.append(self._fork(head))
            else:
                items.append(head)
            head = step.source
        return items[0] if len(items) == 1 else Series(items[::-1])

    def _fork(self, join: int) -> Fork:
        source = self.steps[join].source
        nodes = {member: self.node(member, source) for member in self.members(join)}
        size = len(nodes)
        for inner in reversed(self.spliced.get(join, ())):  # a join comes before those inside it
            members = self.members(inner)
            places = [member for member in members if member in nodes] or [inner]
            nodes[places[0]] = Fork(inner, [nodes[place] for place in places if place in nodes], len(members))
            for place in places[1:]:
                del nodes[place]
        return Fork(join, list(nodes.values()), size)

    @functools.cached_property
    def spliced(self) -> dict[int, list[int]]:
        """For a group's join, those of the groups that were spliced into it and have callbacks.

        Their members are the outer group's too, so nothing but those callbacks leads to these joins.
        """
        trunks = {trunk for _, trunk in self._callbacks.values() if trunk in self.steps}
        outer = {trunk: read_call(self.steps[trunk].call).join for trunk in trunks if self.steps[trunk].flags & JOIN}
        outer = {trunk: join for trunk, join in outer.items() if join != NO_STEP}
        if not outer:
            return {}
        in_place = {member for join in set(outer.values()) for member in self.members(join)}
        in_place.update(self.replacements.values())
        for step in self.steps.values():
            if step.source in outer and read_call(step.call).join == outer[step.source]:
                in_place.add(step.source)
        found: dict[int, list[int]] = {}
        for trunk in sorted(outer.keys() - in_place):
            found.setdefault(outer[trunk], []).append(trunk)
        return found

    @functools.cached_property
    def _callbacks(self) -> dict[int, tuple[str, int]]:
        """By each callback's head: its role, and the step that it hangs on."""
        found = {}
        for number, step in self.steps.items():
            if '"side":' not in step.call:  # quicker than parsing it
                continue
            side = read_call(step.call).side
            if side:
                role, trunk = side
                found[number] = role, trunk
        return found

    def sides(self) -> dict[int, list[tuple[str, Node]]]:
        """For each step with callbacks: "link" or "link_error", and the callback."""
        found: dict[int, list[tuple[str, Node]]] = {}
        for head, (role, trunk) in self._callbacks.items():
            found.setdefault(trunk, []).append((role, self.node(head, trunk)))
        return found


def entries(node: Node) -> list[int]:
    """The steps and joins that hang directly on what comes before this canvas."""
    if isinstance(node, Fork):
        return [node.join] + [first for member in node.members for first in entries(member)]
    return [node] if isinstance(node, int) else entries(node.items[0])
