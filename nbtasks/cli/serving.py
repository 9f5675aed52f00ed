"""The subcommands that keep running: `worker` and `beat`."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Final

import click

from nbtasks.cli import celery_flags
from nbtasks.cli.options import Duration, app_options, brokered_app, names
from nbtasks.engine import engine_of
from nbtasks.store.opening import tell_of_runs_left_behind

LEVELS: Final = ("debug", "info", "warning", "error", "critical", "fatal")
STOP_SIGNALS: Final = signal.SIGTERM, signal.SIGINT

log_level = click.option(
    "-l", "--loglevel", type=click.Choice(LEVELS, case_sensitive=False), default="info", show_default=True
)


def _start_logging(name: str) -> int:
    from nbtasks.worker.logs import set_up_command

    level = logging.getLevelNamesMapping()[name.upper()]
    set_up_command(level)
    return level


def _on_stop(action: Callable[[], None]) -> None:
    """Through a socket, since a signal that lands in another thread does not wake the main one for its handler."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def listen() -> None:
        with reader, writer:
            while True:
                if reader.recv(1)[0] in STOP_SIGNALS:
                    action()

    threading.Thread(target=listen, daemon=True).start()


@click.command(epilog=celery_flags.WORKER_HELP)
@click.option("-c", "--concurrency", type=click.IntRange(1), help="Executors. [default: one for each core]")
@click.option("-Q", "--queues", multiple=True, callback=names, help="[default: the default and the declared ones]")
@click.option("-X", "--exclude-queues", multiple=True, callback=names, help="Queues to leave out.")
@click.option("--capacity", multiple=True, metavar="NAME=AMOUNT", help="For steps' needs, such as gpu=2.")
@click.option("-n", "--hostname", "--name", "name", default="nbtasks@%h", help="Its name. %h, %n and %d are filled in.")
@click.option("-I", "--include", multiple=True, callback=names, help="More modules to import tasks from.")
@click.option("--max-tasks-per-child", type=click.IntRange(1), help="Replace an executor after this many steps.")
@click.option("-B", "--beat", "with_beat", is_flag=True, help="Also send the periodic tasks.")
@click.option(
    "--exit-when-idle",
    type=Duration(),
    is_flag=False,
    flag_value="10s",
    metavar="[TIME]",
    help="Exit after this long with no step to run and none on its way. [alone: 10s]",
)
@log_level
@celery_flags.of_a_worker
@app_options
def worker(
    concurrency: int | None,
    queues: list[str],
    exclude_queues: list[str],
    capacity: list[str],
    name: str,
    include: list[str],
    max_tasks_per_child: int | None,
    with_beat: bool,
    exit_when_idle: float | None,
    loglevel: str,
    pool: str | None,
    autoscale: int | None,
) -> None:
    """Run steps. SIGTERM or Ctrl-C lets running steps finish; a second one hands them back and stops now."""
    from nbtasks.worker import fleet
    from nbtasks.worker.supervising import idling

    if include:  # through the environment, since each executor loads the app anew
        os.environ["NBTASKS_INCLUDE"] = ",".join([os.environ.get("NBTASKS_INCLUDE", ""), *include]).lstrip(",")
    app, home = brokered_app(with_tasks=True)
    config = fleet.configure(app, name, queues, exclude_queues, capacity)
    config.app = home
    config.log_level = _start_logging(loglevel)
    config.concurrency = 1 if pool == "solo" else autoscale or concurrency or config.concurrency
    celery_flags.log_those_without_effect()
    tell_of_runs_left_behind(config.address, app.conf)
    config.max_tasks_per_child = max_tasks_per_child or config.max_tasks_per_child
    running = fleet.Worker(app, config, with_beat)
    _on_stop(running.stop_soon)
    if exit_when_idle is not None:
        idling.stop_when_idle(running.supervisor, exit_when_idle, running.stop_soon)
    running.run()


@click.command()
@log_level
@celery_flags.of_beat
@app_options
def beat(loglevel: str) -> None:
    """Send the app's periodic tasks when they are due."""
    app, _ = brokered_app(with_tasks=True)
    _start_logging(loglevel)
    celery_flags.log_those_without_effect()
    engine_of(app).connection.store.workers()  # fail now if it cannot be reached
    stop = threading.Event()
    _on_stop(stop.set)
    app.schedule.run(stop)
