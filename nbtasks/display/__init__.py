"""All that a person sees. Each entry imports its own part, so a script's progress bar loads no notebook library."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtasks.app import Runs
    from nbtasks.canvas import Canvas
    from nbtasks.display.watcher import Watcher
    from nbtasks.results import AsyncResult


def in_kernel() -> bool:
    """Whether there is a front end that can show more than text."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


def html(shown: Any) -> str:
    from nbtasks.display import markup, objects

    return markup.page(objects.html_of(shown))


def text(runs: "Runs") -> str:
    """In a kernel the HTML has the times, sizes and ids, and the text stays the same from one run to the next."""
    from nbtasks.display import overview

    return overview.runs_text(runs, whole=not in_kernel())


def to_graphviz(source: "Canvas[Any] | AsyncResult[Any]") -> Any:
    from nbtasks.display import objects

    return objects.digraph_of(source)


def to_dataframe(result: "AsyncResult[Any]") -> Any:
    from nbtasks.display import steps

    return steps.dataframe(result)


def interact(canvas: "Canvas[Any]", controls: Mapping[str, Any]) -> Any:
    from nbtasks.display.interaction import Interaction

    return Interaction(canvas, controls)


def show(result: "AsyncResult[Any]") -> None:
    if in_kernel():
        from nbtasks.display import run_panel

        run_panel.show(result)
    else:
        from nbtasks.display import terminal

        print(terminal.run_text(result))


def waiting(result: "AsyncResult[Any]", began: float) -> "Watcher":
    from nbtasks.display.watcher import Watcher

    return Watcher(result, began)
