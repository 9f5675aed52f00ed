"""A figure as a Graphviz graph, and the places that Graphviz gives its parts."""

import functools
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import graphviz

from nbtasks.display.drawings.figures import Box, Branching, Figure, Folded, Network, Row, entries, extent
from nbtasks.display.words import columns_of, tally

POINTS: Final = 72  # in an inch
PAGE_WIDTH: Final = 1200  # a drawing of this width shrinks to fit, and is still legible
LINE: Final = 16
PADDING: Final = 12
FRAME_MARGIN: Final = 26  # leaves room for its label
_FILLS: Final = {"failed": "#fde3e1", "running": "#dcecfc", "cancelled": "#fdeed6", "done": "#e2f3e4"}


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Layout(NamedTuple):
    """In pixels, with y growing downwards."""

    whole: Rectangle
    boxes: list[Rectangle]  # in the order of the figure's
    frames: list[tuple[str, Rectangle]]
    junctions: list[tuple[float, float]]
    edges: list[tuple[str, list[tuple[float, float]], tuple[float, float] | None]]  # role, spline, arrow's tip


class _Writer:
    """`looks` has each box's attributes."""

    def __init__(self, folded: Folded, looks: list[dict[str, str]], labelled: bool, direction: str) -> None:
        self.names = {box: f"box{index}" for index, box in enumerate(folded.boxes)}
        self.looks = dict(zip(folded.boxes, looks, strict=True))
        self.labelled = labelled
        self.labels: dict[str, str] = {}
        self.junctions = 0
        self.graph = graphviz.Digraph(
            graph_attr={"rankdir": direction, "nodesep": "0.22", "ranksep": "0.6" if direction == "LR" else "0.35"},
            node_attr={"shape": "box", "style": "rounded,filled", "fillcolor": "white", "color": "gray55"},
            edge_attr={"arrowsize": "0.7", "color": "gray45"},
        )
        self.graph.graph_attr["remincross"] = "false"  # that second pass would undo `_keep_order`
        if labelled:
            self.graph.graph_attr["fontname"] = self.graph.node_attr["fontname"] = "Helvetica"
        self._write(folded.figure, self.graph)

    def _write(self, figure: Figure, graph: Any) -> list[str]:
        """Returns the nodes that what follows hangs on."""
        if isinstance(figure, Box):
            graph.node(self.names[figure], **self.looks[figure])
            return [self.names[figure]]
        if isinstance(figure, Network):
            for box in figure.boxes:
                self._write(box, graph)
            for tail, head, role in figure.edges:
                graph.edge(self.names[tail], self.names[head], **_edge_style(role))
            return []
        if isinstance(figure, Branching):
            ends = exits = self._write(figure.trunk, graph)
            for role, branch in figure.branches:
                after = self._write(branch, graph)
                self._connect(exits, branch, graph, role)
                if role == "replacement":  # what follows waits for it
                    ends = after if ends is exits else ends + after
            return ends
        if isinstance(figure, Row):
            exits = []
            for item in figure.items:
                self._connect(exits, item, graph, "next")
                exits = self._write(item, graph)
            return exits
        name = f"cluster{len(self.labels)}"
        self.labels[name] = figure.label
        inner = graphviz.Digraph(name, graph_attr={"style": "rounded,dashed", "color": "gray65"})
        inner.graph_attr.update({"label": figure.label} if self.labelled else {"margin": str(FRAME_MARGIN)})
        exits = [last for member in figure.members for last in self._write(member, inner)]
        self._keep_order(figure.members, inner)
        graph.subgraph(inner)
        return exits

    def _keep_order(self, members: list[Figure], graph: Any) -> None:
        """Graphviz would otherwise swap a group's members to save a crossing, or for no reason."""
        for before, after in itertools.pairwise(members):
            if _begins_with_a_box(before) and _begins_with_a_box(after):
                tail, head = self.names[entries(before)[0]], self.names[entries(after)[0]]
                if self.graph.graph_attr["rankdir"] == "LR":  # inside a cluster, such an edge then points up
                    tail, head = head, tail
                graph.edge(tail, head, style="invis", minlen="0", weight="20")

    def _connect(self, tails: list[str], figure: Figure, graph: Any, role: str) -> None:
        heads = [self.names[box] for box in entries(figure)]
        style = _edge_style(role)
        if len(tails) > 1 and len(heads) > 1:
            self.junctions += 1
            junction = f"join{self.junctions}"
            graph.node(junction, "", shape="point", width="0.08")
            for tail in tails:
                self.graph.edge(tail, junction, arrowhead="none", **style)
            tails = [junction]
        for tail in tails:
            for head in heads:
                self.graph.edge(tail, head, weight="4" if role == "next" else "1", **style)


