"""Keeping a view's outputs up to date, and passing clicks to it.

Each view has a thread, so a store that does not answer holds up neither cells nor other views.
"""

import contextlib
import contextvars
import dataclasses
import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import IPython
import ipywidgets
from markupsafe import Markup

from nbtasks.display import shell_channel, words
from nbtasks.display.markup import join, notice, stylesheet, tag
from nbtasks.display.saved_copy import SavedCopy
from nbtasks.display.view import View
from nbtasks.display.widget import ViewWidget, close_all

SHARE: Final = 1 / 40  # of a core, at most, for a view whose run is busy
LONGEST_PAUSE: Final = 2.0
HEARTBEAT: Final = 2.0  # seconds; the front end takes a longer silence for a lost kernel
SAVE_EVERY: Final = 10.0
PLAIN_HTML_EVERY: Final = 1.0  # while the saved copy is all that the front end can show
GREETING_TIMEOUT: Final = 4.0
MOST_OUTPUTS: Final = 40  # beyond that, the oldest that are at rest become plain HTML
HOW_TO_GET_CONTROLS: Final = (
    "For the controls, run `pip install anywidget` in the Jupyter server's environment, and reload the page."
)
_DOING: Final = {"cancel": "Cancelling…", "prune": "Pruning…", "resume": "Resuming…", "run": "Sending…"}

_outputs: list["LiveOutput"] = []


class LiveOutput:
    """Shows a view in the running cell.

    Args:
        text: For front ends that show nothing else. None where the output may or may not appear.
        read_now: Whether the cell waits for the first refresh.
        controls: Widgets to show above it, each with the name of the trait that a click on Run is to bring along.
    """

    def __init__(
        self, view: View, text: str | None, read_now: bool = True, controls: Mapping[Any, str] | None = None
    ) -> None:
        self.view = view
        self.text = text
        self.cell = _this_cell()
        self.is_closed = False
        self.trouble: Markup | None = None  # why it is not up to date
        # nbconvert and its like take no input. They hear only what the running cell sends, and show no widget.
        self.is_batch = not _request().get("content", {}).get("allow_stdin", True)
        self._refreshing = threading.RLock()
        self._sending = threading.RLock()  # never held while the store is read
        self._context = contextvars.copy_context()  # in it, what a thread prints stays with this cell
        self._requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._actions = ThreadPoolExecutor(1, "nbtasks click")
        self._received: deque[str] = deque(maxlen=10_000)
        self._answered: deque[str] = deque(maxlen=20)
        self._doing = ""
        self._message: tuple[Markup, object] | None = None  # about the last action, until the next milestone
        self._made = self._read_at = time.time()
        self._has_front_end = self._is_shown = self._save_was_unheard = False
        self._saved_milestone: object = self
        self._saved_parts = view.parts
        self._next_save = self._next_heartbeat = 0.0
        self._heartbeats = 0
        self._copy = SavedCopy(text)
        self._make_widgets(controls or {})
        pause = self._refresh() if read_now else 0
        self._send()
        self._copy.show(self._widgets[0].model_id)
        self._is_shown = True
        _add(self)
        serve = functools.partial(self._context.copy().run, self._serve, pause)
        threading.Thread(target=serve, name="nbtasks view", daemon=True).start()

    def _make_widgets(self, controls: Mapping[Any, str]) -> None:
        styles = join([stylesheet(name) for name in ("drawing", "page", "live")], self._copy.hiding_style())
        traits = {control.model_id: trait for control, trait in controls.items()}
        self._widget = ViewWidget(styles=str(styles), controls=traits)
        self._widget.on_msg(lambda widget, request, buffers: self._receive(request))
        self._comm_id = self._widget.model_id
        self._hears_while_busy = shell_channel.listen(self._comm_id, self._receive)
        self._widgets = [self._widget]  # outermost first, and without the controls, which may be the user's own
        if controls:
            row = ipywidgets.HBox(list(controls)).add_class("nbt-controls")
            self._widgets[:0] = ipywidgets.VBox([row, self._widget]).add_class("nbt-with-controls"), row

    # Clicks

    def _receive(self, request: Any) -> None:
        """Called twice for each request where `shell_channel` works, and then first on the kernel's own thread."""
        if self.is_closed or not isinstance(request, dict) or request.get("id") in self._received:
            return
        self._received.append(request["id"])
        self._has_front_end = True
        if "do" in request:
            self._actions.submit(self._context.copy().run, self._act, request)
        else:
            self._requests.put(request)

    def _act(self, request: dict[str, Any]) -> None:
        self._answered.append(request["id"])
        self._doing, self._message = _DOING.get(request["do"], ""), None
        self._send()
        try:
            said = self.view.act(request)
        except Exception as error:  # a click has no cell to raise in
            said = notice(f"{str(request['do']).capitalize()} did not go through. {type(error).__name__}: {error}")
        self._doing = ""
        if said:
            self._message = said, self.view.milestone
        self._send()
        self._requests.put(None)

    # Refreshing

    def _serve(self, pause: float) -> None:
        while True:
            requests = self._wait_for_requests(pause)
            if self.is_closed:
                return
            began = time.thread_time()
            pause = self._refresh(requests)
            pause = max(pause, min((time.thread_time() - began) / SHARE, LONGEST_PAUSE))
            if not self.trouble:
                with self._refreshing, contextlib.suppress(Exception):  # the next refresh says what is wrong
                    self.view.prepare()

    def _wait_for_requests(self, seconds: float) -> list[dict[str, Any]]:
        requests = []
        with contextlib.suppress(queue.Empty):
            requests.append(self._requests.get(timeout=seconds))
            while True:
                requests.append(self._requests.get_nowait())
        return [request for request in requests if request]

    def _refresh(self, requests: list[dict[str, Any]] | None = None) -> float:
        with self._refreshing:
            view = self.view
            try:
                for request in requests or ():
                    view.look(request)
                pause = view.refresh()
                self.trouble, self._read_at = None, time.time()
                self._save(view)
            except Exception as error:  # the store may come back
                pause = LONGEST_PAUSE
                since = words.moment(self._read_at)
                self.trouble = notice(f"This view is not up to date since {since}. {type(error).__name__}: {error}")
            self._answered.extend(request["id"] for request in requests or ())
            if self._message and self._message[1] != view.milestone:
                self._message = None
            self._send()
            return pause

    def _send(self) -> None:
        """One message, with only what has changed."""
        with self._sending:
            if self.is_closed:
                return
            view, message = self.view, self._message
            if not view.at_rest and time.monotonic() >= self._next_heartbeat:
                self._next_heartbeat = time.monotonic() + HEARTBEAT
                self._heartbeats += 1
            status = {
                "heartbeats": self._heartbeats,
                "atRest": view.at_rest,
                "inTrouble": bool(self.trouble),
                "answered": list(self._answered),
                "doing": self._doing,
                "hearsWhileBusy": self._hears_while_busy,
                "fetchLine": words.printable(view.fetch_line),
            }
            with self._widget.hold_sync():
                for field in dataclasses.fields(view.parts):
                    setattr(self._widget, field.name, str(getattr(view.parts, field.name)))
                self._widget.notices = str(join(self.trouble, message and message[0]))
                self._widget.status = status

    # The saved copy

    def _save(self, view: View) -> None:
        lacks_widget = not (self._has_front_end or self.is_batch)
        needs_hint = lacks_widget and time.time() - self._made > GREETING_TIMEOUT
        milestone = view.milestone, needs_hint
        has_moved = view.parts != self._saved_parts and not view.at_rest
        if milestone == self._saved_milestone and not (has_moved and time.monotonic() >= self._next_save):
            return
        html = view.saved()
        if needs_hint:
            html = join(html, tag("div.section.quiet", HOW_TO_GET_CONTROLS))
        self._saved_milestone, self._saved_parts = milestone, view.parts
        self._next_save = time.monotonic() + (PLAIN_HTML_EVERY if lacks_widget else SAVE_EVERY)
        if html != self._copy.html:
            self._copy.html = html
            self._publish_copy()

    def _publish_copy(self) -> None:
        with self._sending:
            if self._is_shown and not self.is_closed:
                self._copy.update()
                self._save_was_unheard = threading.current_thread() is not threading.main_thread()

    def catch_up(self) -> None:
        """As a cell ends in a batch run, save what has ended, in this cell's name: there may be no later one."""
        with self._refreshing:
            if self.view.has_ended_unseen():
                self._refresh()
            if self._save_was_unheard:
                self._publish_copy()

    # Its end

    def replace(self, view: View) -> None:
        self.view, self._saved_milestone = view, self
        self._requests.put(None)

    def close(self) -> None:
        """Leave the plain HTML."""
        with self._sending:
            self.is_closed = True
            self._copy.remove_widget()
            shell_channel.forget(self._comm_id)
            close_all(*self._widgets)
        self._actions.shutdown(wait=False)
        self._requests.put(None)


