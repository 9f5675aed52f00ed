"""All that a person sees: drawings, live views, tables, and what shows while `get()` waits.

A run is read into plain snapshots, and renderers turn those into HTML or text without touching the store.

    tracker, snapshot_reader, previews, estimates     read a run, and make what `snapshot` defines
    step_table, step_index, step_arguments            search, sort and page its steps
    overview                                          read an app's runs, workers and queues
    drawings/                                         from a plan or a canvas to a drawing
    *_html, timeline, objects                         HTML, built with `markup`
    run_text, progress_bar, wait_display, dataframe   text, a wait's output, and pandas
    sweeps/                                           `table()`, `metrics()` and live curves
    words, phrases                                    the wording that all of those share
    view, run_view, inspector, dashboard              live views, which know no widgets
    actions, debugging                                what their buttons do
    interaction, controls                             `interact()`
    live, saved_copy, widget, shell_channel           a view in a cell: its thread, its two outputs, its clicks
    frontend/                                         the widget's JavaScript

This module is the `Display` protocol of `core.current`. Each function imports its own part, so that a script's
progress bar loads no notebook library.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbtasks.exceptions import NotSentError, UnknownResultError

if TYPE_CHECKING:
    from nbtasks.app import Runs
    from nbtasks.canvas import Canvas
    from nbtasks.display.wait_display import WaitDisplay
    from nbtasks.results import AsyncResult
    from nbtasks.results.connection import Connection
    from nbtasks.store.records import Run


def in_kernel() -> bool:
    """Whether there is a front end that can show more than text."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


def html(shown: Any) -> str:
    from nbtasks.display import markup, objects

    return str(markup.page(objects.html_of(shown)))


def text(runs: "Runs") -> str:
    """In a kernel the HTML has the times, sizes and ids, and the text stays the same from one run to the next."""
    from nbtasks.display import overview, overview_html

    moved = "" if runs else runs._app._engine.about_moved_runs()
    return moved or overview_html.runs_text(overview.read_runs(runs), whole=not in_kernel())


def states(connection: "Connection", runs: "Sequence[Run]") -> list[str]:
    """As the runs table words them."""
    from nbtasks.display import tracker

    return tracker.states_of(connection, runs)


def to_graphviz(source: "Canvas[Any] | AsyncResult[Any]") -> Any:
    from nbtasks.display import objects

    return objects.digraph_of(source)


def to_dataframe(result: "AsyncResult[Any]") -> Any:
    from nbtasks.display import dataframe

    return dataframe.dataframe(result)


def table(result: "AsyncResult[Any]") -> Any:
    from nbtasks.display.sweeps import frames

    return frames.table(result)


def metrics(result: "AsyncResult[Any]", last_attempt: bool) -> Any:
    from nbtasks.display.sweeps import frames

    return frames.metrics(result, last_attempt)


def interact(canvas: "Canvas[Any]", controls: Mapping[str, Any]) -> Any:
    from nbtasks.display.interaction import Interaction

    return Interaction(canvas, controls)


def show(result: "AsyncResult[Any]") -> None:
    if in_kernel():
        from nbtasks.display import run_view

        run_view.show(result)
    else:
        from nbtasks.display import run_text, snapshot_reader, words

        try:
            print(run_text.run_text(snapshot_reader.SnapshotReader(result).run()))
        except (NotSentError, UnknownResultError) as absence:
            print(words.printable(str(absence)))


def show_runs(runs: "Runs") -> None:
    if in_kernel():
        from nbtasks.display import dashboard

        dashboard.show_runs(runs)
    else:
        print(text(runs))


def waiting(result: "AsyncResult[Any]", began: float) -> "WaitDisplay":
    from nbtasks.display.wait_display import WaitDisplay

    return WaitDisplay(result, began)


if TYPE_CHECKING:
    import nbtasks.display
    from nbtasks.core.current import Display

    _checked_by_mypy: Display = nbtasks.display
