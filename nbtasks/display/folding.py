"""From an outline of any size to a figure that fits on a screen. Every step is in exactly one of its boxes."""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypeAlias

from nbtasks.core.calls import read_call
from nbtasks.core.plan import NO_STEP
from nbtasks.core.reprs import brief, short_name
from nbtasks.display.words import one_line
from nbtasks.results.outline import Fork, Node, Outline, Series
from nbtasks.store.records import RESERVED

Arguments: TypeAlias = Callable[[int], tuple[Sequence[Any], Mapping[str, Any]]]

MOST_BOXES: Final = 32
LONGEST_TEXT: Final = 32
LONGEST_PERIOD: Final = 4


class Detail(NamedTuple):
    wide: int  # members of a group that are drawn one by one
    kinds: int  # kinds of member, in a wider group
    long: int  # links of a chain
    deep: int


DETAILS: Final = (Detail(6, 5, 8, 6), Detail(3, 4, 6, 4), Detail(1, 3, 5, 3), Detail(1, 2, 4, 2), Detail(1, 2, 3, 0))


@dataclass(eq=False)
class Box:
    """One step, or many that are drawn as one."""

    steps: Sequence[int]
    title: str
    arguments: str = ""
    remarks: list[str] = field(default_factory=list)
    queues: Sequence[str] = ()
    on_error: bool = False  # part of an errback, which most runs never need


class Row(NamedTuple):
    items: list["Figure"]


class Frame(NamedTuple):
    """A group, or a part of a chain that repeats."""

    label: str
    members: list["Figure"]


class Branching(NamedTuple):
    trunk: "Figure"
    branches: list[tuple[str, "Figure"]]  # "link", "link_error" or "replacement"


Figure: TypeAlias = Box | Row | Frame | Branching
_REMARKS: Final = {"link": "on success", "link_error": "on error", "replacement": "replacement"}


class Folded(NamedTuple):
    figure: Figure
    boxes: list[Box]


class _TooMany(Exception):
    pass


def fold(outline: Outline, head: int, arguments: Arguments) -> Folded:
    """With as much detail as fits."""
    folder, root = _Folder(outline, arguments), outline.node(head)
    for detail in DETAILS:
        folder.detail, folder.boxes = detail, []
        try:
            figure = folder.figure([root], 0)
        except _TooMany:
            continue
        if max(extent(figure)) <= 12:
            return Folded(figure, folder.boxes)
    folder.boxes = []
    return Folded(folder.pile([root]), folder.boxes)


def extent(figure: Figure) -> tuple[int, int]:
    """Its length and its breadth, in boxes."""
    if isinstance(figure, Box):
        return 1, 1
    if isinstance(figure, Branching):
        (length, breadth), sides = extent(figure.trunk), extent(Frame("", [side for _, side in figure.branches]))
        return length + sides[0], max(breadth, sides[1])
    lengths, breadths = zip(*map(extent, figure.items if isinstance(figure, Row) else figure.members), strict=True)
    return (sum(lengths), max(breadths)) if isinstance(figure, Row) else (max(lengths), sum(breadths))


