"""The HTML of each public object."""

import functools
import inspect
import time
from typing import Any

from markupsafe import Markup

from nbtasks.app import App, Runs
from nbtasks.canvas import Canvas
from nbtasks.core.routing import Router
from nbtasks.display import overview, overview_html
from nbtasks.display.drawings.layout import digraph
from nbtasks.display.drawings.painting import Drawing
from nbtasks.display.drawings.sketching import fold_canvas
from nbtasks.display.markup import facts, heading, join, notice, section, table, tag, with_image_fallback
from nbtasks.display.run_html import absent_html, saved_html
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.words import counted, one_line
from nbtasks.engine import engine_of
from nbtasks.exceptions import NbtasksError, NotSentError, UnknownResultError
from nbtasks.results import AsyncResult
from nbtasks.tasks.internals import parameters_of
from nbtasks.tasks.options import TASK_OPTIONS
from nbtasks.tasks.registry import Registry
from nbtasks.tasks.remote import RemoteTask
from nbtasks.tasks.task import Task


def digraph_of(source: Canvas[Any] | AsyncResult[Any]) -> Any:
    if isinstance(source, Canvas):
        return digraph(fold_canvas(source), {})
    run = SnapshotReader(source).run(with_results=False)
    return digraph(run.folded, run.counts)


@functools.singledispatch
def html_of(shown: Any) -> Markup:
    """Anything else is a table, or has one."""
    found = shown.table() if hasattr(shown, "table") else shown
    rows = table(found.columns, [[_cell(cell) for cell in row] for row in found.rows])
    if found.title:
        return join(heading(found.title), rows)
    return rows


def _cell(value: Any) -> str:
    return "" if value is None else str(value)


@html_of.register(Canvas)
def _canvas(canvas: Canvas[Any]) -> Markup:
    try:
        drawing = Drawing(fold_canvas(canvas), with_states=False)
    except NbtasksError as error:  # it may be one that is still being built
        return join(tag("code", repr(canvas)), notice(f"It cannot be sent as it is. {error}"))
    return with_image_fallback(drawing.svg({}, {}), drawing.description)


@html_of.register(AsyncResult)
def _result(result: AsyncResult[Any]) -> Markup:
    try:
        snapshots = SnapshotReader(result)
        run = snapshots.run()
        return saved_html(run, snapshots.timeline_to_save())
    except (NotSentError, UnknownResultError) as absence:
        return absent_html(absence)


@html_of.register
def _runs(runs: Runs) -> Markup:
    return overview_html.runs_html(overview.read_runs(runs), time.time())


@html_of.register
def _app(app: App) -> Markup:
    conf = app.conf
    try:
        where = repr(engine_of(app).address) if conf.broker_url else "none: a private store, and local workers"
    except NbtasksError as error:
        where = str(error)
    changed = {name: value for name, value in conf.changed().items() if name != "home"}  # notebooks get shared
    settings = [(name, tag("code", one_line(repr(value), 120))) for name, value in changed.items()]
    names = list(app.tasks)
    tasks = ", ".join(names[:12])
    if len(names) > 12:
        tasks += f" and {len(names) - 12:,} more"
    rows = [("Broker", where), ("Secret", "set" if conf.secret else None), ("Tasks", tasks or "none yet"), *settings]
    return join(heading(app.main or "__main__", "app"), facts(rows))


def _route(task: Task[Any, Any]) -> tuple[str, str]:
    """Its queue, and why."""
    try:
        route = task._route({}) if isinstance(task, RemoteTask) else task.app.router.explain(task)
    except Exception as error:  # also from a router function that needs the arguments
        return "?", str(error) if isinstance(error, NbtasksError) else "depends on the arguments"
    return route.queue, f"priority {route.priority}, chosen by {route.reason}"


def _summary(task: Task[Any, Any]) -> str:
    doc = task.__doc__ if task._internals.function else vars(type(task)).get("__doc__")
    return inspect.cleandoc(doc).partition("\n\n")[0] if isinstance(doc, str) else ""


@html_of.register(Task)
def _task(task: Task[Any, Any]) -> Markup:
    own = [name for name in TASK_OPTIONS if name in vars(task) and name not in ("name", "queue", "priority")]
    options = [(name, tag("code", one_line(repr(getattr(task, name)), 120))) for name in own]
    queue, why = _route(task)
    return join(
        tag(
            "div.heading",
            tag("b", task.name),
            tag("code", str(parameters_of(task) or "(…)")),
            " ",
            tag("span.quiet", "task"),
        ),
        tag("div", _summary(task)),
        facts([("Queue", join(queue, " ", tag("span.quiet", f"({why})"))), *options]),
    )


@html_of.register
def _registry(registry: Registry) -> Markup:
    rows = [
        (
            tag("code", f"{name}{parameters_of(task) or '(…)'}"),
            _route(task)[0],
            one_line(" ".join(_summary(task).split()), 80),
        )
        for name, task in registry.items()
    ]
    return join(heading(counted(len(rows), "task")), table(("Task", "Queue", ""), rows, ""))


@html_of.register
def _router(router: Router) -> Markup:
    rules = [(str(rule), _destination(rule.route)) for rule in router.rules]
    rules.append(("anything else that names no queue", f"queue {router.default_queue}"))
    parts = [heading("Routes", "the first rule that matches decides"), table(("Tasks", "Go to"), rules)]
    tasks = [(task.name, *_route(task)) for task in router._tasks()]
    if tasks:
        parts.append(section("Each task's queue", table(("Task", "Queue", "Why"), tasks)))
    if len(router.bindings) > 1:
        parts.append(section("Queues", table(("Queue", "Exchange", "Type", "Key"), router.bindings)))
    return join(parts)


def _destination(route: Any) -> str:
    if not route:
        return "what it returns"
    return ", ".join(f"{name} {value}" for name, value in route.items())
