"""A run's live view."""

from typing import Any, Final

import ipywidgets

from nbtasks.display import stage
from nbtasks.display.inspector import Inspector
from nbtasks.display.markup import Html, framed, notice, tag
from nbtasks.display.run_html import Extent, RunPage, absent_html
from nbtasks.display.stage import Panel, Stage, classed, close_all
from nbtasks.display.watch import Watch
from nbtasks.display.words import printable
from nbtasks.exceptions import NbtasksError, NotSentError, UnknownResultError
from nbtasks.results import AsyncResult, reference_of, revoking

QUICK_TO_READ: Final = 5000  # steps; a larger run is first read by the thread, so that the cell ends at once
RESTING_PAUSE: Final = 1.5  # a run that has ended may still be resumed from another cell


class RunPanel(Panel):
    def __init__(self, result: AsyncResult[Any], extent: Extent = Extent.WHOLE, lock: Any = None) -> None:
        super().__init__(lock)
        self.result, self.extent = result, extent
        self.page: RunPage | None = None
        self._painted: object = None
        self._pause = 0.1
        self._refusal = ""
        self._absent = Html()
        self._main, self._rest = ipywidgets.HTML(framed(tag("div.quiet", "Reading the run…"))), ipywidgets.HTML()
        self._button = classed(ipywidgets.Button(), "action")
        self._button.on_click(self._clicked)
        self._inspector = Inspector(self)
        self._parts = (self._main,) if extent is Extent.BRIEF else (self._main, self._rest, self._inspector.widget)
        self.widget = classed(ipywidgets.VBox([self._main]), "run")

    def close(self) -> None:
        self._inspector.close()
        close_all(self._button, self._rest, self.widget)

    def refresh(self) -> float:
        try:
            page = self.page or self._open()
            page.watch.advance()
        except (NotSentError, UnknownResultError) as absence:
            return self._show_absence(absence)
        watch = page.watch
        changed, self._painted = self._painted != (watch, watch.revision), (watch, watch.revision)
        if changed:
            self._refusal = ""
        self.at_rest = watch.state != "running"
        self.milestone = (watch.state, watch.run.events) if self.at_rest else None
        if changed or not self.at_rest:
            self._paint(page)
        self._inspector.refresh(watch, changed)
        self._pause = 0.1 if changed else min(self._pause * 1.5, 0.5)
        return RESTING_PAUSE if self.at_rest else self._pause

    def _open(self) -> RunPage:
        connection, self.run, number = reference_of(self.result).place
        self.page = RunPage(Watch(connection, self.run), number, self.extent)
        return self.page

    def _paint(self, page: RunPage) -> None:
        watch = page.watch
        self.set(self._main, value=framed(page.main(), bool(self._refusal) and notice(self._refusal)))
        self.set(self._rest, value=framed(page.rest()))
        action = "Cancel" if watch.state == "running" else "Resume" if watch.run.failed or watch.run.open else ""
        if action:
            self.set(self._button, description=action, button_style="primary" if action == "Resume" else "")
        self.set(self.widget, children=(*self._parts, self._button) if action else self._parts)

    def _show_absence(self, absence: Exception) -> float:
        self.page, self.at_rest, self.milestone = None, True, str(absence)
        self._absent = absent_html(absence)
        self.set(self._main, value=framed(self._absent))
        self.set(self.widget, children=(self._main,))
        return 0.3 if reference_of(self.result).unsent else RESTING_PAUSE

    def saved(self) -> Html:
        return self.page.saved() if self.page else self._absent

    def has_ended_unseen(self) -> bool:
        try:
            run = reference_of(self.result).reader.info()
        except (NotSentError, UnknownResultError):
            return False
        return not run.open and not (isinstance(self.milestone, tuple) and self.milestone[1] == run.events)

    def _clicked(self, button: Any) -> None:
        refusal = ""
        try:
            if button.description == "Resume":
                self.result.resume()
            else:
                connection, run, _ = reference_of(self.result).place
                revoking.revoke(connection, run, connection.reader(run).info().head, terminate=True)
        except NbtasksError as error:
            refusal = str(error)
        with self.lock:
            self._refusal = refusal
            if self.page and self.page.watch.connection is not reference_of(self.result).place.connection:
                self.page = None  # the app was closed since, and resuming opened it again
            elif self.page and refusal:
                self._paint(self.page)
        stage.wake(self)


def show(result: AsyncResult[Any]) -> None:
    panel = RunPanel(result)
    try:
        run = reference_of(result).reader.info()
        panel.run, text, eager = run.id, f"<view of {printable(run.name)}>", run.total <= QUICK_TO_READ
    except (NotSentError, UnknownResultError):
        text, eager = "<view of a run that is not in the store>", True
    Stage(panel, text, eager)


def show_while_waiting(result: AsyncResult[Any]) -> None:
    """A cell gets one such view, however many runs it waits for, and none of a run that it already shows."""
    stages = stage.stages_of_this_cell()
    run = reference_of(result).place.run
    if any(one.panel.run == run for one in stages):
        return
    other = stage.panel_of(run)
    if (
        isinstance(other, RunPanel)
        and other.page
        and other.page.watch.connection is reference_of(result).place.connection
    ):
        panel = RunPanel(result, Extent.BRIEF, other.lock)
        panel.page = RunPage(
            other.page.watch, reference_of(result).place.number, Extent.BRIEF
        )  # a large run is read only once
    else:
        panel = RunPanel(result, Extent.WAITING)
    panel.run = run
    if earlier := next((one for one in stages if one.text is None), None):
        earlier.replace(panel)
    else:
        Stage(panel, None, eager=False)
