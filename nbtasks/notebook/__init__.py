"""The IPython extension: `%load_ext nbtasks`.

This module defines the notebook's names, `app` and `task` among them. `magic` has `%nbtasks` and its subcommands,
and `dask_magic` their part for a Dask cluster.
`disk` has those that list and clean the stores.
"""

import contextlib
import functools
from typing import Any, Final

import nbtasks
from nbtasks.app import App
from nbtasks.core import current
from nbtasks.engine import engine_of
from nbtasks.exceptions import NbtasksError
from nbtasks.notebook.magic import Magic

NAMES: Final = (
    "as_completed", "chain", "chord", "crontab", "group", "progress", "record", "resource", "shared_task", "signature",
    "App", "Exchange", "Queue", "Task",
)  # fmt: skip
_own_app: App | None = None  # outlives a reload of the extension, with its tasks and its workers


def load(shell: Any) -> None:
    """Define the names that are still free, and `%nbtasks`. An App that is already called `app` is used."""
    names = shell.user_ns

    def notebook_app() -> App:
        global _own_app
        found = names.get("app")
        if isinstance(found, App):
            return found
        _own_app = _own_app or App("notebook")
        engine_of(_own_app).is_the_notebooks = True
        return _own_app

    @functools.wraps(nbtasks.task, assigned=("__name__", "__qualname__", "__doc__"))
    def task(*args: Any, **options: Any) -> Any:
        return notebook_app().task(*args, **options)

    offered: dict[str, Any] = {"app": notebook_app(), "task": task}
    offered.update({name: getattr(nbtasks, name) for name in NAMES})
    taken = [name for name, ours in offered.items() if name in names and not _is_ours(names[name], ours)]
    shell.push({name: value for name, value in offered.items() if name not in names}, interactive=False)
    shell.register_magic_function(Magic(notebook_app).nbtasks, "line", "nbtasks")
    if _follow_settings not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _follow_settings)
    if taken:
        homes = {"app": "nbtasks.current_app()", "task": "nbtasks.current_app().task"}
        others = ", ".join(homes.get(name, f"nbtasks.{name}") for name in taken)
        print(f"nbtasks left your own {', '.join(taken)} alone. After `import nbtasks`, its own: {others}.")


def _follow_settings(result: Any) -> None:
    """A changed setting tells nobody, and nor does an entry that is put into `beat_schedule` in place."""
    for app in filter(None, (_own_app, current.latest_app)):
        engine_of(app).follow_settings()
        if "schedule" in vars(app):
            with contextlib.suppress(NbtasksError):  # the next send says what is wrong with the new address
                app.schedule.after_cell()
        elif app.conf.beat_schedule:
            app.schedule.refresh()


def _is_ours(value: Any, ours: Any) -> bool:
    return value is ours or getattr(value, "__module__", None) == __name__