def _request() -> dict[str, Any]:
    return IPython.get_ipython().parent_header or {}


def _this_cell() -> tuple[str | None, str | None]:
    """The running cell's id in its notebook, where the front end tells it, and the id of this execution."""
    request = _request()
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")


def open_outputs() -> list[LiveOutput]:
    return [output for output in _outputs if not output.is_closed]


def outputs_of_this_cell() -> list[LiveOutput]:
    return [output for output in open_outputs() if output.cell == _this_cell()]


def _add(new: LiveOutput) -> None:
    events = IPython.get_ipython().events
    if _before_cell not in events.callbacks["pre_run_cell"]:
        events.register("pre_run_cell", _before_cell)
        events.register("post_run_cell", _after_cell)
    resting = [output for output in open_outputs() if output.view.at_rest or output.trouble]
    for output in resting[: max(len(open_outputs()) + 1 - MOST_OUTPUTS, 0)]:
        output.close()
    _outputs[:] = [*open_outputs(), new]


def _before_cell(info: Any) -> None:
    """Running a cell again has cleared its outputs."""
    cell, execution = _this_cell()
    for output in open_outputs():
        if cell and output.cell[0] == cell and output.cell[1] != execution:
            output.close()


def _after_cell(result: Any) -> None:
    with contextlib.suppress(Exception):  # a view's thread will show what is wrong
        for output in open_outputs():
            if output.is_batch and not output.trouble:
                output.catch_up()
