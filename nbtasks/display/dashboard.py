"""The live views that list runs: `%nbtasks` and `app.runs()`. A click on a run opens it in their place."""

import dataclasses
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from nbtasks.app import App, Runs
from nbtasks.display import overview_html
from nbtasks.display.live import LiveOutput
from nbtasks.display.markup import button, join, tag
from nbtasks.display.overview import Overview, RunRow, read_overview, read_runs
from nbtasks.display.run_view import RunView
from nbtasks.display.view import Parts, View
from nbtasks.engine import engine_of
from nbtasks.results import AsyncResult, reference_of


class RunList(View):
    def __init__(self) -> None:
        self._opened: RunView | None = None

    @abstractmethod
    def _refresh_list(self) -> float: ...

    @abstractmethod
    def _handle(self, run: str) -> AsyncResult[Any]: ...

    def _show_list(self, html: Markup, runs: Sequence[RunRow]) -> None:
        self.parts = Parts(html)
        self.at_rest = all(run.state not in ("running", "stalled") for run in runs)
        self.milestone = [(run.id, run.state) for run in runs] if self.at_rest else None

    def refresh(self) -> float:
        opened = self._opened
        if opened is None:
            return self._refresh_list()
        pause = opened.refresh()
        back = tag("div.toolbar", button("‹ All runs", {"open": None}))
        self.parts = dataclasses.replace(opened.parts, summary=join(back, Markup(opened.parts.summary)))
        self.at_rest, self.milestone = opened.at_rest, opened.milestone
        return pause

    def look(self, request: dict[str, Any]) -> None:
        if request.get("open"):
            self._opened = RunView(self._handle(request["open"]))
        elif "open" in request:
            self._opened = None
        elif self._opened:
            self._opened.look(request)

    def act(self, request: dict[str, Any]) -> Markup | None:
        opened = self._opened
        return opened.act(request) if opened else None

    def prepare(self) -> None:
        if self._opened:
            self._opened.prepare()


class Dashboard(RunList):
    fetch_line = "%nbtasks"

    def __init__(self, app: App) -> None:
        super().__init__()
        self._app = app
        self._overview: Overview | None = None
        self._worker: str | None = None

    def _refresh_list(self) -> float:
        self._overview = overview = read_overview(self._app)
        self._show_list(overview_html.overview_html(overview, is_live=True, only_worker=self._worker), overview.runs)
        return 1.5 if self.at_rest else 0.5

    def _handle(self, run: str) -> AsyncResult[Any]:
        return AsyncResult(run, app=self._app)

    def look(self, request: dict[str, Any]) -> None:
        self._worker = request.get("worker", self._worker)
        super().look(request)

    def saved(self) -> Markup:
        return overview_html.overview_html(self._overview) if self._overview else Markup()


class RunsTable(RunList):
    fetch_line = "app.runs()"

    def __init__(self, handles: Runs) -> None:
        super().__init__()
        self._if_empty = engine_of(handles._app).about_moved_runs() if not handles else ""
        self._handles = list(handles)
        self._rows: list[RunRow] = []
        self._taken = 0.0

    def _refresh_list(self) -> float:
        self._rows, self._taken = read_runs(self._handles), time.time()
        self._show_list(overview_html.runs_html(self._rows, self._taken, True, self._if_empty), self._rows)
        return 10 if self.at_rest else 2  # the runs' sizes are dear to read

    def _handle(self, run: str) -> AsyncResult[Any]:
        return next(handle for handle in self._handles if reference_of(handle).place.run == run)

    def saved(self) -> Markup:
        return overview_html.runs_html(self._rows, self._taken, if_empty=self._if_empty)


def show(app: App) -> None:
    LiveOutput(Dashboard(app), f"<dashboard of {app.main}>")


def show_runs(handles: Runs) -> None:
    LiveOutput(RunsTable(handles), repr(handles))
