"""Live outputs, and the one thread that keeps them all up to date.

A stage is two outputs: plain HTML, which a saved notebook keeps, and a widget. A widget that is alive hides
the HTML, and the HTML hides a widget that is not, so that exactly one shows, with a kernel or without.
"""

import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, Final

import IPython
import ipywidgets

from nbtasks.display.markup import Html, framed, join, notice, page, stylesheet, tag

WIDGET: Final = "application/vnd.jupyter.widget-view+json"
MESSAGE_GAP: Final = 0.1  # seconds for each message that a stage sends
SHARE: Final = 1 / 40  # of a core, at most, for a stage that is busy
LONGEST_PAUSE: Final = 2.0
SAVE_EVERY: Final = 10.0
MOST_STAGES: Final = 40  # beyond that, the oldest that are at rest become plain HTML


class Panel(ABC):
    """What a stage shows. Its widgets are changed through `set`, and only while `lock` is held."""

    widget: Any
    run: str | None = None  # the id of the run that it shows
    at_rest = False  # nothing is expected to change
    milestone: object = None  # when this changes, the saved copy is renewed at once

    def __init__(self, lock: Any = None) -> None:
        self.lock = lock or threading.RLock()
        self.sent = 0

    @abstractmethod
    def refresh(self) -> float:
        """Bring the widgets up to date, and say in how many seconds to do so again."""

    @abstractmethod
    def saved(self) -> Html:
        """The same without widgets."""

    def has_ended_unseen(self) -> bool:
        """Whether the store has a final state that it does not show yet."""
        return False

    def close(self) -> None:
        close_all(self.widget)

    def set(self, widget: Any, **values: Any) -> None:
        changed = {name: value for name, value in values.items() if getattr(widget, name) != value}
        if changed:
            self.sent += 1
            with widget.hold_sync():
                for name, value in changed.items():
                    setattr(widget, name, value)


def _shell() -> Any:
    return IPython.get_ipython()


def publish(bundle: dict[str, Any], display_id: str | None = None, update: bool = False) -> None:
    _shell().display_pub.publish(bundle, transient={"display_id": display_id} if display_id else None, update=update)


def classed(widget: Any, name: str) -> Any:
    return widget.add_class(f"nbt-{name}")


def close_all(*widgets: Any) -> None:
    """ipywidgets keeps every widget, with its layout and its style, until each is closed."""
    for widget in filter(None, widgets):
        widget.close()
        close_all(*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None))


