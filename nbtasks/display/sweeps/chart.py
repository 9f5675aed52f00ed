"""Curves as SVG, and their legend. A named curve has a colour, a pattern of dashes and a letter at its end."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from markupsafe import Markup

from nbtasks.display import words
from nbtasks.display.markup import button, join, section, sends, tag, with_image_fallback
from nbtasks.display.snapshot import Chart, Curve, CurvesSnapshot, LegendRow

WIDTH: Final = 420
HEIGHT: Final = 200
LEFT: Final = 52
RIGHT: Final = WIDTH - 30
TOP: Final = 26
BOTTOM: Final = HEIGHT - 32
LETTERS: Final = "ABCDEFGH"
LETTER_SIZE: Final = 10
WIDEST_LINEAR: Final = 1000  # positive values that span a greater ratio get a logarithmic scale
SVG: Final = "http://www.w3.org/2000/svg"


@dataclass(frozen=True)
class Scale:
    """From values to pixels. `low` and `high` are exponents if it is logarithmic."""

    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    @classmethod
    def fitting(cls, values: Sequence[float], start: float, end: float, may_be_logarithmic: bool) -> "Scale":
        low, high = min(values, default=0), max(values, default=1)
        if may_be_logarithmic and 0 < low * WIDEST_LINEAR < high:
            return cls(math.log10(low), math.log10(high), start, end, is_logarithmic=True)
        if high - low <= max(abs(high) * 1e-9, 1e-300):
            margin = abs(high) / 10 if abs(high) > 1e-290 else 1
            low, high = low - margin, high + margin
        return cls(low, high, start, end)

    def pixel(self, value: float) -> float:
        if self.is_logarithmic:
            value = math.log10(value)
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, only_whole: bool = False) -> list[float]:
        """Two to five round values."""
        least = (self.high - self.low) / 5
        if only_whole or self.is_logarithmic:
            least = max(least, 1)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        marks = [count * gap for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [10**mark for mark in marks] if self.is_logarithmic else marks


def _tick_labels(ticks: Sequence[float]) -> list[str]:
    """With as few digits as keep them true."""
    if all(abs(tick) < 1e6 and tick == round(tick) for tick in ticks):
        return [f"{round(tick):,}" for tick in ticks]
    return [f"{tick:.10g}" if 1e-3 <= abs(tick) < 1e5 else _with_exponent(tick) for tick in ticks]


def _with_exponent(value: float) -> str:
    digits, exponent = f"{value:.9e}".split("e")
    return f"{float(digits):.10g}e{int(exponent)}" if value else "0"


def chart_svg(chart: Chart, has_legend: bool = True) -> Markup:
    points = [point for curve in chart.curves for point in curve.points]
    up = Scale.fitting([y for _, y in points if not math.isnan(y)], BOTTOM, TOP, may_be_logarithmic=True)
    levels = up.ticks()
    labels = _tick_labels(levels)
    left = max([LEFT, *(7 * len(label) + 6 for label in labels)])
    across = Scale.fitting([x for x, _ in points], left, RIGHT, may_be_logarithmic=False)
    title = [words.one_line(chart.metric, 44)]
    if up.is_logarithmic:
        title.append(tag("tspan.aside", "log scale", dx=8))
    parts = [tag("text.title", title, x=left, y=14)]
    for level, label in zip(levels, labels, strict=True):
        y = up.pixel(level)
        parts += [
            tag("line.rule", x1=left, x2=RIGHT, y1=y, y2=y),
            tag("text", label, x=left - 6, y=y + 4, text_anchor="end"),
        ]
    marks = across.ticks(only_whole=all(x == round(x) for x, _ in points))
    for mark, label in zip(marks, _tick_labels(marks), strict=True):
        parts.append(tag("text", label, x=across.pixel(mark), y=BOTTOM + 16, text_anchor="middle"))
    parts.append(tag("text", chart.axis, x=(left + RIGHT) / 2, y=HEIGHT - 3, text_anchor="middle"))
    parts += [_curve(curve, across, up) for curve in chart.curves]
    if has_legend:
        parts += _letters(chart.curves, across, up)
    size = {"viewBox": f"0 0 {WIDTH} {HEIGHT}", "width": WIDTH, "height": HEIGHT}
    return tag("svg.drawing", parts, xmlns=SVG, role="img", aria_label=_description(chart), **size)


def _description(chart: Chart) -> str:
    return f"{words.one_line(chart.metric, 44)} by {chart.axis}"


def _curve(curve: Curve, across: Scale, up: Scale) -> Markup:
    """A value that is not finite leaves a gap, and one between two gaps is a dot."""
    lines, dots = "", []
    for is_gap, stretch in itertools.groupby(curve.points, lambda point: math.isnan(point[1])):
        if is_gap:
            continue
        pixels = [(across.pixel(x), up.pixel(y)) for x, y in stretch]
        lines += "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in pixels)
        if len(pixels) == 1:
            dots.append(f"M{pixels[0][0]:.1f},{pixels[0][1]:.1f}h0")
    look = "faint" if curve.place is None else f"named-{curve.place}"
    parts = [tag("title", words.one_line(curve.label, 100)), tag("path", d=lines)]
    if dots:
        parts.append(tag("path.dots", d="".join(dots)))
    return tag(f"g.curve.{look}", parts, data_key=curve.number, **sends({"step": curve.number}))


def _letters(curves: Sequence[Curve], across: Scale, up: Scale) -> list[Markup]:
    """Tied to each named curve's end. Those that would overlap are moved apart, and keep their order."""
    ends = []
    for curve in curves:
        drawn = [point for point in curve.points if not math.isnan(point[1])]
        if curve.place is not None and drawn:
            ends.append((up.pixel(drawn[-1][1]), across.pixel(drawn[-1][0]), curve.place))
    ends.sort()
    heights = [y for y, _, _ in ends]
    pairs = [(a, b) for a, b in itertools.combinations(range(len(ends)), 2) if abs(ends[a][1] - ends[b][1]) < 10]
    for above, below in pairs:
        heights[below] = max(heights[below], heights[above] + LETTER_SIZE)
    heights = [min(y, BOTTOM) for y in heights]
    for above, below in reversed(pairs):
        heights[above] = min(heights[above], heights[below] - LETTER_SIZE)
    parts = []
    for (end, x, place), y in zip(ends, heights, strict=True):
        leader = tag("line", x1=x + 2, y1=end, x2=x + 12, y2=y)
        parts.append(tag(f"g.letter.named-{place}", leader, tag("text", LETTERS[place], x=x + 14, y=y + 3.5)))
    return parts


