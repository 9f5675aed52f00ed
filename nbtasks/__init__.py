"""Celery's tasks, routing and canvas, made for Jupyter. In a notebook, start with `%load_ext nbtasks`."""

import importlib

TYPE_CHECKING = False  # importing `typing` here would delay every worker's start
if TYPE_CHECKING:
    from kombu import Exchange as Exchange
    from kombu import Queue as Queue

    from nbtasks.app import App as App
    from nbtasks.canvas import Signature as Signature
    from nbtasks.canvas import chain as chain
    from nbtasks.canvas import chord as chord
    from nbtasks.canvas import group as group
    from nbtasks.canvas import signature as signature
    from nbtasks.current import current_app as current_app
    from nbtasks.logs import get_task_logger as get_task_logger
    from nbtasks.registry import shared_task as shared_task
    from nbtasks.request import progress as progress
    from nbtasks.resources import resource as resource
    from nbtasks.results import AsyncResult as AsyncResult
    from nbtasks.results import GroupResult as GroupResult
    from nbtasks.schedule import crontab as crontab
    from nbtasks.task import Task as Task

# Each name is imported when it is first used, so that a supervisor, which needs none of them, starts quickly.
_HOMES = {
    "kombu": ("Exchange", "Queue"),
    "nbtasks.app": ("App",),
    "nbtasks.canvas": ("Signature", "chain", "chord", "group", "signature"),
    "nbtasks.current": ("current_app",),
    "nbtasks.logs": ("get_task_logger",),
    "nbtasks.registry": ("shared_task",),
    "nbtasks.request": ("progress",),
    "nbtasks.resources": ("resource",),
    "nbtasks.results": ("AsyncResult", "GroupResult"),
    "nbtasks.schedule": ("crontab",),
    "nbtasks.task": ("Task",),
}
_NAMES = {name: module for module, names in _HOMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)

    def __getattr__(name: str) -> object:
        if name in ("exceptions", "signals"):
            return importlib.import_module(f"nbtasks.{name}")
        if name not in _NAMES:
            raise AttributeError(f"module 'nbtasks' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_NAMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__


def load_ipython_extension(shell: object) -> None:
    importlib.import_module("nbtasks.notebook").load(shell)
