"""`%nbtasks` and its subcommands."""

import inspect
import shlex
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from nbtasks import display
from nbtasks.app import App
from nbtasks.control import purging
from nbtasks.core import needs
from nbtasks.core.capacity import check_gpus, find_capacity
from nbtasks.core.settings import checked
from nbtasks.display.overview import about_local_runs, read_overview
from nbtasks.display.overview_html import overview_text
from nbtasks.display.words import counted
from nbtasks.engine import engine_of
from nbtasks.exceptions import NbtasksError, suggestion
from nbtasks.local.workers import LocalWorkers
from nbtasks.notebook import dask_magic, disk


class Magic:
    def __init__(self, find_app: Callable[[], App]) -> None:
        self._find_app = find_app

    def nbtasks(self, line: str) -> Any:
        """Look at and steer the notebook's app.

        %nbtasks                  a live dashboard of workers, queues and runs
        %nbtasks workers [N]      say, or set, how many local executors there are; gpu=2 and the like, their capacity
        %nbtasks runs [N]         the latest runs, as a table of handles; name=sweep-*, state=failed and entry= filter
        %nbtasks routes           which task goes to which queue
        %nbtasks purge [QUEUE]    cancel this notebook's waiting steps, in one queue or in all; --all takes anyone's
        %nbtasks disk             this user's stores, with their folders and sizes
        %nbtasks clean --older 7d  delete old runs, except kept, named and unfinished ones
        %nbtasks connect URL      use a broker's workers, not local ones
        %nbtasks connect CLIENT   use the workers of the Dask client in that variable
        %nbtasks disconnect       use local workers again
        """
        try:
            name, *words = shlex.split(line) or [""]
        except ValueError as error:
            raise UsageError(f"%nbtasks cannot read its arguments: {error}.") from None
        if name not in _COMMANDS:
            known = f" It has {', '.join(filter(None, _COMMANDS))}."
            raise UsageError(f"%nbtasks has no such command.{suggestion(name, _COMMANDS) or known}")
        command, app = _COMMANDS[name], self._find_app()
        try:
            inspect.signature(command).bind(app, *words)
        except TypeError:
            usage = next(row for row in str(Magic.nbtasks.__doc__).splitlines() if f"%nbtasks {name}" in row)
            raise UsageError(f"Write: {usage.strip().partition('  ')[0]}") from None
        try:
            return command(app, *words)
        except NbtasksError as error:  # a traceback would show the line, and a URL's password with it
            raise UsageError(str(error)) from None


def _dashboard(app: App) -> None:
    overview = read_overview(app)  # a store that cannot be reached is an error here, not a notice in the view
    if display.in_kernel():
        from nbtasks.display import dashboard

        dashboard.show(app)
    else:
        print(overview_text(overview))


def _count(word: str, what: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise UsageError(f"The number of {what} must be a whole number from 1 up, not {word!r}.")
    return int(word)


def _workers(app: App, *words: str) -> None:
    if app.conf.broker_url:
        raise UsageError(
            "This app uses a broker, whose workers are started with `nbtasks worker -c N`. "
            "`%nbtasks disconnect` goes back to local ones."
        )
    counts, amounts = [word for word in words if "=" not in word], [word for word in words if "=" in word]
    if len(counts) > 1:
        raise UsageError("Write: %nbtasks workers [N] [gpu=2 ...]")
    settings: dict[str, Any] = {}
    if counts:
        settings["worker_concurrency"] = _count(counts[0], "workers")
    if amounts:
        given = checked("worker_capacity", ",".join(amounts), needs.read_capacity)
        settings["worker_capacity"] = {**(app.conf.worker_capacity or {}), **given}
        check_gpus(needs.declared_here(settings["worker_capacity"]))
    if settings:
        app.conf.update(settings)
    workers = engine_of(app).connection.pool
    assert isinstance(workers, LocalWorkers)
    workers.resize()
    print(f"{counted(workers.concurrency, 'local executor')}.")
    if amounts or not counts:
        print(f"Their capacity is {needs.describe(find_capacity(workers.capacity).amounts, is_capacity=True)}.")


def _runs(app: App, *words: str) -> Any:
    filters = dict(word.split("=", 1) for word in words if "=" in word)
    counts = [word for word in words if "=" not in word] or ["50"]
    known = [name for name in inspect.signature(app.runs).parameters if name != "limit"]
    if len(counts) > 1 or filters.keys() - known:
        raise UsageError(f"Write: %nbtasks runs [N] {' '.join(f'[{name}=…]' for name in known)}")
    return app.runs(_count(counts[0], "runs"), **filters)


def _purge(app: App, *words: str) -> None:
    queues = [word for word in words if word != "--all"]
    if len(queues) > 1 or any(queue.startswith("-") for queue in queues):
        raise UsageError("Write: %nbtasks purge [QUEUE] [--all]")
    queue = queues[0] if queues else None
    purged = purging.purge(engine_of(app).connection, queue, everyone="--all" in words)
    print(f"Cancelled {counted(purged.steps, 'waiting step')}.")
    if purged.spared_runs:
        runs = counted(purged.spared_runs, "unfinished run")
        print(f"Left {runs} that others sent. With --all, their waiting steps are cancelled too.")


def _connect(app: App, url: str) -> None:
    if url.isidentifier():
        dask_magic.connect(app, url)
        return
    engine = engine_of(app)
    connection = engine.connect(url)
    address, workers = engine.address, connection.store.workers()
    print(f"Connected to {address!r}, which has {counted(len(workers), 'worker')}.")
    _leave_local_workers(app)
    if not engine.is_the_notebooks and "schedule" in vars(app):
        print("With a broker, this app's schedule is fired by `nbtasks beat`, and no longer by this notebook.")
    if address.folder and not address.backend:
        print(
            f"With no backend, workers must be on this machine and have --app-name {address.main}. "
            "For others, set app.conf.result_backend and their --backend to the same Redis URL."
        )
    if not connection.codec.can_pickle:
        print(
            "No secret is set, so tasks that are defined in cells cannot be sent, and values must be JSON. "
            "Set app.conf.secret, or NBTASKS_SECRET before the kernel starts, to the workers' secret."
        )


def _leave_local_workers(app: App) -> None:
    """Those with nothing to do give their memory back. A resume or a send starts them again."""
    for connection in engine_of(app).local_connections():
        workers = connection.pool
        if isinstance(workers, LocalWorkers) and not connection.store.runs(1, owner=workers.owner):
            workers.stop()
            if connection.store.runs(1, owner=workers.owner):  # another thread has sent one meanwhile
                workers.keep_running()
    still_local = about_local_runs(app)
    if still_local:
        print(f"{still_local} `%nbtasks disconnect` goes back to them.")


def _disconnect(app: App) -> None:
    engine, settings = engine_of(app), app.conf
    had_cluster = dask_magic.disconnect(app)
    if not settings.broker_url:
        print("Using local workers." if had_cluster else "This app already uses local workers.")
        return
    urls = {"broker_url": settings.broker_url, "result_backend": settings.result_backend}
    settings.update(broker_url=None, result_backend=None)
    try:
        engine.connection.store.workers()
    except BaseException:
        settings.update(urls)
        raise
    print("Using local workers. Runs that were sent to the broker go on there, and their handles still work.")


_COMMANDS: dict[str, Callable[..., Any]] = {
    "": _dashboard,
    "workers": _workers,
    "runs": _runs,
    "routes": lambda app: app.router,
    "purge": _purge,
    "disk": disk.disk,
    "clean": disk.clean,
    "connect": _connect,
    "disconnect": _disconnect,
}
