"""What has to be known of a whole graph before any of it is compiled."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from nbtasks.canvas import Canvas, chord, is_call
from nbtasks.canvas.inputs import Input, InputFinder, key_of
from nbtasks.canvas.nodes import Node
from nbtasks.canvas.options import WHOLE
from nbtasks.core import current
from nbtasks.core.routing import overlay
from nbtasks.exceptions import CanvasError


class GraphSurvey:
    """Visits each canvas once, and without recursion."""

    def __init__(self, root: Canvas[Any]) -> None:
        self.app = root.app
        self.finder = InputFinder()
        self.inputs: dict[str, Input] = {}  # by key, the nearest to the root first
        self.options: dict[str, Mapping[str, Any]] = {}  # of each input: those of the chains and groups around its use
        self.has_nodes = False
        self.catches_failures = False
        seen: set[int] = set()
        pending: deque[tuple[Canvas[Any], Mapping[str, Any]]] = deque([(root, {})])
        callbacks: deque[Canvas[Any]] = deque()  # they come last, since they have no options to hand down
        while pending or callbacks:
            canvas, options = pending.popleft() if pending else (callbacks.popleft(), {})
            if id(canvas) in seen:
                continue
            seen.add(id(canvas))
            self._note(canvas)
            callbacks.extend(canvas._callbacks())
            if not is_call(canvas):
                options = overlay(options, {name: it for name, it in canvas.options.items() if name not in WHOLE})
                pending.extend((part, options) for part in canvas._parts())
            pending.extend((source, options) for source in self._new_inputs(canvas, options))

    def _note(self, canvas: Canvas[Any]) -> None:
        if canvas.options.get("link_error") or (isinstance(canvas, chord) and canvas.allow_failures):
            self.catches_failures = True
        if isinstance(canvas, Node):
            self.has_nodes = True
            self._check_app(canvas)

    def _new_inputs(self, canvas: Canvas[Any], options: Mapping[str, Any]) -> list[Canvas[Any]]:
        new = []
        for source in self.finder.find(canvas.args, canvas.kwargs, isinstance(canvas, Node)).inputs:
            key = key_of(source)
            if key not in self.inputs:
                self.inputs[key], self.options[key] = source, options
                if isinstance(source, Canvas):
                    self._check_app(source)
                    new.append(source)
        return new

    def _check_app(self, canvas: Canvas[Any]) -> None:
        """In an executor, a cell's tasks and a module's have different apps that stand for the same one."""
        if canvas._app is not None and canvas._app is not self.app and not current.in_executor:
            raise CanvasError(
                f"{canvas!r} belongs to another app than the graph that uses it, and a run has one app. "
                "Define the tasks on one app, or with shared_task."
            )
