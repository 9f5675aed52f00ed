"""What a drawing is made of: boxes, and the ways in which they are put together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


@dataclass(eq=False)
class Box:
    """One step, or many that are drawn as one."""

    steps: Sequence[int]
    title: str
    arguments: str = ""
    remarks: list[str] = field(default_factory=list)
    queues: Sequence[str] = ()
    on_error: bool = False  # part of an errback, which most runs never need
    task: str = ""  # where its steps are all of one task


class Row(NamedTuple):
    items: list["Figure"]


class Frame(NamedTuple):
    """A group, or a part of a chain that repeats."""

    label: str
    members: list["Figure"]


class Branching(NamedTuple):
    trunk: "Figure"
    branches: list[tuple[str, "Figure"]]  # "link", "link_error" or "replacement"


class Network(NamedTuple):
    """A graph, which has no nesting to draw."""

    boxes: list[Box]
    edges: list[tuple[Box, Box, str]]  # with "next", "back" or a branch's role
    extent: tuple[int, int]


Figure: TypeAlias = Box | Row | Frame | Branching | Network


@dataclass(frozen=True, eq=False)
class Folded:
    figure: Figure
    boxes: list[Box]


def extent(figure: Figure) -> tuple[int, int]:
    """Its length and its breadth, in boxes."""
    if isinstance(figure, Box):
        return 1, 1
    if isinstance(figure, Network):
        return figure.extent
    if isinstance(figure, Branching):
        length, breadth = extent(figure.trunk)
        side_length, side_breadth = extent(Frame("", [side for _, side in figure.branches]))
        return length + side_length, max(breadth, side_breadth)
    if isinstance(figure, Row):
        lengths, breadths = zip(*map(extent, figure.items), strict=True)
        return sum(lengths), max(breadths)
    lengths, breadths = zip(*map(extent, figure.members), strict=True)
    return max(lengths), sum(breadths)


def entries(figure: Figure) -> list[Box]:
    if isinstance(figure, Frame):
        return [box for member in figure.members for box in entries(member)]
    if isinstance(figure, Row):
        return entries(figure.items[0])
    if isinstance(figure, Branching):
        return entries(figure.trunk)
    if isinstance(figure, Network):
        return figure.boxes[:1]
    return [figure]
