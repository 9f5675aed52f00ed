"""The nesting of a plan, worked out again from its flat steps. A plain number stands for one call."""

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
                items.append(Fork(head, [self.node(member, step.source) for member in self.members(head)]))
            else:
                items.append(head)
            head = step.source
        return items[0] if len(items) == 1 else Series(items[::-1])

    def sides(self) -> dict[int, list[tuple[str, Node]]]:
        """For each step with callbacks: "link" or "link_error", and the callback."""
        found: dict[int, list[tuple[str, Node]]] = {}
        for number, step in self.steps.items():
            if '"side":' not in step.call:  # quicker than parsing it
                continue
            side = read_call(step.call).side
            if side:
                role, trunk = side
                found.setdefault(trunk, []).append((role, self.node(number, trunk)))
        return found


def entries(node: Node) -> list[int]:
    """The steps and joins that hang directly on what comes before this canvas."""
    if isinstance(node, Fork):
        return [node.join] + [first for member in node.members for first in entries(member)]
    return [node] if isinstance(node, int) else entries(node.items[0])
