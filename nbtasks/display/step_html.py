"""One step's snapshot as HTML."""

from markupsafe import Markup

from nbtasks.core.reprs import format_size
from nbtasks.display import values_html, words
from nbtasks.display.markup import button, facts, section, tag
from nbtasks.display.run_html import debug_button, pill
from nbtasks.display.snapshot import StepSnapshot
from nbtasks.display.sweeps.chart import chart_svg, prune_button

SHOWN_ATTEMPTS = 20


def step_html(step: StepSnapshot) -> Markup:
    parts = [_heading(step)]
    if step.failure and step.failure.number == step.number:
        parts.append(section("Error", values_html.failure_html(step.failure)))
    elif step.failure:
        cause = values_html.step_link(step.failure.number, step.failure.label)
        parts.append(section("Skipped because of", cause, f": {step.failure.message}"))
    if step.arguments:
        rows = [(name, tag("pre", text)) for name, text in step.arguments]
        parts.append(section("Arguments", tag("div.panel", facts(rows))))
    if step.explanation:
        parts.append(section("Why", tag("div.panel", tag("pre", step.explanation))))
    if step.earlier_errors:
        errors = "\n".join(step.earlier_errors[-SHOWN_ATTEMPTS:])
        parts.append(section("Earlier attempts", tag("div.panel", tag("pre", errors))))
    if step.charts:
        parts.append(section("Metrics", tag("div.charts", [chart_svg(it, has_legend=False) for it in step.charts])))
    if step.output:
        parts.append(section("Output", values_html.output_html(step.output, labelled=False)))
    if step.result:
        parts.append(section("Result", values_html.result_html(step.result)))
    parts.append(tag("div.section", _facts(step)))
    return tag("div.details", parts, data_key=step.number)


def _heading(step: StepSnapshot) -> Markup:
    action = None
    if step.state == "failed":
        action = debug_button(step.run, step.number)
    elif step.state not in words.ENDED:
        action = button("Cancel this step", {"do": "cancel", "run": step.run, "step": step.number})
    prune = prune_button(step.run, step.number) if step.can_prune else None
    close = button("✕", {"step": None}, "round.corner", aria_label="Close the step")
    return tag("div.heading.top", tag("code", step.label), " ", pill(step.state), " ", action, prune, close)


def _facts(step: StepSnapshot) -> Markup:
    rows: list[tuple[str, object]] = [
        ("Task", step.task),
        ("Queue", f"{step.queue}, priority {step.priority}"),
        ("Needs", step.needs),
        ("Worker", step.worker),
        ("Attempts", step.attempts or None),
    ]
    if step.due_in is not None:
        rows.append(("Due", f"in {words.rough_duration(step.due_in)}"))
    if step.started:
        rows.append(("Started", words.moment(step.started)))
    if step.seconds:
        rows.append(("Time", words.duration(step.seconds)))
    if step.peak_memory:
        rows.append(("Peak memory", format_size(step.peak_memory)))
    rows += [("Marks", step.marks), ("Id", tag("code", step.id))]
    return facts(rows)
