"""A laid-out figure as SVG. Colours come from the style sheet, by class."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Final

from markupsafe import Markup

from nbtasks.display.drawings.figures import Box, Folded
from nbtasks.display.drawings.layout import LINE, PADDING, Rectangle, lay_out
from nbtasks.display.markup import join, sends, tag
from nbtasks.display.words import SIGNS, columns_of, signed, tally

_BY_URGENCY: Final = (
    "failed", "running", "stalled", "interrupted", "cancelled", "queued", "throttled", "delayed", "waiting", "skipped",
    "done", "pruned", "unused",
)  # fmt: skip
_BY_INTEREST: Final = (
    "failed", "done", "running", "stalled", "interrupted", "cancelled", "skipped", "queued", "throttled", "delayed",
    "pruned", "waiting", "unused",
)  # fmt: skip


@functools.lru_cache(maxsize=16)
def drawing_of(folded: Folded, with_states: bool) -> "Drawing":
    return Drawing(folded, with_states)


class Drawing:
    """Laid out once, and painted as often as its states change."""

    def __init__(self, folded: Folded, with_states: bool) -> None:
        self.boxes = folded.boxes
        self.layout = layout = lay_out(folded, with_states)
        self._background = join(
            [_frame(*frame) for frame in layout.frames],
            [_edge(*edge) for edge in layout.edges],
            [tag("circle.junction", cx=x, cy=y, r=3) for x, y in layout.junctions],
        )

    @property
    def description(self) -> str:
        return ", ".join(box.title for box in self.boxes)

    def svg(self, counts: Mapping[Box, Counter[str]], marks: Mapping[Box, str]) -> Markup:
        boxes = [
            _box(index, box, self.layout.boxes[index], counts.get(box, Counter()), marks.get(box, ""))
            for index, box in enumerate(self.boxes)
        ]
        x, y, width, height = map(round, self.layout.whole)
        return tag(
            "svg.drawing",
            self._background,
            boxes,
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"{x} {y} {width} {height}",
            width=width,
            height=height,
            style=f"min-width:{width * 0.7:.0f}px",  # below that it scrolls instead of shrinking
            role="img",
            aria_label=self.description,
        )


def _rect(classes: str, x: float, y: float, width: float, height: float, corner: float = 0) -> Markup:
    return tag(f"rect.{classes}", x=x, y=y, width=width, height=height, rx=corner or None)


def _frame(label: str, place: Rectangle) -> Markup:
    return tag("g", _rect("frame", *place, 10), tag("text.caption", label, x=place.x + 16, y=place.y + 17))


def _edge(role: str, spline: list[tuple[float, float]], tip: tuple[float, float] | None) -> Markup:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in spline)
    head = None
    if tip:
        (x, y), angle = tip, math.atan2(tip[1] - spline[-1][1], tip[0] - spline[-1][0])
        corners = [tip, *((x - 8 * math.cos(angle + turn), y - 8 * math.sin(angle + turn)) for turn in (-0.42, 0.42))]
        head = tag("polygon", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))
    return tag(f"g.edge.{role}", tag("path", d=f"M{start}C{' '.join(rest)}"), head)


def _box(index: int, box: Box, place: Rectangle, counts: Counter[str], mark: str) -> Markup:
    x, y, width, height = place
    many, state = len(box.steps) > 1, next((state for state in _BY_URGENCY if counts[state]), "")
    lines: list[tuple[str, object]] = [("title", box.title), ("arguments", box.arguments)]
    lines += [("remark", remark) for remark in box.remarks]
    if state:
        lines.append(("status", _counts(counts) if many else tag("tspan.ink", signed(state))))
    texts = [
        tag(f"text.{kind}", text, x=x + PADDING, y=y + 21 + index * LINE)
        for index, (kind, text) in enumerate(line for line in lines if line[1])
    ]
    parts = []
    if many:
        parts += [_rect("card.behind", x + shift, y + shift, width, height, 7) for shift in (6, 3)]
    parts += [_rect("card", x, y, width, height, 7), *texts]
    if many and state:
        parts += _bar(counts, Rectangle(x + PADDING, y + height - 13, width - 2 * PADDING, 4))
    if mark:
        room = columns_of(mark) * 5.6 + 12
        parts.append(_rect("badge", x + max(width - room - 4, 0), y + height - 7, room, 15, 7.5))
        parts.append(tag("text.mark", mark, x=x + max(width - room - 4, 0) + room / 2, y=y + height + 4))
    title = tag("title", f"{box.title} {box.arguments}\n{tally(counts)}".strip())
    if not state:  # a canvas that has not been sent has no steps to go to
        return tag("g.box", title, parts)
    request: dict[str, object] = {"steps": {"box": index}}
    if not many:
        request["step"] = box.steps[0]
    card = tag(
        f"g.box.{state}", title, parts, aria_label=f"{box.title} {box.arguments}: {tally(counts)}", **sends(request)
    )
    if many:
        return join(card, _opener(index, box, x + width - 15, y + 16))
    return card


def _opener(index: int, box: Box, x: float, y: float) -> Markup:
    sign = tag("circle", cx=x, cy=y, r=8), tag("path", d=f"M{x - 4:.1f},{y:.1f}h8m-4,-4v8")
    return tag("g.opener", list(sign), aria_label=f"Open {box.title}", **sends({"stack": index}))


def _counts(counts: Counter[str]) -> Markup:
    shown = [state for state in _BY_INTEREST if counts[state]][:3]
    if len(shown) == 1:
        return tag("tspan.ink", f"{SIGNS[shown[0]]} {counts[shown[0]]:,} {shown[0]}")
    parts: list[Markup] = []
    for state in SIGNS:
        if state in shown:
            parts.append(tag(f"tspan.ink.{state}", f"{SIGNS[state]} {counts[state]:,}", dx=8 if parts else 0))
    return join(parts)


def _bar(counts: Counter[str], place: Rectangle) -> list[Markup]:
    parts, x, scale = [_rect("track", *place)], place.x, place.width / counts.total()
    for state in ("done", "pruned", "failed", "cancelled", "running"):
        if counts[state]:
            width = max(counts[state] * scale, 3)  # one failure in a million still shows
            parts.append(_rect(f"fill.{state}", min(x, place.x + place.width - width), place.y, width, place.height))
            x += counts[state] * scale
    return parts