def _charts_html(charts: Sequence[Chart], is_live: bool) -> Markup:
    if is_live:
        return tag("div.charts", list(map(chart_svg, charts)))
    return tag("div.charts", [with_image_fallback(chart_svg(chart), _description(chart)) for chart in charts])


def curves_html(curves: CurvesSnapshot | None, is_live: bool) -> Markup:
    if curves is None:
        return Markup()
    head = [tag("th"), tag("th", "Step"), tag("th", "State")]
    head += [tag("th", words.one_line(metric, 24)) for metric in curves.metrics]
    rows = [_legend_row(row, curves, is_live) for row in curves.legend]
    legend = tag("table.table.legend", tag("thead", tag("tr", head)), tag("tbody", rows))
    return section(
        "Metrics", _charts_html(curves.charts, is_live), tag("div.scroll", legend), tag("div.quiet", _left_out(curves))
    )


def _legend_row(row: LegendRow, curves: CurvesSnapshot, is_live: bool) -> Markup:
    line = tag(f"g.curve.named-{row.place}", tag("path", d="M1,6H33"))
    swatch = tag("svg.swatch", line, xmlns=SVG, width=34, height=12, aria_hidden="true")
    cells = [
        tag("td", join(swatch, tag("b", LETTERS[row.place])) if curves.charts else None),
        tag("td", tag("code", words.one_line(row.label, 70), **sends({"step": row.number}))),
        tag("td", tag(f"span.ink.{row.state}", words.signed(row.state))),
        [tag("td", None if value is None else _value_text(value)) for value in row.latest],
    ]
    prune = None
    if is_live and row.can_prune:
        prune = prune_button(curves.run, row.number, aria_label=f"Prune {row.label}")
    return tag("tr", cells, tag("td", prune), data_key=row.number)


def _value_text(value: float) -> str:
    if isinstance(value, int) and abs(value) < 1e15:
        return f"{value:,}"
    return f"{value:.4g}"


def prune_button(run: str, number: int, **attributes: str) -> Markup:
    title = "Stop this member for good, and go on without it"
    return button("Prune", {"do": "prune", "run": run, "step": number}, "", title=title, **attributes)


def _left_out(curves: CurvesSnapshot) -> str:
    said = []
    if curves.steps > len(curves.legend):
        which = f"with the {'lowest' if curves.falls else 'highest'} last {words.one_line(curves.metrics[0], 24)}"
        if any(row.state == "running" for row in curves.legend):
            which = f"that are running, then those {which}"
        said.append(f"Of {curves.steps:,} steps, these are the ones {which}.")
    if curves.has_more_metrics:
        said.append(f"Only the first {len(curves.metrics)} metrics are shown.")
    if said:
        said.append("run.metrics() has every value.")
    return " ".join(said)
