"""`canvas.interact()`: controls for a canvas's open arguments, a Run button and the live view."""

import itertools
from collections.abc import Mapping
from typing import Any, cast

import ipywidgets

from nbtasks.app import App
from nbtasks.canvas import Canvas, Signature
from nbtasks.display import in_kernel, objects, stage
from nbtasks.display.markup import Html, framed, notice
from nbtasks.display.run_panel import RunPanel
from nbtasks.display.stage import Panel, Stage, classed, close_all
from nbtasks.exceptions import CanvasError
from nbtasks.results import AsyncResult
from nbtasks.tasks.internals import argument_error, parameters_of


class Interaction:
    """`controls` are the widgets by name, and `result` is the handle of the latest run."""

    def __init__(self, canvas: Canvas[Any], controls: Mapping[str, Any]) -> None:
        self.canvas = canvas
        self.result: AsyncResult[Any] | None = None
        first = next((part for part in canvas._walk() if isinstance(part, Signature)), None)
        task = first and cast(App, canvas.app).tasks.resolve(first.target)
        signature = parameters_of(task) if task else None
        parameters = signature.parameters if signature else {}
        self.controls = {name: _control(name, given, parameters.get(name)) for name, given in controls.items()}
        # As in `delay`, these go in front of the signature's own arguments.
        positional = (name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL)
        self._in_front = list(itertools.takewhile(self.controls.__contains__, positional))
        if first and task:
            whole = canvas._called_with(*self._arguments(), {})
            call = whole if first is canvas else first._called_with(whole.args, whole.kwargs, {})
            if controls and (canvas.immutable or first.immutable):
                raise CanvasError(
                    f"{first!r} is immutable, so it takes no arguments from controls. Use .s(), not .si()."
                )
            if not first.over and (why := argument_error(task, len(call.args), tuple(call.kwargs))):
                raise CanvasError(f"The controls do not fit {task.name}{parameters_of(task)}: {why}.")

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        values = {name: control.get_interact_value() for name, control in self.controls.items()}
        return [values.pop(name) for name in self._in_front], values

    def run(self) -> AsyncResult[Any]:
        """What the button does."""
        self.result = self.canvas.apply_async(*self._arguments())
        return self.result

    def __repr__(self) -> str:
        return f"<controls for {', '.join(self.controls) or 'no arguments'} of {self.canvas!r}>"

    def _ipython_display_(self) -> None:
        if in_kernel():
            Stage(_InteractionPanel(self), repr(self))
        else:
            print(f"{self!r} needs a notebook. Here, call delay() with the arguments.")


def _control(name: str, given: Any, parameter: Any) -> Any:
    """`given` is a widget, or one of ipywidgets' abbreviations."""
    default = {"default": parameter.default} if parameter and parameter.default is not parameter.empty else {}
    control = ipywidgets.interactive.widget_from_abbrev(given, **default)
    if control is None:
        raise CanvasError(
            f"interact() cannot make a control for {name}={given!r:.40}. "
            "Give a range such as (0, 10), a list of choices, a number, a string, a bool or a widget."
        )
    control.description = control.description or name
    return control


class _InteractionPanel(Panel):
    def __init__(self, interaction: Interaction) -> None:
        super().__init__()
        self.interaction = interaction
        self._view: RunPanel | None = None
        self._drawing = objects.html_of(interaction.canvas)
        button = ipywidgets.Button(description="Run", button_style="primary")
        button.on_click(self._clicked)
        shown = [control for control in interaction.controls.values() if isinstance(control, ipywidgets.Widget)]
        self._controls = classed(ipywidgets.HBox([*shown, button]), "controls")
        self._refusal, self._still = ipywidgets.HTML(), ipywidgets.HTML(framed(self._drawing))
        self.widget = ipywidgets.VBox([self._controls, self._refusal, self._still])

    def _clicked(self, button: Any) -> None:
        refusal = ""
        try:
            self.interaction.run()
        except Exception as error:  # a click has no cell to raise in
            refusal = framed(notice(f"{type(error).__name__}: {error}"))
        with self.lock:
            self.set(self._refusal, value=refusal)
        stage.wake(self)

    def refresh(self) -> float:
        result, old = self.interaction.result, self._view
        if result is not None and (old is None or old.result is not result):
            self._view = RunPanel(result, lock=self.lock)
        if self._view is None:
            self.at_rest = True
            return 1.5
        self._view.sent = 0
        pause = self._view.refresh()
        self.set(self.widget, children=(self._controls, self._refusal, self._view.widget))
        if old and old is not self._view:
            old.close()
        self.sent += self._view.sent
        self.at_rest, self.milestone = self._view.at_rest, (self._view.run, self._view.milestone)
        return pause

    def saved(self) -> Html:
        return self._view.saved() if self._view else self._drawing

    def has_ended_unseen(self) -> bool:
        view, result = self._view, self.interaction.result
        return result is not None and (view is None or view.result is not result or view.has_ended_unseen())

    def close(self) -> None:
        """The controls stay open: they may be the user's own widgets, or on show in another cell."""
        button = self._controls.children[-1]
        self._controls.children = ()
        close_all(button, self._controls, self._still, self.widget)
        if self._view:
            self._view.close()
