"""Which worker ran what, and when."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from nbtasks.control.control import plain_name
from nbtasks.core import plan
from nbtasks.core.reprs import short_name
from nbtasks.display import words
from nbtasks.display.markup import Html, tag
from nbtasks.display.watch import Watch
from nbtasks.store.records import Record

WIDTH: Final = 820
LANE: Final = 24
MOST_LANES: Final = 40
PIECE: Final = 2000


@dataclass(slots=True)
class Span:
    start: float
    end: float
    state: str
    task: str
    number: int
    count: int = 1


def worker_name(holder: str) -> str:
    """Without the random token that makes it unique, which says nothing to a person."""
    worker, _, serial = holder.rpartition("/")
    if worker in ("", "eager"):
        return worker and "this process"
    return f"{'local' if worker.startswith('local-') else plain_name(worker)}/{serial}"


def _records(watch: Watch) -> Iterator[Record]:
    numbers = [number for state in range(plan.STARTED, plan.SKIPPED) for number in watch.steps_in(state)]
    for start in range(0, len(numbers), PIECE):
        yield from watch.store.records(watch.run.id, numbers[start : start + PIECE])


def timeline(watch: Watch) -> Html:
    lanes: dict[str, list[Span]] = {}
    now = time.time() if watch.state == "running" else watch.run.updated
    for step in _records(watch):
        if step.holder and step.started and not step.flags & plan.NO_CODE:
            end = max(step.ended if step.state > plan.STARTED else now, step.started)
            span = Span(step.started, end, watch.name_of(step.state), step.task, step.number)
            lanes.setdefault(step.holder, []).append(span)
    began = min((span.start for lane in lanes.values() for span in lane), default=0)
    length = max(max((span.end for lane in lanes.values() for span in lane), default=0) - began, 1e-4)
    shown = sorted(lanes, key=lambda holder: (len(holder), holder))[:MOST_LANES]
    names = {holder: words.one_line(worker_name(holder), 28) for holder in shown}
    left = 7 * max(map(words.columns_of, names.values()), default=0) + 10
    scale, bottom, parts = (WIDTH - 10) / length, max(len(shown), 1) * LANE, []
    for quarter in range(5) if lanes else ():
        x, anchor = left + quarter * length / 4 * scale, {0: "start", 4: "end"}.get(quarter, "middle")
        label = words.duration(quarter * length / 4) if quarter else "0"
        parts.append(tag("line.rule", x1=x, x2=x, y1=0, y2=bottom + 3))
        parts.append(tag("text", label, x=x, y=bottom + 15, text_anchor=anchor))
    for row, holder in enumerate(shown):
        parts.append(tag("text", names[holder], x=0, y=row * LANE + 16))
        for span in _merged(lanes[holder], 6 / scale):
            parts.append(_span(watch, span, left + (span.start - began) * scale, row * LANE + 3, scale))
    if len(shown) < len(lanes) or not lanes:
        left_out = f"{len(lanes) - len(shown):,} more workers" if lanes else "No step has started."
        parts.append(tag("text", left_out, x=0, y=bottom + 15 if lanes else 16))
    width, height = left + WIDTH, bottom + 22
    size = {"viewBox": f"0 0 {width} {height}", "width": width, "height": height}
    return tag("svg.drawing", parts, xmlns="http://www.w3.org/2000/svg", role="img", aria_label="Timeline", **size)


def _merged(spans: list[Span], speck: float) -> list[Span]:
    """Neighbours that are too short to see become one, so a lane's size is bounded by its pixels."""
    merged: list[Span] = []
    growing: dict[str, Span] = {}  # by state
    for span in sorted(spans, key=lambda span: span.start):
        last = growing.get(span.state)
        if span.end - span.start >= speck:
            growing.clear()
            merged.append(span)
        elif last and span.start - last.end < speck:
            last.end, last.count = max(last.end, span.end), last.count + 1
            last.task = last.task if last.task == span.task else "steps"
        else:
            growing[span.state] = span
            merged.append(span)
    return sorted(merged, key=lambda span: span.state == "failed")  # on top


def _span(watch: Watch, span: Span, x: float, y: float, scale: float) -> Html:
    width = max((span.end - span.start) * scale - 1, 1.5)
    name = short_name(span.task) + (f" ×{span.count:,}" if span.count > 1 else "")
    name = watch.labels[span.number] if span.count == 1 and width > 20 else name
    room, sign = int((width - 8) / 6.7), "" if span.state == "done" else f"{words.SIGNS[span.state]} "
    text = words.one_line(sign + name, room) if room > 3 else sign
    return tag(
        f"g.box.{span.state}",
        tag("title", f"{name}: {span.state}, {words.duration(span.end - span.start)}"),
        tag("rect.card", x=x, y=y, width=width, height=LANE - 6, rx=2),
        bool(text) and tag("text.arguments", text, x=x + 4, y=y + 13),
    )
