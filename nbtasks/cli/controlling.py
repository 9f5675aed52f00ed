"""The subcommands for remote control."""

from collections.abc import Callable
from typing import Any, Final

import click

from nbtasks.cli.calling import find_handle
from nbtasks.cli.options import Duration, F, app_options, brokered_app, emit, load_app, names
from nbtasks.control.control import PATIENCE, Answers, Replies
from nbtasks.core.tables import Table
from nbtasks.engine import engine_of

QUESTIONS: Final = ("active", "scheduled", "registered", "active_queues", "stats", "ping")


def destination_options(command: F) -> F:
    destination = click.option(
        "-d", "--destination", multiple=True, callback=names, help="Only these workers; * matches."
    )
    timeout = click.option("-t", "--timeout", type=Duration(), default=PATIENCE, help="How long to wait.")
    return destination(timeout(app_options(command)))


def _print_replies(replies: Answers | Replies) -> None:
    if not replies:
        raise click.ClickException("No worker replied.")
    emit(replies, replies.table())
    if isinstance(replies, Replies) and any("error" in reply for each in replies for reply in each.values()):
        raise SystemExit(1)


@click.command()
@destination_options
def status(destination: list[str], timeout: float) -> None:
    """List the workers that answer, and the steps that wait in each queue."""
    app, _ = brokered_app()
    stats = app.control.inspect(destination, timeout).stats()
    waiting = engine_of(app).connection.store.queues()
    text = str(stats.table())
    if waiting:
        depths = Table("", ["queue", "waiting"], [list(each) for each in sorted(waiting.items())])
        text += f"\n\n{depths}"
    emit({"workers": stats, "queues": waiting}, text)
    if not stats:
        raise click.ClickException("No worker replied.")


@click.command()
@click.argument("question", type=click.Choice(QUESTIONS))
@destination_options
def inspect(question: str, destination: list[str], timeout: float) -> None:
    """Ask the workers what they are doing."""
    app, _ = brokered_app()
    ask = getattr(app.control.inspect(destination, timeout), question)
    _print_replies(ask())


@click.group()
@destination_options
def control(destination: list[str], timeout: float) -> None:
    """Tell the workers what to do."""


def _add_control_command(name: str, text: str, *arguments: Callable[[Any], Any]) -> None:
    def send(destination: list[str], timeout: float, **values: Any) -> None:
        outer = click.get_current_context().parent
        assert outer
        destination += outer.params["destination"]
        if timeout == PATIENCE:
            timeout = outer.params["timeout"]
        app, _ = brokered_app()
        _print_replies(getattr(app.control, name)(**values, destination=destination, timeout=timeout))

    command = destination_options(send)
    for argument in reversed(arguments):
        command = argument(command)
    control.command(name, help=text)(command)


_count = click.argument("n", type=click.IntRange(1), default=1)
_add_control_command("ping", "See who answers.")
_add_control_command("add_consumer", "Start serving a queue.", click.argument("queue"))
_add_control_command("cancel_consumer", "Stop serving a queue.", click.argument("queue"))
_add_control_command("pool_grow", "Start more executors.", _count)
_add_control_command("pool_shrink", "Stop executors, once their steps have ended.", _count)
_add_control_command("shutdown", "Let running steps finish, and stop.")


@control.command("rate_limit")
@click.argument("task")
@click.argument("rate")
@app_options
def rate_limit(task: str, rate: str) -> None:
    """Limit a task across all workers, as in 10/s. 0 lifts its limit, and "default" brings back its own."""
    app, _ = brokered_app()
    _print_replies(app.control.rate_limit(task, None if rate == "default" else rate))


@control.command()
@click.argument("task")
@click.argument("limit")
@app_options
def concurrency(task: str, limit: Any) -> None:
    """Set how many of a task's steps run at once, across all workers. "default" brings back its own limit."""
    app, _ = brokered_app()
    _print_replies(app.control.concurrency(task, None if limit == "default" else limit))


@control.command()
@click.argument("ids", nargs=-1, required=True)
@click.option("--terminate", is_flag=True, help="Also kill the steps that are running.")
@app_options
def revoke(ids: tuple[str, ...], terminate: bool) -> None:
    """Stop runs or steps, by their ids or a run's name. It needs no broker, so it also stops a detached run."""
    app, _ = load_app()
    app.control.revoke([find_handle(app, id) for id in ids], terminate=terminate)
    emit({"revoked": ids}, f"Revoked {', '.join(ids)}.")


@click.command()
@click.option("-Q", "--queues", multiple=True, callback=names, help="[default: all]")
@click.option("-f", "--force", is_flag=True, help="Do not ask.")
@app_options
def purge(queues: list[str], force: bool) -> None:
    """Revoke the steps that wait in queues."""
    app, _ = brokered_app()
    if not force:
        which = ", ".join(queues) or "every queue"
        click.confirm(f"Revoke all that waits in {which} at {engine_of(app).address!r}?", abort=True, err=True)
    count = sum(map(app.control.purge, queues)) if queues else app.control.purge()
    noun = "step" if count == 1 else "steps"
    emit({"purged": count}, f"Revoked {count:,} waiting {noun}.")
