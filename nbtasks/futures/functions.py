"""A task for any callable, so that it travels as a cell's task does: with its globals, modules and settings."""

import functools
from collections.abc import Callable
from typing import Any

from nbtasks.tasks.internals import internals_of
from nbtasks.tasks.making import make_task
from nbtasks.tasks.protocols import TaskApp
from nbtasks.tasks.task import Task


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None)
    if not isinstance(name, str):
        return type(function).__name__
    return name.strip("<>")


def task_for(app: TaskApp, function: Callable[..., Any], adapter: str, name: str) -> Task[Any, Any]:
    """It is not registered, and no registered task has such a name.

    Its value is kept and pickled whatever the app's settings say, and a call that does not fit fails in its step.
    """
    options = {"name": f"<{adapter}>.{name}", "ignore_result": False, "serializer": "pickle", "typing": False}
    task = make_task(function, options)
    internals_of(task).app = app
    return task
