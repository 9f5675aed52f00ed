"""The options that `celery worker` and `celery beat` have. Each is honoured, has no effect, or is refused."""

import logging
from collections.abc import Callable
from typing import Any, Final

import click

from nbtasks.cli.options import F
from nbtasks.core import celery_settings

Option = Callable[[Any], Any]

WORKER_HELP: Final = (
    "Celery's options that only tune it are accepted, and have no effect: -E, -O, --without-gossip, --without-mingle, "
    "--without-heartbeat, --prefetch-multiplier and their like."
)
_SEEN: Final = "options without effect"
_FOR_A_SERVICE: Final = "It stays in the foreground and logs to standard error. Leave this to systemd or its like."


def _without_effect(*spellings: str, is_flag: bool = False) -> Option:
    def note(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
        if value:
            ctx.meta.setdefault(_SEEN, []).append(spellings[0])

    return click.option(*spellings, is_flag=is_flag, hidden=True, expose_value=False, callback=note)


def _refused(*spellings: str, advice: str, is_flag: bool = False, unless: tuple[str, ...] = ()) -> Option:
    def refuse(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
        if value and str(value).replace(":", ".") not in unless:  # an empty one, as in --pidfile=, asks for nothing
            raise click.UsageError(f"nbtasks cannot honour Celery's option {spellings[0]}. {advice}")

    return click.option(*spellings, is_flag=is_flag, hidden=True, expose_value=False, callback=refuse)


def _read_pool(ctx: click.Context, parameter: click.Parameter, pool: str | None) -> str | None:
    if pool not in (None, "prefork", "processes", "solo"):
        raise click.BadParameter(f"It must be prefork or solo. {celery_settings.FOR_POOLS}")
    return pool


def _read_autoscale(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    most = text.partition(",")[0].strip()
    if not most.isdecimal() or not int(most):
        raise click.BadParameter("Write the most and the fewest executors, as in 10,3.")
    return int(most)


def _of_a_service(*detach: str) -> list[Option]:
    return [
        _refused(*detach, advice=_FOR_A_SERVICE, is_flag=True),
        _refused("--logfile", "-f", advice=_FOR_A_SERVICE),
        *(_refused(name, advice=_FOR_A_SERVICE) for name in ("--pidfile", "--uid", "--gid", "--umask", "--executable")),
    ]


def _scheduler(*spellings: str) -> Option:
    return _refused(*spellings, advice=celery_settings.FOR_SCHEDULERS, unless=celery_settings.DEFAULT_SCHEDULERS)


def _with(options: list[Option], command: F) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def of_a_worker(command: F) -> F:
    options = [
        click.option("-P", "--pool", callback=_read_pool, help="prefork, or solo for one executor."),
        click.option(
            "--autoscale", metavar="MOST,FEWEST", callback=_read_autoscale, help="Always runs MOST executors."
        ),
        _without_effect("-E", "--task-events", "--events", is_flag=True),
        _without_effect("--without-gossip", is_flag=True),
        _without_effect("--without-mingle", is_flag=True),
        _without_effect("--without-heartbeat", is_flag=True),
        _without_effect("--disable-prefetch", is_flag=True),
        _without_effect("--heartbeat-interval"),
        _without_effect("--prefetch-multiplier"),
        _without_effect("--pool-start-method"),
        _without_effect("--max-memory-per-child"),
        _without_effect("-O", "--optimization"),
        _without_effect("-S", "--statedb"),
        _without_effect("-s", "--schedule", "--schedule-filename"),
        _refused("--time-limit", advice="Use the setting task_time_limit, on senders and workers."),
        _refused("--soft-time-limit", advice="Use the setting task_soft_time_limit, on senders and workers."),
        _refused("--purge", "--discard", advice="Run `nbtasks purge` first.", is_flag=True),
        _scheduler("--scheduler"),
        *_of_a_service("--detach", "-D"),
    ]
    return _with(options, command)


def of_beat(command: F) -> F:
    options = [
        _without_effect("-s", "--schedule"),
        _without_effect("--max-interval"),
        _without_effect("-n", "--hostname"),
        _without_effect("--enable-remote-control", is_flag=True),
        _scheduler("--scheduler", "-S"),
        *_of_a_service("--detach"),
    ]
    return _with(options, command)


def log_those_without_effect() -> None:
    seen = click.get_current_context().meta.get(_SEEN)
    if seen:
        logging.getLogger("nbtasks.worker").info("These options of Celery's have no effect: %s.", ", ".join(seen))