class _Folder:
    """Works on lists of *copies*: nodes of one kind, which are drawn on top of each other."""

    def __init__(self, outline: Outline, arguments: Arguments) -> None:
        self.outline, self.steps, self.arguments = outline, outline.steps, arguments
        self.detail = DETAILS[0]
        self.boxes: list[Box] = []
        self.branches = outline.sides()
        for number, head in outline.replacements.items():
            self.branches.setdefault(number, []).insert(0, ("replacement", outline.node(head)))
        self._kinds: dict[int, int] = {}  # by the id of a node
        self._known_kinds: dict[Hashable, int] = {}

    def kind(self, node: Node) -> Hashable:
        if isinstance(node, int):
            step: Any = self.steps[node]
            return step.task, step.queue, '"over":' in step.call
        if id(node) not in self._kinds:
            shape = (
                frozenset(map(self.kind, node.members)) if isinstance(node, Fork) else (*map(self.kind, node.items),)
            )
            self._kinds[id(node)] = self._known_kinds.setdefault(shape, len(self._known_kinds))
        return self._kinds[id(node)]

    def figure(self, copies: Sequence[Any], depth: int) -> Figure:
        first = copies[0]
        if isinstance(first, Series):
            return self._row(copies, depth)
        if isinstance(first, int):
            return self._with_branches(self._box(copies), copies, depth)
        if depth > self.detail.deep:
            return self.pile(copies)
        members = [member for fork in copies for member in fork.members]
        sizes = {len(fork.members) for fork in copies}
        label = "group" if len(copies) == 1 else f"{len(copies):,} groups"
        label += f" of {len(first.members):,}" if len(sizes) == 1 else ""
        inside = self._side_by_side(members, depth + 1, len(copies) == 1) or [self._add(Box((), "no members"))]
        return self._with_branches(Frame(label, inside), [fork.join for fork in copies], depth)

    def _side_by_side(self, nodes: list[Node], depth: int, may_list: bool) -> list[Figure]:
        if may_list and len(nodes) <= self.detail.wide:
            return [self.figure([node], depth) for node in nodes]
        by_kind: dict[Hashable, list[Node]] = {}
        for node in nodes:
            by_kind.setdefault(self.kind(node), []).append(node)
        kinds = list(by_kind.values())
        if len(kinds) <= self.detail.kinds:
            return [self.figure(copies, depth) for copies in kinds]
        kinds.sort(key=len, reverse=True)
        shown, rest = kinds[: self.detail.kinds - 1], kinds[self.detail.kinds - 1 :]
        return [*(self.figure(copies, depth) for copies in shown), self.pile(n for copies in rest for n in copies)]

    def _row(self, copies: Sequence[Series], depth: int) -> Figure:
        def column(places: Iterable[int]) -> list[Node]:
            return [copy.items[place] for place in places for copy in copies]

        def stretch(start: int, period: int, times: int) -> Figure:
            stop = start + period * times
            items = [self.figure(column(range(start + at, stop, period)), depth) for at in range(period)]
            return items[0] if times == 1 else Frame(f"{times:,} times in a row", [Row(items)])

        count, most = len(copies[0].items), self.detail.long
        found = [(at, 1, 1) for at in range(count)] if count <= most else _repeats([*map(self.kind, copies[0].items)])
        if sum(period for _, period, _ in found) <= most or len(found) <= 2:
            return Row([stretch(*one) for one in found])
        ends = min((most - 1) // 2, (len(found) - 1) // 2, 2)
        before = [stretch(*one) for one in found[:ends]]
        middle = self.pile(column(range(found[ends][0], found[-ends][0])))
        return Row([*before, middle, *(stretch(*one) for one in found[-ends:])])

    def _with_branches(self, trunk: Figure, numbers: Sequence[int], depth: int) -> Figure:
        by_role: dict[str, list[Node]] = {}
        for number in numbers if self.branches else ():
            for role, node in self.branches.get(number, ()):
                by_role.setdefault(role, []).append(node)
        branches = []
        for role, nodes in by_role.items():
            first, deeper = len(self.boxes), depth + 2
            too_deep = deeper > self.detail.deep + 2
            figures = [self.pile(nodes)] if too_deep else self._side_by_side(nodes, deeper, len(numbers) == 1)
            for box in self.boxes[first:]:
                box.on_error |= role == "link_error"
            for box in [box for figure in figures for box in entries(figure)]:
                box.remarks.insert(0, _REMARKS[role])
            branches += [(role, figure) for figure in figures]
        return Branching(trunk, branches) if branches else trunk

    def pile(self, nodes: Iterable[Node]) -> Box:
        """Steps of any kind, with all that is inside them or hangs on them."""
        found, numbers = list(nodes), []
        for node in found:
            if isinstance(node, Series):
                found += node.items
                continue
            if isinstance(node, Fork):
                found += node.members
            else:
                numbers.append(node)
            found += [side for _, side in self.branches.get(node.join if isinstance(node, Fork) else node, ())]
        steps: list[Any] = [self.steps[number] for number in numbers]
        names = ", ".join(short_name(task) for task, _ in Counter(step.task for step in steps).most_common(8))
        queues = sorted({step.queue for step in steps})
        title = f"{len(numbers):,} step{'s' * (len(numbers) != 1)}"
        return self._add(Box(_compact(numbers), title, one_line(names, LONGEST_TEXT), _of_queues(queues), queues))

    def _box(self, numbers: Sequence[int]) -> Box:
        step: Any = self.steps[numbers[0]]
        call = read_call(step.call)
        title = one_line(call.shadow or short_name(step.task), LONGEST_TEXT) + (f".{call.over}" if call.over else "")
        first, last = self._arguments(numbers[0]), self._arguments(numbers[-1])
        if first != last:
            first = f"{one_line(first, LONGEST_TEXT // 2).removesuffix('…')} … {one_line(last, LONGEST_TEXT // 2)}"
        remarks = ["one by one, in sequence"] * bool(call.over) + _of_queues([step.queue])
        title += f" ×{len(numbers):,}" if len(numbers) > 1 else ""
        return self._add(Box(_compact(numbers), title, first, remarks, [step.queue]))

    def _arguments(self, number: int) -> str:
        step = self.steps[number]
        try:
            args, kwargs = self.arguments(number)
        except Exception:  # not trusted here, or of a class that this process lacks
            return "(?)"
        given = ["…"] if step.source != NO_STEP and not read_call(step.call).immutable else []
        parts = [*map(brief, args[:8]), *(f"{name}={brief(value)}" for name, value in kwargs.items())]
        return f"({one_line(', '.join(given + parts), LONGEST_TEXT)})" if parts else ""

    def _add(self, box: Box) -> Box:
        if len(self.boxes) >= MOST_BOXES:
            raise _TooMany
        self.boxes.append(box)
        return box


def entries(figure: Figure) -> list[Box]:
    if isinstance(figure, Frame):
        return [box for member in figure.members for box in entries(member)]
    return (
        [figure] if isinstance(figure, Box) else entries(figure.items[0] if isinstance(figure, Row) else figure.trunk)
    )


def _of_queues(queues: Sequence[str]) -> list[str]:
    if list(queues) in ([], ["default"]):
        return []
    if len(queues) == 1 and queues[0].startswith(RESERVED):
        return [one_line(f"through {queues[0][1:]}", LONGEST_TEXT)]
    return [one_line(f"queue{'s' * (len(queues) > 1)} {', '.join(queues[:8])}", LONGEST_TEXT)]


def _repeats(kinds: list[Hashable]) -> list[tuple[int, int, int]]:
    """A chain as stretches: where each starts, how many links its pattern has, and how often that comes."""
    found, start = [], 0
    while start < len(kinds):
        best = 1, 1
        for period in range(1, LONGEST_PERIOD + 1):
            stop = start + period
            while stop < len(kinds) and kinds[stop] == kinds[stop - period]:
                stop += 1
            times = (stop - start) // period
            if times > 1 and period * times > best[0] * best[1]:
                best = period, times
            if stop >= len(kinds):
                break
        found.append((start, *best))
        start += best[0] * best[1]
    return found


def _compact(numbers: Sequence[int]) -> Sequence[int]:
    """As a range where they are evenly spaced, which is the usual case and makes counting their states a slice."""
    ordered = sorted(numbers)
    even = range(ordered[0], ordered[-1] + 1, ordered[1] - ordered[0] if len(ordered) > 1 else 1) if ordered else ()
    return even if len(even) == len(ordered) and list(even) == ordered else array("i", ordered)
