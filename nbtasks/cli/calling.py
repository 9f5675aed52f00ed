"""The subcommands that send a task and read what became of it."""

import json
from datetime import datetime
from typing import Any

import click

from nbtasks.cli.options import Duration, app_options, brokered_app, emit, load_app
from nbtasks.core.tables import Table, printable
from nbtasks.engine import engine_of
from nbtasks.results import AsyncResult, reference_of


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
@click.argument("name")
@click.option("-a", "--args", default="[]", callback=_json_reader(list, "[1, 2]"), help="A JSON list.")
@click.option("-k", "--kwargs", default="{}", callback=_json_reader(dict, '{"x": 1}'), help="A JSON object.")
@click.option("--queue")
@click.option("--exchange")
@click.option("--routing-key")
@click.option("--priority", type=int, help="0 (first) to 9.")
@click.option("--countdown", type=Duration(), help="How long before it may start: 90, 5min, 2h.")
@click.option("--eta", callback=_read_datetime, help="When it may start, in ISO 8601.")
@click.option("--expires", type=Duration(), help="After how long it may no longer start.")
@click.option("-w", "--wait", is_flag=True, help="Print its result instead of its id.")
@app_options
def call(name: str, args: list[Any], kwargs: dict[str, Any], wait: bool, **options: Any) -> None:
    """Send a task by its name, and print its id."""
    app, _ = brokered_app(with_tasks=True)
    handle = app.send_task(name, args, kwargs, **{key: value for key, value in options.items() if value is not None})
    if wait:
        _print_result(handle, None)
    else:
        emit({"id": handle.id}, handle.id)


@click.command()
@click.argument("id")
@click.option("-t", "--timeout", type=Duration(), help="How long to wait. [default: until it ends]")
@app_options
def result(id: str, timeout: float | None) -> None:
    """Wait for a run or a step, and print its value. A failure prints its traceback, and exits with 1."""
    app, _ = load_app()
    _print_result(app.AsyncResult(id), timeout)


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
@app_options
def runs(limit: int) -> None:
    """List the runs in the store, newest first."""
    app, _ = load_app()
    found = []
    for handle in app.runs(limit):
        run = engine_of(app).connection.store.run(reference_of(handle).place.run)
        if run:
            sent = datetime.fromtimestamp(int(run.created)).astimezone()
            counts = {"steps": run.total, "open": run.open, "failed": run.failed}
            found.append({"id": handle.id, "name": run.name, "state": handle.state, **counts, "sent": sent})
    columns = ["id", "name", "state", "steps", "open", "failed", "sent"]
    emit(found, Table("", columns, [list(run.values()) for run in found]))
