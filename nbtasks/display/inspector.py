"""The lower part of a live view: the list of steps, and the timeline. It costs nothing while it is shut."""

import time
from typing import Any, Final

import ipywidgets

from nbtasks.display import stage, steps, words
from nbtasks.display.markup import framed, tag
from nbtasks.display.stage import Panel, classed, close_all
from nbtasks.display.timeline import timeline
from nbtasks.display.watch import Watch

LISTED: Final = 200


class Inspector:
    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        self._steps = ipywidgets.ToggleButton(description="Steps")
        self._timeline = ipywidgets.ToggleButton(description="Timeline")
        self._switches = classed(ipywidgets.HBox([self._steps, self._timeline]), "switches")
        self.widget = ipywidgets.VBox([self._switches])
        self._picker: Any = None
        self._chart: Any = None
        self._asked = self._behind = False
        self._next = 0.0
        self._query = ""
        for switch in (self._steps, self._timeline):
            switch.observe(self._ask, "value")

    def _ask(self, change: Any) -> None:
        self._asked = True
        stage.wake(self.panel)

    def refresh(self, watch: Watch, changed: bool) -> None:
        self._behind |= changed
        began = time.monotonic()
        if not self._asked and not (self._behind and (began >= self._next or watch.state != "running")):
            return
        self._asked = self._behind = False
        parts = [self._switches]
        if self._timeline.value:
            self._chart = self._chart or ipywidgets.HTML()
            self.panel.set(self._chart, value=framed(tag("div.section", timeline(watch))))
            parts.append(self._chart)
        if self._steps.value:
            self._picker = self._picker or self._make_picker()
            self._list_steps(watch)
            parts.append(self._picker)
        self.panel.set(self.widget, children=tuple(parts))
        self._next = began + max(20 * (time.monotonic() - began), 1)

    def _make_picker(self) -> Any:
        self._search = ipywidgets.Text(placeholder="Find: a name, an argument, failed, #12")
        self._list = ipywidgets.Select(rows=10)
        self._details = classed(ipywidgets.HTML(), "picked")
        self._search.observe(self._ask, "value")
        self._list.observe(self._ask, "value")
        return ipywidgets.HBox([classed(ipywidgets.VBox([self._search, self._list]), "picker"), self._details])

    def _list_steps(self, watch: Watch) -> None:
        numbers, picked = steps.find(watch, self._search.value, LISTED), self._list.value
        if picked is not None and picked not in numbers and self._query == self._search.value:
            numbers.insert(0, picked)  # it has moved on, and is still being read
        self._query = self._search.value
        picked = picked if picked in numbers else next(iter(numbers), None)
        options = tuple((self._entry(watch, number), number) for number in numbers)
        if options != self._list.options:
            with self._list.hold_sync():  # new options reset the selection, and a click must not come in between
                self._list.options = options
                self._list.value = picked
            self.panel.sent += 1
        details = tag("div.quiet", "No step matches.") if picked is None else steps.step_html(watch, picked)
        self.panel.set(self._details, value=framed(details))

    @staticmethod
    def _entry(watch: Watch, number: int) -> str:
        sign = words.SIGNS.get(watch.name_of(watch.states[number]), " ")
        return f"{sign} {words.one_line(watch.labels[number], 60)}  #{number}"

    def close(self) -> None:
        close_all(self.widget, self._picker, self._chart)
