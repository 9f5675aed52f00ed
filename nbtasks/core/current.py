"""What is current in this process: the app, the task that is running, and the way to the display code."""

import importlib
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, cast


class RunningTask(Protocol):
    """What this layer knows of a task's request."""

    app: Any


class WaitDisplay(Protocol):
    """What a person sees while `get()` waits."""

    def tick(self) -> None: ...

    def close(self) -> None: ...


class Display(Protocol):
    """The module `nbtasks.display`. What it is given belongs to layers above this one."""

    def html(self, shown: Any) -> str: ...

    def text(self, runs: Any) -> str: ...

    def states(self, connection: Any, runs: Any) -> list[str]: ...

    def to_graphviz(self, source: Any) -> Any: ...

    def to_dataframe(self, result: Any) -> Any: ...

    def table(self, result: Any) -> Any: ...

    def metrics(self, result: Any, last_attempt: bool) -> Any: ...

    def interact(self, canvas: Any, controls: Mapping[str, Any]) -> Any: ...

    def show(self, result: Any) -> None: ...

    def show_runs(self, runs: Any) -> None: ...

    def waiting(self, result: Any, began: float) -> WaitDisplay: ...


make_app: Callable[[], Any]  # set by the package's `__init__`, since `App` is above every other layer
latest_app: Any = None
in_executor = False
request: ContextVar[RunningTask | None] = ContextVar("nbtasks_request", default=None)


def current_app() -> Any:
    """The running task's app, or else the one that was made last, or else a new one.

    Each layer says with a protocol what it needs of an app.
    """
    running = request.get()
    if running and running.app:
        return running.app
    return latest_app or make_app()  # noqa: F821


def is_interactive() -> bool:
    """Whether a person is at a kernel or a prompt."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())


def this_notebook() -> str | None:
    """The notebook's path, where the front end tells it."""
    path = getattr(sys.modules["__main__"], "__dict__", {}).get("__session__")
    return path if isinstance(path, str) and path.endswith(".ipynb") else None


def display() -> Display:
    """The one way up to `nbtasks.display`, so that a worker never imports IPython, ipywidgets or Graphviz."""
    return cast(Display, importlib.import_module("nbtasks.display"))


class Shown:
    # Gives a public object its rich form in a notebook. A docstring here would be its subclasses' help.

    __slots__ = ()

    def _repr_html_(self) -> str:
        return display().html(self)
