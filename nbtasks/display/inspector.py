"""What a person has opened in a run's view: the table or the timeline, a stack, a step. Shut, it costs nothing."""

import dataclasses
import time
from typing import Any, Final

from markupsafe import Markup

from nbtasks.display.markup import button, join, tag
from nbtasks.display.snapshot import StepQuery
from nbtasks.display.snapshot_reader import SnapshotReader
from nbtasks.display.step_html import step_html
from nbtasks.display.step_table import StepTable
from nbtasks.display.table_html import stack_html, table_html
from nbtasks.display.timeline import timeline_svg

STACK_PAGE: Final = 48
CHARACTERS_PER_SECOND: Final = 500_000  # a running step's details may hold large pictures
_FILTERS: Final = ("state", "box", "holder", "since", "until")


class Inspector:
    """`stack`, `tabs` and `details` are its parts of the page, as of the last `refresh`."""

    def __init__(self, snapshots: SnapshotReader) -> None:
        self._snapshots = snapshots
        self._table: StepTable | None = None
        self._tab = ""
        self._query = StepQuery()
        self._stack: StepQuery | None = None
        self._step: int | None = None
        self._is_asked = True
        self._is_prepared = False
        self._revision = -1
        self._refreshed_at = self._least_gap = 0.0
        self.stack = self.tabs = self.details = Markup()

    @property
    def is_open(self) -> bool:
        return bool(self._tab)

    def look(self, request: dict[str, Any]) -> None:
        """The renderers write these requests, with `markup.sends`."""
        self._is_asked = True
        if "tab" in request:
            self._tab = request["tab"]
        if "steps" in request:
            self._tab, self._step, self._is_prepared = "steps", None, False
            self._query = StepQuery(**{name: value for name, value in request["steps"].items() if name in _FILTERS})
        if "text" in request:
            self._query = dataclasses.replace(self._query, text=str(request["text"]), page=0)
        if "sort" in request:
            sort, descending = str(request["sort"]), bool(request["descending"])
            self._query = dataclasses.replace(self._query, sort=sort, descending=descending, page=0)
        if "page" in request:
            self._query = dataclasses.replace(self._query, page=int(request["page"]))
        if "step" in request:
            self._step = request["step"]
        if "stack" in request:
            self._open_stack(request["stack"])
        if "stack_page" in request and self._stack:
            self._stack = dataclasses.replace(self._stack, page=int(request["stack_page"]))

    def _open_stack(self, box: int | None) -> None:
        if box is None or (self._stack and self._stack.box == box):
            self._stack = None
        else:
            self._stack = StepQuery(box=box, sort="number", page_size=STACK_PAGE)

    def refresh(self) -> None:
        """At once after a click or the run's end, and otherwise as often as is cheap."""
        tracker, began = self._snapshots.tracker, time.monotonic()
        is_due = tracker.revision != self._revision
        if tracker.state == "running":
            since = began - self._refreshed_at
            is_due = since >= self._least_gap and (is_due or since >= 1)  # times move even if nothing happens
        if not (is_due or self._is_asked):
            return
        if self._tab != "steps" and not self._stack:
            self._table, self._is_prepared = None, False
        self.stack = stack_html(self._open_table().page(self._stack)) if self._stack else Markup()
        self.tabs = join(tag("div.switches", self._switch("Steps"), self._switch("Timeline")), self._tab_html())
        self.details = self._details_html()
        self._is_asked, self._revision = False, tracker.revision
        self._refreshed_at = began
        self._least_gap = 20 * (time.monotonic() - began) + len(self.details) / CHARACTERS_PER_SECOND

    def prepare(self) -> None:
        """Called once the page has been sent, while the person is still reading it."""
        if self._tab == "steps" and not self._is_prepared:
            self._is_prepared = True
            self._open_table().prepare(self._query)

    def _open_table(self) -> StepTable:
        self._table = self._table or StepTable(self._snapshots)
        return self._table

    def _switch(self, title: str) -> Markup:
        is_open = self._tab == title.lower()
        return button(title, {"tab": "" if is_open else title.lower()}, aria_pressed=str(is_open).lower())

    def _tab_html(self) -> Markup | None:
        if self._tab == "steps":
            return tag("div.section", table_html(self._open_table().page(self._query), self._step), data_key="steps")
        if self._tab == "timeline":
            return tag("div.section.scroll", timeline_svg(self._snapshots.timeline()), data_key="timeline")
        return None

    def _details_html(self) -> Markup:
        if self._step is None or not self._snapshots.tracker.state_of(self._step):  # a resume can take a step out
            return Markup()
        return step_html(self._snapshots.step(self._step))
