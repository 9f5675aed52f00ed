"""The subcommands that send a task, read what became of it, and resume or keep it."""

import json
from datetime import datetime
from typing import Any

import click

from nbtasks.app import App
from nbtasks.cli.options import Duration, app_options, brokered_app, emit, load_app
from nbtasks.core.tables import Table, printable
from nbtasks.engine import engine_of
from nbtasks.exceptions import StaleDataError, UnknownResultError
from nbtasks.results import AsyncResult, detaching, listing, reference_of
from nbtasks.runs import ticks


def find_handle(app: App, id_or_name: str) -> AsyncResult[Any]:
    handle = app.AsyncResult(id_or_name)
    try:
        reference_of(handle).reader.info()
    except UnknownResultError as no_such_id:
        try:
            return app.runs(0)[id_or_name]
        except UnknownResultError as no_such_name:
            raise UnknownResultError(f"{no_such_id} {no_such_name}") from None
    return handle


def _json_reader(kind: type, example: str) -> Any:
    def read(ctx: click.Context, parameter: click.Parameter, text: str) -> Any:
        try:
            value = json.loads(text)
        except ValueError:
            value = None
        if not isinstance(value, kind):
            raise click.BadParameter(f"Write it as JSON, such as '{example}'.")
        return value

    return read


def _read_datetime(ctx: click.Context, parameter: click.Parameter, text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise click.BadParameter("Write it as 2030-01-31T09:00:00+00:00.") from None


@click.command()
@click.argument("task")
@click.option("-a", "--args", default="[]", callback=_json_reader(list, "[1, 2]"), help="A JSON list.")
@click.option("-k", "--kwargs", default="{}", callback=_json_reader(dict, '{"x": 1}'), help="A JSON object.")
@click.option("--queue")
@click.option("--exchange")
@click.option("--routing-key")
@click.option("--priority", type=int, help="0 (first) to 9.")
@click.option("--countdown", type=Duration(), help="How long before it may start: 90, 5min, 2h.")
@click.option("--eta", callback=_read_datetime, help="When it may start, in ISO 8601.")
@click.option("--expires", type=Duration(), help="After how long it may no longer start.")
@click.option("--name", help="A name for the run, which also keeps it from expiring.")
@click.option("-w", "--wait", is_flag=True, help="Print its result instead of its id.")
@app_options
def call(task: str, args: list[Any], kwargs: dict[str, Any], wait: bool, **options: Any) -> None:
    """Send a task by its name, and print its id."""
    app, _ = brokered_app(with_tasks=True)
    _print_id_or_result(app.signature(task, args, kwargs).apply_async(**options), wait)


def _print_id_or_result(handle: AsyncResult[Any], wait: bool) -> None:
    if wait:
        _print_result(handle, None)
    else:
        emit({"id": handle.id}, handle.id)


@click.command()
@click.argument("id")
@click.option("-t", "--timeout", type=Duration(), help="How long to wait. [default: until it ends]")
@app_options
def result(id: str, timeout: float | None) -> None:
    """Wait for a run or a step, and print its value. A failure prints its traceback, and exits with 1.

    ID may be a run's name.
    """
    app, _ = load_app()
    _print_result(find_handle(app, id), timeout)


def _print_result(handle: AsyncResult[Any], timeout: float | None) -> None:
    value = handle.get(timeout, propagate=False)
    data = {"id": handle.id, "state": handle.state, "result": value, "traceback": handle.traceback}
    if handle.successful():
        emit(data, repr(value))
    else:
        emit(data, "\n".join(map(printable, (handle.traceback or repr(value)).splitlines())))
        raise SystemExit(1)


@click.command()
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@click.option("--name", help="Only those with this name; * matches.")
@click.option("--state", metavar="STATE", help=f"Only those that are {', '.join(listing.STATES)}.")
@click.option("--entry", metavar="NAME", help="Only the ticks of this schedule entry.")
@app_options
def runs(limit: int, name: str | None, state: str | None, entry: str | None) -> None:
    """List the runs in the store, newest first."""
    app, _ = load_app()
    columns = ["id", "name", "state", "steps", "open", "failed", "sent"]
    found, rows = [], []
    at_work = {claim.run for lease in engine_of(app).connection.store.leases() for claim in lease.claims}
    for handle in app.runs(limit, name=name, state=state, entry=entry):
        run = engine_of(app).connection.store.run(reference_of(handle).place.run)
        if run:
            sent = datetime.fromtimestamp(int(run.created)).astimezone()
            counts = {"steps": run.total, "open": run.open, "failed": run.failed}
            marks = {"kept": bool(run.kept), "detached": detaching.is_detached(run)}
            shown = ticks.name_of(run, engine_of(app).connection.codec)
            now = handle.state
            if now == "PENDING" and run.total > 1 and (run.open < run.total or run.id in at_work):
                now = "STARTED"  # a handle speaks for the last step alone
            found.append({"id": handle.id, "name": shown, "state": now, **counts, "sent": sent, **marks})
            rows.append([*(found[-1][column] for column in columns), listing.marks_of(run)])
    emit(found, Table("", [*columns, ""], rows))
    moved = "" if found else engine_of(app).about_moved_runs()
    if moved:
        click.echo(moved, err=True)


@click.command()
@click.argument("id")
@click.option("--stale/--no-stale", default=None, help="Run again, or keep, finished steps whose inputs have changed.")
@click.option("--allow-failures", is_flag=True, help="Leave failed members out of their groups, and go on.")
@click.option("-w", "--wait", is_flag=True, help="Print its result instead of its id.")
@app_options
def resume(id: str, stale: bool | None, allow_failures: bool, wait: bool) -> None:
    """Run again what failed, was cancelled or was interrupted, or send a run in doubt. ID may be a run's name.

    With no broker and no --wait, the run is detached: local workers stay until it ends.
    """
    app, _ = load_app(with_tasks=True)
    handle = find_handle(app, id)
    try:
        handle.resume(stale=stale, allow_failures=allow_failures)
    except StaleDataError as refusal:
        message = str(refusal).replace("resume(stale=True)", "--stale").replace("resume(stale=False)", "--no-stale")
        raise click.ClickException(message) from None
    if not wait and engine_of(app).connection.pool.is_local:
        handle.detach()
    _print_id_or_result(handle, wait)


@click.command()
@click.argument("id")
@click.option("--undo", is_flag=True, help="Let it expire again, also if it has a name.")
@app_options
def keep(id: str, undo: bool) -> None:
    """Save a run from expiry and from `clean`. ID may be a run's name."""
    app, _ = load_app()
    handle = find_handle(app, id).keep(not undo)
    emit({"id": handle.id, "kept": not undo}, f"Run {handle.id} {'is no longer' if undo else 'is'} kept.")
