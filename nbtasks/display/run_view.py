"""A run's live view."""

import enum
from typing import Any, Final

from markupsafe import Markup

from nbtasks.display import actions, live, phrases, run_html
from nbtasks.display.debugging import Debugging
from nbtasks.display.inspector import Inspector
from nbtasks.display.markup import join, tag
from nbtasks.display.snapshot import CurvesSnapshot, RunSnapshot
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.sweeps.chart import curves_html
from nbtasks.display.tracker import RunTracker
from nbtasks.display.view import Parts, View
from nbtasks.display.words import printable
from nbtasks.exceptions import NotSentError, UnknownResultError
from nbtasks.results import AsyncResult, reference_of

QUICK_TO_READ: Final = 5000  # steps; a larger run is first read by the view's thread, so that the cell ends at once
RESTING_PAUSE: Final = 1.5  # a run that has ended may still be resumed from another cell


class Extent(enum.Enum):
    WHOLE = enum.auto()
    WAITING = enum.auto()  # the cell itself shows the output, and the value or the error
    BRIEF = enum.auto()  # and another cell has the drawing


class RunView(View):
    def __init__(
        self, handle: AsyncResult[Any], extent: Extent = Extent.WHOLE, tracker: RunTracker | None = None
    ) -> None:
        self.handle = handle
        self.extent = extent
        self.run: str | None = None  # its id, once it is in the store
        self.tracker = tracker
        self.has_successor = False  # a later cell shows the run too
        self.fetch_line = phrases.fetch_line(handle.id)
        self.parts = Parts(tag("div.quiet", "Reading the run…"))
        self._debugging = Debugging()
        self._open: tuple[SnapshotReader, Inspector] | None = None
        self._snapshot: RunSnapshot | None = None
        self._last_stop: tuple[RunSnapshot, int] | None = None  # how it stood when it could last be resumed
        self._curves: tuple[CurvesSnapshot | None, Markup] = None, Markup()  # as they were last drawn
        self._absent = Markup()
        self._revision = -1
        self._running_rows = 0
        self._pause = 0.1

    def _opened(self) -> tuple[SnapshotReader, Inspector]:
        connection, self.run, _ = reference_of(self.handle).place
        if self.tracker and self.tracker.connection is not connection:  # the app was closed, and a resume opened it
            self._open = self.tracker = None
        if self._open is None:
            snapshots = SnapshotReader(self.handle, self.tracker)
            self.tracker, self._revision = snapshots.tracker, -1
            self._open = snapshots, Inspector(snapshots)
        return self._open

    def refresh(self) -> float:
        try:
            snapshots, inspector = self._opened()
            with snapshots.tracker.lock:
                return self._refresh(snapshots, inspector)
        except (NotSentError, UnknownResultError) as absence:
            self._open = self._snapshot = self.tracker = None
            self._absent = run_html.absent_html(absence)
            self.parts, self.at_rest, self.milestone = Parts(self._absent), True, str(absence)
            return 0.3 if reference_of(self.handle).unsent else RESTING_PAUSE

    def _refresh(self, snapshots: SnapshotReader, inspector: Inspector) -> float:
        tracker = snapshots.tracker
        tracker.advance()
        has_changed = tracker.revision != self._revision
        if has_changed or self._snapshot is None or self._snapshot.is_active:
            self._snapshot = snapshots.current(with_results=self.extent is Extent.WHOLE)
        run, self._revision = self._snapshot, tracker.revision
        if run.can_resume:
            self._last_stop = run, tracker.resumes
        if run.failures and self.extent is Extent.WHOLE:
            self._debugging.offer(tracker.reader, run.failures[0].number, tracker.resumes)
        opened_before = inspector.stack, inspector.tabs, inspector.details
        inspector.refresh()
        if has_changed or run.is_active or opened_before != (inspector.stack, inspector.tabs, inspector.details):
            self.parts = self._parts(run, inspector)
        self.at_rest = not run.is_active
        if self.at_rest:
            self.milestone = run.state, tracker.run.events, self.has_successor
            return RESTING_PAUSE
        self.milestone = run.state
        longest = 0.5 if run.running else 1.0  # a running step shows its clock
        self._pause = 0.1 if has_changed else min(self._pause * 1.5, longest)
        return self._pause

    def _parts(self, run: RunSnapshot, inspector: Inspector) -> Parts:
        self._running_rows = max(self._running_rows, len(run_html.listed_as_running(run)))
        title, status = run_html.live_title_html(run), run_html.status_html(run, is_live=True)
        running = run_html.running_html(run, self._running_rows)
        if self.extent is Extent.BRIEF:
            tabs = inspector.tabs if inspector.is_open else ""
            return Parts(join(title, status, running), tabs=tabs, details=inspector.details)
        failures = run_html.failures_html(run, is_live=True)
        summary = join(title, run_html.live_drawing_html(run), inspector.stack, status, running, failures)
        if self._curves[0] is not run.curves:
            self._curves = run.curves, curves_html(run.curves, is_live=True)
        return Parts(summary, self._curves[1], run_html.results_html(run), inspector.tabs, inspector.details)

    def saved(self) -> Markup:
        if self._open is None or self._snapshot is None:
            return self._absent
        snapshots, _ = self._open
        if self.has_successor and self._last_stop and self._last_stop[1] < snapshots.tracker.resumes:
            # Read from the top, a notebook then shows the failure, its fix and the outcome in that order.
            return run_html.saved_html(self._last_stop[0], brief=self.extent is Extent.BRIEF, was_resumed=True)
        if self.extent is Extent.BRIEF:
            return run_html.saved_html(self._snapshot, brief=True)
        with snapshots.tracker.lock:
            return run_html.saved_html(self._snapshot, snapshots.timeline_to_save())

    def look(self, request: dict[str, Any]) -> None:
        if self._open:
            self._open[1].look(request)

    def prepare(self) -> None:
        if self._open:
            snapshots, inspector = self._open
            with snapshots.tracker.lock:
                inspector.prepare()

    def act(self, request: dict[str, Any]) -> Markup | None:
        if request.get("run") != self.run:  # the button was that of a run which this one has replaced
            return None
        if request["do"] == "debug":
            return self._debugging.choose(reference_of(self.handle).reader, request["step"])
        if request["do"] == "cancel":
            actions.cancel(self.handle, request.get("step"))
        elif request["do"] == "detach":
            self.handle.detach()
        elif request["do"] == "prune":
            return actions.prune(self.handle, request["step"])
        elif request["do"] == "resume":
            return actions.resume(self.handle, request.get("stale"))
        return None

    def has_ended_unseen(self) -> bool:
        try:
            run = reference_of(self.handle).reader.info()
        except (NotSentError, UnknownResultError):
            return False
        return not run.open and (self.tracker is None or self.milestone != self._final_milestone(run.events))

    def _final_milestone(self, events: int) -> object:
        state = self._snapshot.state if self._snapshot else None
        return state, events, self.has_successor