class Stage:
    """`text` is for front ends that show nothing else. Leave it out where the output may or may not appear."""

    def __init__(self, panel: Panel, text: str | None, eager: bool = True) -> None:
        self.panel, self.text = panel, text
        self.name = f"stage-{os.urandom(6).hex()}"
        self.cell = _crew.cell
        self.due = self._may_send = self._next_save = 0.0
        self.in_trouble = self.closed = self.unheard = self._shown = False
        self._milestone: object = self
        self._saved: Html | None = None
        self._trouble = ipywidgets.HTML()
        self._output = f".jp-OutputArea-child:has(>*>.nbt>.nbt-{self.name})"  # Jupyter's element around the HTML
        hiding = Html(f".nbt-{self.name},{self._output}{{display:none!important}}")
        styles = ipywidgets.HTML(join([*map(stylesheet, ("drawing", "page", "widgets"))], tag("style", hiding)))
        self._root = classed(ipywidgets.VBox([styles, panel.widget, self._trouble]), "live")
        if eager:
            self.refresh()
        self._saved = self._saved or tag("div.quiet", text)
        self._publish(update=False)
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        publish({WIDGET: view, "text/html": ""}, f"{self.name}-widget")
        self._shown = True
        _crew.add(self)

    def _publish(self, update: bool) -> None:
        # A widget's output has its own MIME type on it, or none, depending on when Jupyter drew it.
        other = "[data-mime-type]:not([data-mime-type*=widget-view])"
        dead = f"{self._output}+:not(:has(>{other},.nbt-live)){{display:none}}"
        data = {"text/html": str(page(tag("style", Html(dead)), tag(f"div.{self.name}", self._saved)))}
        data.update({"text/plain": self.text} if self.text else {})
        publish(data, self.name, update)
        self.unheard = not _crew.in_cell

    def replace(self, panel: Panel) -> None:
        old = self.panel
        with old.lock:
            self.panel, self._milestone = panel, self
            styles, _, trouble = self._root.children
            self._root.children = styles, panel.widget, trouble
            old.close()
        self.wake()

    def wake(self) -> None:
        self.due = self._may_send
        _crew.bell.set()

    def refresh(self) -> None:
        panel = self.panel
        with panel.lock:
            if self.closed or panel is not self.panel:
                return
            began, panel.sent = time.thread_time(), 0
            try:
                pause = panel.refresh()
                self._save()
                self.in_trouble, trouble = False, ""
            except Exception as error:  # the thread serves other views too, and the store may come back
                self.in_trouble, pause = True, 5.0
                trouble = framed(notice(f"This view is not up to date. {type(error).__name__}: {error}"))
            panel.set(self._trouble, value=trouble)
            spent = min((time.thread_time() - began) / SHARE, LONGEST_PAUSE)
            self._may_send = time.monotonic() + max(panel.sent * MESSAGE_GAP, MESSAGE_GAP)
            self.due = max(self._may_send, time.monotonic() + max(pause, spent))

    def _save(self) -> None:
        now, panel = time.monotonic(), self.panel
        if panel.milestone != self._milestone or (panel.sent and not panel.at_rest and now >= self._next_save):
            before, self._saved = self._saved, panel.saved()
            self._milestone, self._next_save = panel.milestone, now + SAVE_EVERY
            if self._shown and self._saved != before:
                panel.sent += 1
                self._publish(update=True)

    def settle(self) -> None:
        """As a cell ends, save what has ended. nbconvert hears an update only while a cell runs."""
        if self.panel.has_ended_unseen():
            self.refresh()
        if self.unheard:
            with self.panel.lock:
                self._publish(update=True)

    def close(self) -> None:
        """Leave the plain HTML."""
        with self.panel.lock:
            self.closed = True
            publish({"text/html": ""}, f"{self.name}-widget", update=True)
            self.panel.close()
            close_all(self._root)


class _Crew:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.bell = threading.Event()
        self.in_cell = True
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def cell(self) -> tuple[str | None, str | None]:
        """The running cell's id in its notebook, where the front end tells it, and the id of this execution."""
        request = _shell().parent_header or {}
        return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")

    def add(self, stage: Stage) -> None:
        with self._lock:
            resting = [old for old in self.stages if old.panel.at_rest or old.in_trouble]
            retired = resting[: max(len(self.stages) + 1 - MOST_STAGES, 0)]
            self.stages = [*(old for old in self.stages if not old.closed and old not in retired), stage]
            if self._thread is None:
                events = _shell().events
                events.register("pre_run_cell", self._before_cell)
                events.register("post_run_cell", self._after_cell)
                self._thread = threading.Thread(target=self._serve, name="nbtasks views", daemon=True)
                self._thread.start()
        for old in retired:
            old.close()
        self.bell.set()

    def open_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if not stage.closed]

    def _serve(self) -> None:
        while True:
            self.bell.clear()
            for stage in self.open_stages():
                if stage.due <= time.monotonic() + (0.5 if stage.panel.at_rest else 0):  # those share a wake-up
                    stage.refresh()
            due = [stage.due for stage in self.open_stages()]
            self.bell.wait(max(min(due) - time.monotonic(), 0.01) if due else None)

    def _before_cell(self, info: Any) -> None:
        """Running a cell again has cleared its outputs."""
        self.in_cell = True
        cell, execution = self.cell
        for stage in self.open_stages():
            if cell and stage.cell[0] == cell and stage.cell[1] != execution:
                stage.close()

    def _after_cell(self, result: Any) -> None:
        with contextlib.suppress(Exception):  # the thread will show what is wrong
            for stage in self.open_stages():
                if not stage.in_trouble:
                    stage.settle()
        self.in_cell = False


_crew: Final = _Crew()


def panel_of(run: str) -> Panel | None:
    return next((stage.panel for stage in _crew.open_stages() if stage.panel.run == run), None)


def stages_of_this_cell() -> list[Stage]:
    return [stage for stage in _crew.open_stages() if stage.cell == _crew.cell]


def wake(panel: Panel) -> None:
    """After a click: refresh as soon as the limit on messages allows."""
    for stage in _crew.open_stages():
        if stage.panel.lock is panel.lock:
            stage.wake()
