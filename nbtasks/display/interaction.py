"""`canvas.interact()`: controls for a canvas's open arguments, a Run button and the live view."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, cast

import ipywidgets
from markupsafe import Markup

from nbtasks.app import App
from nbtasks.canvas import Canvas, is_call
from nbtasks.display import actions, in_kernel, objects
from nbtasks.display.controls import control_for, guess_controls
from nbtasks.display.live import LiveOutput
from nbtasks.display.markup import button, join, tag
from nbtasks.display.run_view import RESTING_PAUSE, RunView
from nbtasks.display.view import Parts, View
from nbtasks.exceptions import CanvasError, UnknownResultError
from nbtasks.results import AsyncResult
from nbtasks.tasks.internals import argument_error, parameters_of


class Interaction:
    """Controls for a canvas's open arguments, a Run button, and the view of the latest run.

    `canvas.interact()` makes one. It shows as a cell's last line.

    Args:
        canvas: What the button sends. The controls' values go to its first task.
        controls: For each parameter a widget, or one of ipywidgets' abbreviations: a range such as `(0, 10)`, a
            list of choices, a number, a string or a bool. With none, they are made from the defaults and the
            annotations of the parameters that the first task's signature leaves open.

    Attributes:
        controls: The widgets, by parameter.
        result: The handle of the latest run, or None before the first.

    Example:
        >>> panel = square.s().interact(x=(0, 10))
        >>> panel.controls["x"].value = 3
        >>> panel.run().get()
        9
    """

    def __init__(self, canvas: Canvas[Any], controls: Mapping[str, Any]) -> None:
        self.canvas = canvas
        self.result: AsyncResult[Any] | None = None
        first = next((part for part in canvas._walk() if is_call(part)), None)
        task = None if first is None else cast(App, canvas.app).tasks.resolve(first.target)
        signature = parameters_of(task) if task else None
        parameters = signature.parameters if signature else {}
        if not controls and first is not None and task and not (first.over or first.immutable or canvas.immutable):
            controls = guess_controls(task, first, parameters)
        self.controls = {name: control_for(name, given, parameters.get(name)) for name, given in controls.items()}
        # As in `delay`, these go in front of the signature's own arguments.
        positional = (name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL)
        self._in_front = list(itertools.takewhile(self.controls.__contains__, positional))
        if first is not None and task:
            whole = canvas._called_with(*self._arguments(), {})
            call = whole if first is canvas else first._called_with(whole.args, whole.kwargs, {})
            if controls and (canvas.immutable or first.immutable):
                raise CanvasError(
                    f"{first!r} is immutable, so it takes no arguments from controls. Use .s(), not .si()."
                )
            why = None if first.over else argument_error(task, len(call.args), tuple(call.kwargs))
            if why:
                raise CanvasError(f"The controls do not fit {task.name}{parameters_of(task)}: {why}.")

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        values = {name: control.get_interact_value() for name, control in self.controls.items()}
        return [values.pop(name) for name in self._in_front], values

    def run(self) -> AsyncResult[Any]:
        """Send the canvas with the controls' values, as the button does, and return its handle.

        The run before it is cancelled if it has not ended, since nothing would show it any more.

        Example:
            >>> square.s().interact(x=4).run().get()
            16
        """
        earlier, self.result = self.result, self.canvas.apply_async(*self._arguments())
        if earlier is not None:
            with contextlib.suppress(UnknownResultError):
                actions.cancel(earlier)
        return self.result

    def __repr__(self) -> str:
        return f"<controls for {', '.join(self.controls) or 'no arguments'} of {self.canvas!r}>"

    def _ipython_display_(self) -> None:
        if in_kernel():
            widgets = [control for control in self.controls.values() if isinstance(control, ipywidgets.Widget)]
            LiveOutput(_InteractionView(self), repr(self), controls={it: _value_trait(it) for it in widgets})
        else:
            print(f"{self!r} needs a notebook. Here, call delay() with the arguments.")


def _value_trait(control: Any) -> str:
    """What the front end holds of a control's value: of a choice, only its index."""
    for name in ("index", "value"):
        if name in control.keys and not control.traits()[name].read_only:
            return name
    return ""


class _InteractionView(View):
    def __init__(self, interaction: Interaction) -> None:
        self._interaction = interaction
        self._drawing = objects.html_of(interaction.canvas)
        self._button = tag("div.toolbar", button("Run", {"do": "run"}, "primary"))
        self._run: RunView | None = None
        self.parts = Parts(join(self._button, self._drawing))
        self.at_rest = True

    def _is_behind(self) -> bool:
        result = self._interaction.result
        return result is not None and (self._run is None or self._run.handle is not result)

    def refresh(self) -> float:
        if self._interaction.result is not None and self._is_behind():
            self._run = RunView(self._interaction.result)
        run = self._run
        if run is None:
            return RESTING_PAUSE
        pause = run.refresh()
        self.parts = dataclasses.replace(run.parts, summary=join(self._button, Markup(run.parts.summary)))
        self.at_rest, self.milestone, self.fetch_line = run.at_rest, (run.run, run.milestone), run.fetch_line
        return pause

    def saved(self) -> Markup:
        return self._run.saved() if self._run else self._drawing

    def look(self, request: dict[str, Any]) -> None:
        if self._run:
            self._run.look(request)

    def act(self, request: dict[str, Any]) -> Markup | None:
        if request["do"] != "run":
            return self._run.act(request) if self._run else None
        values = request.get("values", {})
        for control in self._interaction.controls.values():
            if getattr(control, "model_id", None) in values:
                control.set_state(values[control.model_id])
        self._interaction.run()
        return None

    def prepare(self) -> None:
        if self._run:
            self._run.prepare()

    def has_ended_unseen(self) -> bool:
        return self._is_behind() or (self._run is not None and self._run.has_ended_unseen())
