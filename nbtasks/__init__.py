"""Celery's tasks, routing and canvas, made for Jupyter. In a notebook, start with `%load_ext nbtasks`."""

import importlib
from typing import TYPE_CHECKING

from nbtasks.core import current as _current
from nbtasks.core import joblib_hook as _joblib_hook

if TYPE_CHECKING:
    from kombu import Exchange as Exchange
    from kombu import Queue as Queue

    from nbtasks.app import App as App
    from nbtasks.app import current_app as current_app
    from nbtasks.app import task as task
    from nbtasks.canvas import Signature as Signature
    from nbtasks.canvas import chain as chain
    from nbtasks.canvas import chord as chord
    from nbtasks.canvas import group as group
    from nbtasks.canvas import signature as signature
    from nbtasks.celery_app import Celery as Celery
    from nbtasks.results import AsyncResult as AsyncResult
    from nbtasks.results import GroupResult as GroupResult
    from nbtasks.results import ResultSet as ResultSet
    from nbtasks.results.completions import as_completed as as_completed
    from nbtasks.schedule import crontab as crontab
    from nbtasks.tasks.current_task import current_task as current_task
    from nbtasks.tasks.logs import get_task_logger as get_task_logger
    from nbtasks.tasks.recording import record as record
    from nbtasks.tasks.registry import shared_task as shared_task
    from nbtasks.tasks.request import progress as progress
    from nbtasks.tasks.resources import resource as resource
    from nbtasks.tasks.task import Task as Task

# Each name is imported when it is first used, so that a supervisor, which needs none of them, starts quickly.
_HOMES = {
    "kombu": ("Exchange", "Queue"),
    "nbtasks.app": ("App", "current_app", "task"),
    "nbtasks.canvas": ("Signature", "chain", "chord", "group", "signature"),
    "nbtasks.tasks.current_task": ("current_task",),
    "nbtasks.celery_app": ("Celery",),
    "nbtasks.tasks.logs": ("get_task_logger",),
    "nbtasks.tasks.recording": ("record",),
    "nbtasks.tasks.registry": ("shared_task",),
    "nbtasks.tasks.request": ("progress",),
    "nbtasks.tasks.resources": ("resource",),
    "nbtasks.results": ("AsyncResult", "GroupResult", "ResultSet"),
    "nbtasks.results.completions": ("as_completed",),
    "nbtasks.schedule": ("crontab",),
    "nbtasks.tasks.task": ("Task",),
}
_NAMES = {name: module for module, names in _HOMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_NAMES)

    def __getattr__(name: str) -> object:
        if name in ("exceptions", "signals", "states"):
            return importlib.import_module(f"nbtasks.{name}")
        if name not in _NAMES:
            raise AttributeError(f"module 'nbtasks' has no attribute {name!r}")
        value = getattr(importlib.import_module(_NAMES[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "exceptions", "signals", "states"]


def load_ipython_extension(shell: object) -> None:
    from nbtasks import notebook

    notebook.load(shell)


def _make_app() -> object:
    from nbtasks.app import App

    return App()


def _make_joblib_backend(**options: object) -> object:
    return importlib.import_module("nbtasks.integrations.joblib").NbtasksBackend(**options)


_current.make_app = _make_app
_joblib_hook.install(_make_joblib_backend)