def _edge_style(role: str) -> dict[str, str]:
    if role == "back":
        return {"class": "next", "constraint": "false"}
    return {"class": role, "style": "solid" if role == "next" else "dashed"}


def _begins_with_a_box(figure: Figure) -> bool:
    if isinstance(figure, Row):
        return _begins_with_a_box(figure.items[0])
    if isinstance(figure, Branching):
        return _begins_with_a_box(figure.trunk)
    return isinstance(figure, Box)


def digraph(folded: Folded, counts: Mapping[Box, Counter[str]]) -> Any:
    looks = []
    for box in folded.boxes:
        states = counts.get(box, Counter())
        lines = filter(None, [box.title, box.arguments, *box.remarks, tally(states)])
        # Graphviz reads backslashes, entities such as &lt; and a label between < and > as markup.
        label = graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines))
        looks.append({"label": label, "fillcolor": next((_FILLS[s] for s in _FILLS if states[s]), "white")})
    return _Writer(folded, looks, labelled=True, direction=_direction(folded, bool(counts))).graph


def _size(box: Box, with_states: bool) -> tuple[float, float]:
    widths = [columns_of(box.title) * 8.7, columns_of(box.arguments) * 6.7, 64]
    widths += [columns_of(remark) * 6 for remark in box.remarks]
    height = (1 + len(box.remarks)) * LINE + 18
    if box.arguments:
        height += LINE
    if with_states and len(box.steps) > 1:  # three counts, and a bar
        widths.append(columns_of(box.title) * 8.7 + 18)  # with the button that opens it
        widths.append(3 * (20 + 6.5 * len(f"{len(box.steps):,}")))
        height += LINE + 8
    elif with_states:
        widths.append(84)
        height += LINE
    return max(widths) + 2 * PADDING, height


def _direction(folded: Folded, with_states: bool) -> str:
    """Left to right, unless that is too wide for a page and top to bottom is narrower."""
    length, breadth = extent(folded.figure)
    pitch = sum(_size(box, with_states)[0] for box in folded.boxes) / len(folded.boxes) + 44
    return "TB" if length * pitch > PAGE_WIDTH and breadth < length else "LR"


def lay_out(folded: Folded, with_states: bool) -> Layout:
    """Graphviz is given sizes and no text, so it needs no fonts, and figures of one shape share a layout."""
    sizes = [_size(box, with_states) for box in folded.boxes]
    looks = [{"label": "", "width": f"{w / POINTS:.2f}", "height": f"{h / POINTS:.2f}"} for w, h in sizes]
    writer = _Writer(folded, looks, labelled=False, direction=_direction(folded, with_states))
    placed = _run_graphviz(writer.graph.source)

    def point(text: str) -> tuple[float, float]:
        x, y = text.split(",")[-2:]
        return float(x), -float(y)

    def box(node: Any) -> Rectangle:
        (x, y), width, height = point(node["pos"]), float(node["width"]) * POINTS, float(node["height"]) * POINTS
        return Rectangle(x - width / 2, y - height / 2, width, height)

    def frame(cluster: Any) -> Rectangle:
        x0, y0, x1, y1 = map(float, cluster["bb"].split(","))
        return Rectangle(x0 + 10, -y1, x1 - x0 - 16, y1 - y0 - 10)  # only the top needs all of the margin

    named = {part["name"]: part for part in placed["objects"]}
    edges = []
    for edge in placed.get("edges", ()):
        words = edge.get("pos", "").split()
        tip = None
        if words and words[0].startswith("e,"):
            tip = point(words.pop(0))
        if words and edge.get("style") != "invis":
            edges.append((edge["class"], list(map(point, words)), tip))
    boxes = [box(named[name]) for name in writer.names.values()]
    frames = [(label, frame(named[name])) for name, label in writer.labels.items()]
    junctions = [point(part["pos"]) for name, part in named.items() if name.startswith("join")]
    bends = [Rectangle(x, y, 0, 0) for _, spline, _ in edges for x, y in spline]
    return Layout(_around(boxes + bends + [place for _, place in frames]), boxes, frames, junctions, edges)


def _around(parts: list[Rectangle]) -> Rectangle:
    """With room for a box's badge below it, and for the boxes behind it."""
    left, top = min(part.x for part in parts) - 1, min(part.y for part in parts) - 2
    right, bottom = max(part.x + part.width for part in parts), max(part.y + part.height for part in parts)
    return Rectangle(left, top, right + 8 - left, bottom + 10 - top)


@functools.lru_cache(maxsize=64)
def _run_graphviz(source: str) -> Any:
    if shutil.which("dot"):
        return json.loads(graphviz.pipe("dot", "json0", source.encode(), quiet=True))
    import pygraphviz

    return json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog="dot"))
