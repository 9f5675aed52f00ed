"""Which worker ran what, and when, as SVG."""

from typing import Final

from markupsafe import Markup

from nbtasks.display import words
from nbtasks.display.markup import sends, tag
from nbtasks.display.snapshot import Lane, Span, TimelineSnapshot

WIDTH: Final = 820
LANE: Final = 24
_ANCHORS: Final = ("start", "middle", "middle", "middle", "end")  # of the times along the axis


def timeline_svg(timeline: TimelineSnapshot) -> Markup:
    names = [words.one_line(lane.worker, 36) for lane in timeline.lanes]
    left = 7 * max(map(words.columns_of, names), default=0) + 10
    scale = (WIDTH - 10) / timeline.seconds
    bottom = max(len(names), 1) * LANE
    if timeline.lanes:
        parts = _axis(timeline.seconds, left, scale, bottom)
    else:
        parts = [tag("text", "No step has started.", x=0, y=16)]
    for row, lane in enumerate(timeline.lanes):
        parts.append(tag("text", names[row], x=0, y=row * LANE + 16))
        for span in sorted(lane.spans, key=lambda span: span.state == "failed"):  # those on top
            parts.append(_span(lane, span, left + (span.start - timeline.start) * scale, row * LANE + 3, scale))
    if timeline.more_lanes:
        parts.append(tag("text", f"{timeline.more_lanes:,} more workers", x=0, y=bottom + 15))
    width, height = left + WIDTH, bottom + 22
    return tag(
        "svg.drawing",
        parts,
        xmlns="http://www.w3.org/2000/svg",
        role="img",
        aria_label="Timeline",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        style=f"min-width:{width * 0.7:.0f}px",
    )


def _axis(seconds: float, left: float, scale: float, bottom: float) -> list[Markup]:
    parts = []
    for quarter, anchor in enumerate(_ANCHORS):
        x = left + quarter * seconds / 4 * scale
        label = words.duration(quarter * seconds / 4) if quarter else "0"
        parts.append(tag("line.rule", x1=x, x2=x, y1=0, y2=bottom + 3))
        parts.append(tag("text", label, x=x, y=bottom + 15, text_anchor=anchor))
    return parts


def _span(lane: Lane, span: Span, x: float, y: float, scale: float) -> Markup:
    width = max((span.end - span.start) * scale - 1, 1.5)
    name = span.label
    request: dict[str, object] = {"step": span.number}
    if span.count > 1:
        request = {"steps": {"holder": lane.holder, "since": span.start, "until": span.end, "state": span.state}}
        name += f" ×{span.count:,}"
    text = "" if span.state == "done" else f"{words.SIGNS[span.state]} "
    room = int((width - 8) / 6.7)
    if room > 3:
        text = words.one_line(text + name, room)
    return tag(
        f"g.box.{span.state}",
        tag("title", f"{name}: {span.state}, {words.duration(span.end - span.start)}"),
        tag("rect.card", x=x, y=y, width=width, height=LANE - 6, rx=2),
        tag("text.arguments", text, x=x + 4, y=y + 13),
        data_key=span.number,
        **sends(request),
    )
