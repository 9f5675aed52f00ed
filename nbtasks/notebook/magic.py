"""`%nbtasks` and its subcommands."""

import contextlib
import inspect
import shlex
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from nbtasks import display
from nbtasks.app import App
from nbtasks.display.overview import read_overview
from nbtasks.display.overview_html import overview_text
from nbtasks.display.words import counted
from nbtasks.engine import engine_of
from nbtasks.exceptions import NbtasksError, suggestion
from nbtasks.local.workers import LocalWorkers
from nbtasks.notebook import disk
from nbtasks.store.opening import open_store, patiently


class Magic:
    def __init__(self, find_app: Callable[[], App]) -> None:
        self._find_app = find_app

    def nbtasks(self, line: str) -> Any:
        """Look at and steer the notebook's app.

        %nbtasks                  a live dashboard of workers, queues and runs
        %nbtasks workers [N]      say, or set, how many local executors there are
        %nbtasks runs [N]         the latest runs, as a table of handles; name=sweep-* and state=failed filter them
        %nbtasks routes           which task goes to which queue
        %nbtasks purge [QUEUE]    cancel the steps that wait in one queue, or in all
        %nbtasks disk             this user's stores, with their folders and sizes
        %nbtasks clean --older 7d  delete old runs, except kept, named and unfinished ones
        %nbtasks connect URL      use a broker's workers, not local ones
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


def _workers(app: App, count: str | None = None) -> None:
    if app.conf.broker_url:
        raise UsageError("This app uses a broker, whose workers are started with `nbtasks worker -c N`.")
    if count is not None:
        app.conf.worker_concurrency = _count(count, "workers")
    workers = engine_of(app).connection.pool
    assert isinstance(workers, LocalWorkers)
    workers.resize()
    print(f"{counted(workers.concurrency, 'local executor')}.")


def _runs(app: App, *words: str) -> Any:
    count, filters = "50", {}
    for word in words:
        key, is_filter, value = word.removeprefix("--").partition("=")
        if is_filter and key in ("name", "state"):
            filters[key] = value
        elif not is_filter and word is words[0]:
            count = word
        else:
            raise UsageError("Write: %nbtasks runs [N] [name=NAME] [state=STATE]")
    return app.runs(_count(count, "runs"), **filters)


def _purge(app: App, queue: str | None = None) -> None:
    connection = engine_of(app).connection
    count = connection.store.purge(connection.pool.owner, queue)
    print(f"Cancelled {counted(count, 'waiting step')}.")


def _connect(app: App, url: str) -> None:
    before = app.conf.broker_url
    app.conf.broker_url = url
    try:
        # Tried apart first: opening the app's own connection stops its local workers, and their runs.
        address = engine_of(app).address
        store = patiently(open_store, app.conf.broker_connection_timeout)(address)
        with contextlib.closing(store):
            workers = store.workers()
        connection = engine_of(app).connection
    except BaseException:
        app.conf.broker_url = before
        raise
    print(f"Connected to {address!r}, which has {counted(len(workers), 'worker')}.")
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


_COMMANDS: dict[str, Callable[..., Any]] = {
    "": _dashboard,
    "workers": _workers,
    "runs": _runs,
    "routes": lambda app: app.router,
    "purge": _purge,
    "disk": disk.disk,
    "clean": disk.clean,
    "connect": _connect,
}
