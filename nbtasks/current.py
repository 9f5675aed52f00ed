"""What is current in this process: the app, the worker's connection, and the way to the display code."""

import importlib
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtasks.app import App
    from nbtasks.client import Client
    from nbtasks.request import Request

latest_app: "App | None" = None
test_app: "App | None" = None  # set by the pytest fixture, whose store takes every app's sends
worker_client: "Client | None" = None  # set in an executor, whose sends go to its own store
request: "ContextVar[Request | None]" = ContextVar("nbtasks_request", default=None)


def current_app() -> "App":
    """The running task's app, or else the one that was made last, or else a new one."""
    if (running := request.get()) and running.app:
        return running.app
    app: App = latest_app or importlib.import_module("nbtasks.app").App()
    return app


def is_interactive() -> bool:
    """Whether a person is at a kernel or a prompt."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())


def display() -> Any:
    """The one way up to `nbtasks.display`, so that a worker never imports IPython, ipywidgets or Graphviz."""
    return importlib.import_module("nbtasks.display")


class Shown:
    """Gives a public object its rich forms in a notebook."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        html: str = display().html(self)
        return html