def views_of(run: str) -> list[RunView]:
    views = [output.view for output in live.open_outputs()]
    return [view for view in views if isinstance(view, RunView) and view.run == run]


def shows_output_of(run: str) -> bool:
    return any(view.extent is Extent.WHOLE for view in views_of(run))


def show(handle: AsyncResult[Any]) -> None:
    view = RunView(handle)
    try:
        run = reference_of(handle).reader.info()
    except (NotSentError, UnknownResultError):
        live.LiveOutput(view, "<view of a run that is not in the store>")
        return
    for earlier in views_of(run.id):
        earlier.has_successor = True
    view.run = run.id
    live.LiveOutput(view, f"<view of {printable(run.name)}>", read_now=run.total <= QUICK_TO_READ)


def show_while_waiting(handle: AsyncResult[Any]) -> None:
    """A cell gets one such view, however many runs it waits for, and none of a run that it already shows."""
    run = reference_of(handle).place.run
    others, in_this_cell = views_of(run), live.outputs_of_this_cell()
    if any(output.view in others for output in in_this_cell):
        return
    drawn = [other for other in others if other.extent is not Extent.BRIEF]
    view = RunView(handle, Extent.WAITING)
    if drawn:
        view = RunView(handle, Extent.BRIEF, drawn[0].tracker)  # a large run is read only once
    view.run = run
    for output in in_this_cell:
        if output.text is None:
            output.replace(view)
            return
    live.LiveOutput(view, None, read_now=False)
