"""Snapshots of runs, workers and queues as tables, in HTML and in text."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from nbtasks.core.reprs import format_size
from nbtasks.core.tables import Table
from nbtasks.display import words
from nbtasks.display.markup import button, heading, join, section, table, tag
from nbtasks.display.overview import Overview, RunRow, WorkerRow


def _status(run: RunRow) -> str:
    if run.seconds is None:
        return f"{run.state}, {run.percent_ended}%"
    return run.state


def _status_html(run: RunRow) -> Markup:
    status = tag(f"span.ink.{run.state}", f"{words.SIGNS[run.state]} {_status(run)}")
    if not run.marks:
        return status
    return join(status, " ", tag("div.quiet", run.marks))  # beside it, they would make all other columns wrap


def _with_marks(status: str, run: RunRow) -> str:
    return f"{status} ({run.marks})" if run.marks else status


def _took(run: RunRow) -> str:
    return "" if run.seconds is None else words.duration(run.seconds)


def _busy(worker: WorkerRow) -> str:
    if worker.steps_out is not None:
        return f"{words.counted(worker.steps_out, 'step')} handed over"
    return f"{worker.busy} of {worker.executors} busy"


def _as_of(taken: float, is_live: bool) -> str:
    return "" if is_live else f"as of {words.moment(taken)}"


def runs_html(runs: Sequence[RunRow], taken: float, is_live: bool = False, if_empty: str = "") -> Markup:
    columns = ["", "Run", "State", "Sent", "Took", "Size", "Notebook", "Id"]
    rows: list[list[Any]] = []
    for run in runs:
        sent, size, id = words.age(run.sent, taken), format_size(run.size), tag("code.quiet", run.id)
        rows.append([run.place, run.name, _status_html(run), sent, _took(run), size, run.notebook, id])
    if len({run.notebook for run in runs}) < 2:
        for row in (columns, *rows):
            del row[-2]
    hint = "newest first: app.runs()[0] shows, gives and resumes the first" if runs else ""
    tick = next((run.name for run in runs if run.is_tick), None)
    if tick:  # row numbers shift with each tick
        hint = f"newest first: app.runs()[{tick!r}] shows, gives and resumes that tick"
    opening = [{"open": run.id} for run in runs]
    return join(heading("Runs", hint, _as_of(taken, is_live)), table(columns, rows, if_empty or "None yet.", opening))


def runs_text(runs: Sequence[RunRow], whole: bool) -> str:
    if not runs:
        return "<no runs>"
    columns = ["", "run", "state"]
    rows: list[list[Any]] = [[run.place, run.name, _with_marks(run.state, run)] for run in runs]
    if whole:
        columns += ["ended", "sent", "took", "size", "id"]
        for row, run in zip(rows, runs, strict=True):
            row += [f"{run.percent_ended}%", words.age(run.sent), _took(run), format_size(run.size), run.id]
    return repr(Table("", columns, rows))


def overview_html(overview: Overview, is_live: bool = False, only_worker: str | None = None) -> Markup:
    workers = table(
        ("Worker", "State", "Executors", "Queues"),
        [(worker.name, worker.state, _busy(worker), worker.queues) for worker in overview.workers],
        overview.without_workers,
        [{"worker": worker.id} for worker in overview.workers],
    )
    queues = table(("Queue", "Ready", "Served by"), [(name, f"{n:,}", by) for name, n, by in overview.queues])
    return join(
        heading(overview.title, overview.where, _as_of(overview.taken, is_live)),
        tag("div.columns", section("Workers", workers), section("Queues", queues)),
        section("Runs", _listed_runs(overview, only_worker)),
    )


def _listed_runs(overview: Overview, only_worker: str | None) -> list[Markup]:
    runs, empty, parts = overview.runs, "None yet.", []
    for worker in overview.workers:
        if worker.id == only_worker:
            runs, empty = [run for run in runs if run.id in worker.runs], "It is idle."
            parts.append(button(f"Only on {worker.name} ✕", {"worker": None}, "chip", title="Show all runs"))
    rows = [
        (run.name, _status_html(run), run.executors or "", words.age(run.sent, overview.taken), _took(run))
        for run in runs
    ]
    parts.append(table(("Run", "State", "Executors", "Sent", "Took"), rows, empty, [{"open": run.id} for run in runs]))
    if overview.more_running:
        parts.append(tag("div.quiet", f"And at least {overview.more_running:,} more that have not ended."))
    if overview.elsewhere:
        parts.append(tag("div.quiet", overview.elsewhere))
    return parts


def overview_text(overview: Overview) -> str:
    workers, runs = f"Workers: {overview.without_workers}", "No runs yet."
    if overview.workers:
        rows: list[list[Any]] = [[it.name, it.state, _busy(it), it.queues] for it in overview.workers]
        workers = repr(Table("", ["worker", "state", "executors", "queues"], rows))
    if overview.runs:
        rows = [
            [run.name, _with_marks(_status(run), run), words.age(run.sent, overview.taken)] for run in overview.runs
        ]
        runs = repr(Table("", ["run", "state", "sent"], rows))
    queues = repr(Table("", ["queue", "ready", "served by"], [list(queue) for queue in overview.queues]))
    return "\n\n".join(filter(None, [workers, queues, runs, overview.elsewhere]))
