"""From an outline of any size to a figure that fits on a screen. Every step is in exactly one of its boxes."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple, Protocol

from nbtasks.core.calls import read_call
from nbtasks.core.plan import JOIN, NO_STEP
from nbtasks.core.reprs import short_name
from nbtasks.display.drawings.figures import Box, Branching, Figure, Folded, Frame, Network, Row, entries, extent
from nbtasks.display.drawings.graph_folding import Quotient, StepGraph
from nbtasks.display.words import counted, one_line
from nbtasks.results.arguments import Arguments, Siblings, brief_parts, is_whole
from nbtasks.results.dependencies import is_graph
from nbtasks.results.labels import method_of
from nbtasks.results.outline import Fork, Node, Outline, Series
from nbtasks.store.records import is_reserved

MOST_BOXES: Final = 32
LONGEST_TEXT: Final = 32
LONGEST_PERIOD: Final = 4
SAMPLE: Final = 8  # calls of a task, which the others are told apart from


class Calls(Protocol):
    """What an outline does not say of its steps."""

    def arguments(self, numbers: Sequence[int]) -> list[Arguments]: ...

    def floor(self, number: int) -> int:
        """Of an errback: the first step whose failure it is for."""


class Detail(NamedTuple):
    wide: int  # members of a group that are drawn one by one
    kinds: int  # kinds of member, in a wider group
    long: int  # links of a chain
    deep: int


DETAILS: Final = (Detail(6, 5, 8, 6), Detail(3, 4, 6, 4), Detail(1, 3, 5, 3), Detail(1, 2, 4, 2), Detail(1, 2, 3, 0))


_REMARKS: Final = {"link": "on success", "link_error": "on error", "replacement": "replacement"}


class _TooMany(Exception):
    pass


def fold(outline: Outline, head: int, calls: Calls) -> Folded:
    """With as much detail as fits."""
    folder = _Folder(outline, calls)
    if is_graph(outline):
        return folder.network(StepGraph(outline).fold(MOST_BOXES))
    root = outline.node(head)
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


class _Folder:
    """Works on lists of *copies*: nodes of one kind, which are drawn on top of each other."""

    def __init__(self, outline: Outline, calls: Calls) -> None:
        self.outline = outline
        self.steps: Mapping[int, Any] = outline.steps
        self.calls = calls
        self._siblings: dict[str, Siblings] = {}  # by task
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
            shape: Hashable
            if isinstance(node, Fork):
                shape = frozenset(map(self.kind, node.members))
            else:
                shape = tuple(map(self.kind, node.items))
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
        sizes = {fork.size for fork in copies}
        label = "group" if len(copies) == 1 else f"{len(copies):,} groups"
        if len(sizes) == 1:
            label += f" of {first.size:,}"
        inside = self._side_by_side(members, depth + 1, len(copies) == 1) or [self._add(Box((), "no members"))]
        return self._with_branches(Frame(label, inside), [fork.join for fork in copies], depth)

    def network(self, quotient: Quotient) -> Folded:
        for stack in quotient.stacks:
            box = self._box(stack.steps) if stack.is_of_one_kind else self._mixed_box(stack.steps)
            box.on_error = stack.on_error
            if stack.role in ("link", "link_error"):
                self._remark(stack.role, [box])
            if stack.is_recurrent:
                box.remarks.append("each after another")
        edges = [(self.boxes[tail], self.boxes[head], role) for tail, head, role in quotient.edges]
        return Folded(Network(self.boxes, edges, quotient.extent), self.boxes)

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
        figures = [self.figure(copies, depth) for copies in shown]
        figures.append(self.pile(node for copies in rest for node in copies))
        return figures

    def _row(self, copies: Sequence[Series], depth: int) -> Figure:
        def column(places: Iterable[int]) -> list[Node]:
            return [copy.items[place] for place in places for copy in copies]

        def stretch(start: int, period: int, times: int) -> Figure:
            stop = start + period * times
            items = [self.figure(column(range(start + at, stop, period)), depth) for at in range(period)]
            return items[0] if times == 1 else Frame(f"{times:,} times in a row", [Row(items)])

        count, most = len(copies[0].items), self.detail.long
        if count <= most:
            found = [(at, 1, 1) for at in range(count)]
        else:
            found = _repeats(list(map(self.kind, copies[0].items)))
        if sum(period for _, period, _ in found) <= most or len(found) <= 2:
            return Row([stretch(*one) for one in found])
        ends = min((most - 1) // 2, (len(found) - 1) // 2, 2)
        before = [stretch(*one) for one in found[:ends]]
        middle = self.pile(column(range(found[ends][0], found[-ends][0])))
        after = [stretch(*one) for one in found[-ends:]]
        return Row([*before, middle, *after])

    def _with_branches(self, trunk: Figure, numbers: Sequence[int], depth: int) -> Figure:
        if not self.branches:
            return trunk
        by_role: dict[str, list[Node]] = {}
        for number in numbers:
            for role, node in self.branches.get(number, ()):
                by_role.setdefault(role, []).append(node)
        branches = []
        for role, nodes in by_role.items():
            first, deeper = len(self.boxes), depth + 2
            figures: list[Figure]
            if depth > self.detail.deep:
                figures = [self.pile(nodes)]
            else:
                figures = self._side_by_side(nodes, deeper, len(numbers) == 1)
            for box in self.boxes[first:]:
                box.on_error |= role == "link_error"
            self._remark(role, figures)
            branches += [(role, figure) for figure in figures]
        return Branching(trunk, branches) if branches else trunk

    def _remark(self, role: str, figures: list[Figure]) -> None:
        for figure in figures:
            for box in entries(figure):
                remark = _REMARKS[role]
                if role == "link_error" and box.steps:
                    remark += self._scope(box.steps[0])
                box.remarks.insert(0, one_line(remark, LONGEST_TEXT + 8))

    def _scope(self, errback: int) -> str:
        """Which steps' failures it is for: from its floor to the step that it hangs on."""
        first, last = self.calls.floor(errback), self.steps[errback].source
        if first not in self.steps or last not in self.steps:
            return ""
        following = self.steps.get(first + 1)
        if following and read_call(following.call).inputs and self._is_a_barrier(first):
            first += 1
            if first == last:
                return f" in {self._name(last)} or its inputs"
        if first == last:
            return f" in {self._name(last)}"
        return f" in {self._name(first)} … {self._name(last)}"

    def _is_a_barrier(self, number: int) -> bool:
        """Whether it is the join that collects the next step's inputs, and no group."""
        return bool(self.steps[number].flags & JOIN) and read_call(self.steps[number + 1].call).join != number

    def _name(self, number: int) -> str:
        if self.steps[number].flags & JOIN:
            return "group"
        return one_line(short_name(self.steps[number].task), 14)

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
        return self._mixed_box(numbers)

    def _mixed_box(self, numbers: Sequence[int]) -> Box:
        steps: list[Any] = [self.steps[number] for number in numbers]
        names = ", ".join(short_name(task) for task, _ in Counter(step.task for step in steps).most_common(8))
        queues = sorted({step.queue for step in steps})
        title = counted(len(numbers), "step")
        return self._add(Box(_compact(numbers), title, one_line(names, LONGEST_TEXT), _of_queues(queues), queues))

    def _box(self, numbers: Sequence[int]) -> Box:
        step: Any = self.steps[numbers[0]]
        call = read_call(step.call)
        title = one_line(call.shadow or short_name(step.task), LONGEST_TEXT)
        remarks = _of_queues([step.queue])
        title += method_of(call)
        if call.over:
            remarks.insert(0, "one by one, in sequence")
        if len(numbers) > 1:
            title += f" ×{len(numbers):,}"
        room = LONGEST_TEXT if len(numbers) == 1 else LONGEST_TEXT // 2
        first, last = self._arguments(numbers[0], room), self._arguments(numbers[-1], room)
        if first != last:
            first = f"{first} … {last}"
        elif len(numbers) > 1:
            first = self._arguments(numbers[0], LONGEST_TEXT)
        return self._add(Box(_compact(numbers), title, first, remarks, [step.queue], task=step.task))

    def _arguments(self, number: int, room: int) -> str:
        """Where not all of them fit, those that differ among the task's calls."""
        step = self.steps[number]
        try:
            [(args, kwargs)] = self.calls.arguments([number])
            parts = brief_parts((args[:LONGEST_TEXT], kwargs))
            if not is_whole(parts, room):
                parts = self._siblings_of(step.task).differences((args, kwargs)) or parts
        except Exception:  # not trusted here, or of a class that this process lacks
            return "(?)"
        if not parts:
            return ""
        text = one_line(", ".join(parts), max(room, 24))
        if step.source != NO_STEP and not read_call(step.call).immutable:
            return f"(…, {text})"
        return f"({text})"

    def _siblings_of(self, task: str) -> Siblings:
        if task not in self._siblings:
            numbers = [number for number, step in self.steps.items() if step.task == task]
            self._siblings[task] = Siblings(self.calls.arguments(numbers[:SAMPLE] + numbers[-1:]))
        return self._siblings[task]

    def _add(self, box: Box) -> Box:
        if len(self.boxes) >= MOST_BOXES:
            raise _TooMany
        self.boxes.append(box)
        return box


def _of_queues(queues: Sequence[str]) -> list[str]:
    if list(queues) in ([], ["default"]):
        return []
    if len(queues) == 1 and is_reserved(queues[0]):
        return [one_line(f"through {queues[0][1:]}", LONGEST_TEXT)]
    noun = "queue" if len(queues) == 1 else "queues"
    return [one_line(f"{noun} {', '.join(queues[:8])}", LONGEST_TEXT)]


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
    if not ordered:
        return ()
    spacing = ordered[1] - ordered[0] if len(ordered) > 1 else 1
    even = range(ordered[0], ordered[-1] + 1, spacing)
    if len(even) == len(ordered) and list(even) == ordered:
        return even
    return array("i", ordered)
