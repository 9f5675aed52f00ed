"""A laid-out figure as SVG. Colours come from the style sheet, by class."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Final

from nbtasks.display.folding import Box, Folded
from nbtasks.display.layout import LINE, PADDING, Rectangle, lay_out
from nbtasks.display.markup import Html, join, tag
from nbtasks.display.words import SIGNS, columns_of, signed, tally

_BY_URGENCY: Final = (
    "failed", "running", "interrupted", "cancelled", "queued", "throttled", "delayed", "waiting", "skipped", "done",
    "unused",
)  # fmt: skip
_BY_INTEREST: Final = ("failed", "done", "running", "interrupted", "cancelled", "skipped", *_BY_URGENCY[4:8], "unused")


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
        self._painted: dict[Box, tuple[object, Html]] = {}

    @property
    def description(self) -> str:
        return ", ".join(box.title for box in self.boxes)

    def svg(self, counts: Mapping[Box, Counter[str]], marks: Mapping[Box, str]) -> Html:
        for box, place in zip(self.boxes, self.layout.boxes, strict=True):
            now = counts.get(box, Counter()), marks.get(box, "")
            if box not in self._painted or self._painted[box][0] != now:
                self._painted[box] = now, _box(box, place, *now)
        x, y, width, height = map(round, self.layout.whole)
        return tag(
            "svg.drawing",
            self._background,
            [self._painted[box][1] for box in self.boxes],
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"{x} {y} {width} {height}",
            width=width,
            height=height,
            style=f"min-width:{width * 0.7:.0f}px",  # below that it scrolls instead of shrinking
            role="img",
            aria_label=self.description,
        )


def _rect(classes: str, x: float, y: float, width: float, height: float, corner: float = 0) -> Html:
    return tag(f"rect.{classes}", x=x, y=y, width=width, height=height, rx=corner or None)


def _frame(label: str, place: Rectangle) -> Html:
    return tag("g", _rect("frame", *place, 10), tag("text.caption", label, x=place.x + 16, y=place.y + 17))


def _edge(role: str, spline: list[tuple[float, float]], tip: tuple[float, float] | None) -> Html:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in spline)
    head = None
    if tip:
        (x, y), angle = tip, math.atan2(tip[1] - spline[-1][1], tip[0] - spline[-1][0])
        corners = [tip, *((x - 8 * math.cos(angle + turn), y - 8 * math.sin(angle + turn)) for turn in (-0.42, 0.42))]
        head = tag("polygon", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))
    return tag(f"g.edge.{role}", tag("path", d=f"M{start}C{' '.join(rest)}"), head)


def _box(box: Box, place: Rectangle, counts: Counter[str], mark: str) -> Html:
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
    parts = [_rect("card.behind", x + shift, y + shift, width, height, 7) for shift in ((6, 3) if many else ())]
    parts += [_rect("card", x, y, width, height, 7), *texts]
    if many and state:
        parts += _bar(counts, Rectangle(x + PADDING, y + height - 13, width - 2 * PADDING, 4))
    if mark:
        room = columns_of(mark) * 5.6 + 12
        parts.append(_rect("badge", x + max(width - room - 4, 0), y + height - 7, room, 15, 7.5))
        parts.append(tag("text.mark", mark, x=x + max(width - room - 4, 0) + room / 2, y=y + height + 4))
    return tag(f"g.box.{state}", tag("title", f"{box.title} {box.arguments}\n{tally(counts)}".strip()), parts)


def _counts(counts: Counter[str]) -> Html:
    shown = [state for state in _BY_INTEREST if counts[state]][:3]
    if len(shown) == 1:
        return tag("tspan.ink", f"{SIGNS[shown[0]]} {counts[shown[0]]:,} {shown[0]}")
    states = [state for state in SIGNS if state in shown]
    return join([tag(f"tspan.ink.{s}", f"{SIGNS[s]} {counts[s]:,}", dx=8 * bool(at)) for at, s in enumerate(states)])


def _bar(counts: Counter[str], place: Rectangle) -> list[Html]:
    parts, x, scale = [_rect("track", *place)], place.x, place.width / counts.total()
    for state in ("done", "failed", "cancelled", "running"):
        if counts[state]:
            width = max(counts[state] * scale, 3)  # one failure in a million still shows
            parts.append(_rect(f"fill.{state}", min(x, place.x + place.width - width), place.y, width, place.height))
            x += counts[state] * scale
    return parts
