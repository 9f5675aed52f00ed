"""A run's snapshot as HTML: the same in a live view and in the copy that a saved notebook keeps."""

from collections import Counter
from typing import Final

from markupsafe import Markup

from nbtasks.display import phrases, values_html, words
from nbtasks.display.drawings.painting import drawing_of
from nbtasks.display.markup import button, heading, join, notice, section, sends, table, tag, with_image_fallback
from nbtasks.display.snapshot import RunningStep, RunSnapshot, TimelineSnapshot
from nbtasks.display.sweeps.chart import curves_html
from nbtasks.display.timeline import timeline_svg
from nbtasks.display.words import SIGNS, signed
from nbtasks.exceptions import NotSentError

SHOWN_RUNNING: Final = 6
SLOW: Final = 2.0  # seconds after which a step with no bar is listed as running
GAP: Final = tag("span.gap", " · ")  # shows only where the style sheet is lost


def pill(state: str) -> Markup:
    return tag(f"span.pill.{state}", signed(state))


def absent_html(absence: Exception) -> Markup:
    title = "Not sent" if isinstance(absence, NotSentError) else "Unknown result"
    return join(heading(title), tag("div.quiet", str(absence)))


def saved_html(
    run: RunSnapshot, timeline: TimelineSnapshot | None = None, brief: bool = False, was_resumed: bool = False
) -> Markup:
    """All of it, for where there is no kernel. `brief` leaves out what another cell shows."""
    parts = [tag("div.heading", tag("b", run.name), " ", pill(run.state)), _when_taken(run, was_resumed)]
    if not brief:
        drawing = drawing_of(run.folded, with_states=True)
        parts.append(with_image_fallback(drawing.svg(run.counts, run.marks), drawing.description))
    parts += [status_html(run, is_live=False), running_html(run)]
    if not brief:
        parts += [failures_html(run, is_live=False), curves_html(run.curves, is_live=False), results_html(run)]
    if timeline:
        chart = with_image_fallback(timeline_svg(timeline), "Timeline")
        parts.append(tag("details.section", tag("summary", "Timeline"), chart))
    return join(parts)


def _when_taken(run: RunSnapshot, was_resumed: bool) -> Markup:
    """A copy may be read at any later time, so one that is not the outcome says how to get that."""
    taken, fetch = f"As of {words.moment(run.taken)}.", tag("code", phrases.fetch_line(run.id))
    if was_resumed:
        return tag("div.quiet", f"{taken} It was resumed since. For the outcome, run ", fetch)
    if run.is_active or run.state in ("interrupted", "in doubt"):
        return tag("div.quiet", f"{taken} For the outcome, run ", fetch)
    if run.cache_hits:  # their ages are counted from then
        return tag("div.quiet", taken)
    return Markup()


def live_title_html(run: RunSnapshot) -> Markup:
    action = None
    if run.is_active:
        action = button("Cancel", {"do": "cancel", "run": run.id}, "corner")
        if run.can_detach:
            action = join(_detach_html(run), " ", action)
    elif run.can_resume:
        action = button("Resume", {"do": "resume", "run": run.id}, "primary")
        if run.state == "in doubt":
            action = join(action, " ", button("Discard", {"do": "cancel", "run": run.id}, "corner"))
    return tag("div.heading.top", tag("b", run.name), " ", pill(run.state), " ", action)


def _detach_html(run: RunSnapshot) -> Markup:
    if run.is_detached:
        return tag("span.quiet.detach", "detached", title="It goes on after this kernel has ended")
    return button("Detach", {"do": "detach", "run": run.id}, "detach", title="Let it go on after this kernel has ended")


def live_drawing_html(run: RunSnapshot) -> Markup:
    svg = drawing_of(run.folded, with_states=True).svg(run.counts, run.marks)
    viewport = tag("div.viewport", svg, tabindex=0, role="group", aria_label="Drawing: arrows pan, + and - zoom")
    zoom = [
        tag("button.button.round", "-", type="button", data_zoom="out", aria_label="Zoom out"),
        tag("button.button.round", "+", type="button", data_zoom="in", aria_label="Zoom in"),
        tag("button.button", "Fit", type="button", data_zoom="fit"),
    ]
    return tag("div.canvas", viewport, tag("div.zoom", zoom))


def status_html(run: RunSnapshot, is_live: bool) -> Markup:
    """The bar, the counts and the warnings."""
    counts = [join(_count(state, run.totals[state]), GAP) for state in SIGNS if run.totals[state]]
    parts = [
        tag("div.whole", _bar(run.totals, run.totals.total())),
        tag("div.tally", counts, tag("span.pace.quiet", " · ".join(phrases.pace(run, with_forecast=is_live)))),
        tag("div", [tag("div.quiet", wait) for wait in phrases.waits(run)]),
        tag("div", list(map(notice, phrases.warnings(run))), tag("div.quiet", phrases.cache_hits(run))),
    ]
    return join(parts)


def _count(state: str, count: int) -> Markup:
    return tag(
        f"span.ink.{state}", f"{SIGNS[state]} {count:,} {state}", data_key=state, **sends({"steps": {"state": state}})
    )


def _bar(counts: Counter[str], total: float) -> Markup:
    shown = [state for state in ("done", "pruned", "failed", "cancelled", "skipped", "running") if counts[state]]
    return tag("div.bar", [tag(f"span.{state}", style=f"width:{100 * counts[state] / total:.1f}%") for state in shown])


def listed_as_running(run: RunSnapshot) -> list[RunningStep]:
    return [step for step in run.running if step.has_reported or step.seconds > SLOW][:SHOWN_RUNNING]


def running_html(run: RunSnapshot, least_rows: int = 0) -> Markup:
    """`least_rows` keeps the page from jumping between two steps."""
    steps = listed_as_running(run)
    rows = max(least_rows, len(steps))
    if run.state != "running" or not rows:
        return Markup()
    return section("Running", tag("div.steps", list(map(_running_step, steps)), style=f"height:{20 * rows}px"))


def _running_step(step: RunningStep) -> Markup:
    meter = tag("span")
    if step.share is not None:
        meter = _bar(Counter(running=round(1000 * step.share)), 1000)
    return join(
        values_html.step_link(step.number, step.label), meter, tag("span.quiet", " · ".join(phrases.progress(step)))
    )


def failures_html(run: RunSnapshot, is_live: bool) -> Markup:
    if not run.failures:
        return Markup()
    first, *others = run.failures
    title = [values_html.step_link(first.number, first.label), " failed"]
    if is_live:
        title.append(debug_button(run.id, first.number))
    parts = [tag("div.label", title), values_html.failure_html(first)]
    if others:
        rows = [(tag("code", other.label), words.one_line(other.message, 200)) for other in others]
        parts.append(table(("Also failed", ""), rows, requests=[{"step": other.number} for other in others]))
    more = run.totals["failed"] - len(run.failures)
    if more > 0:
        parts.append(tag("div.quiet", f"And {more:,} more.", **sends({"steps": {"state": "failed"}})))
    return tag("div.section", parts, data_key="failures")


def debug_button(run: str, number: int) -> Markup:
    return button("Debug", {"do": "debug", "run": run, "step": number})


def results_html(run: RunSnapshot) -> Markup:
    """The output and the value, which can be large and change less often than the rest."""
    parts = []
    if run.output:
        title = "Output" if run.output_is_whole else "Latest output (run.output has it all)"
        parts.append(section(title, values_html.output_html(run.output, labelled=run.totals.total() > 1), key="output"))
    if run.result:
        parts.append(section(phrases.result_title(run), values_html.result_html(run.result)))
    return join(parts)
