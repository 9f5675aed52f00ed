"""The widgets of `interact()`, from abbreviations, defaults and annotations."""

import enum
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any

import ipywidgets

from nbtasks.canvas import Signature
from nbtasks.exceptions import CanvasError
from nbtasks.tasks.task import Task

_EMPTY = inspect.Parameter.empty


def control_for(name: str, given: Any, parameter: inspect.Parameter | None) -> Any:
    """`given` is a widget, or one of ipywidgets' abbreviations."""
    if parameter and parameter.default is not _EMPTY:
        control = ipywidgets.interactive.widget_from_abbrev(given, default=parameter.default)
    else:
        control = ipywidgets.interactive.widget_from_abbrev(given)
    if control is None:
        raise CanvasError(
            f"interact() cannot make a control for {name}={given!r:.40}. "
            "Give a range such as (0, 10), a list of choices, a number, a string, a bool or a widget."
        )
    control.description = control.description or name
    return control


def guess_controls(
    task: Task[Any, Any], call: Signature[Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """A widget or an abbreviation for each parameter that the call leaves open. One with an odd default keeps it."""
    function = task._internals.function or task.run
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except Exception:  # one of them names what is not imported, but the others may still help
        hints = {name: parameter.annotation for name, parameter in parameters.items()}
    guessed = {}
    for parameter in _open_parameters(call, parameters):
        guess = _guess(hints.get(parameter.name), parameter.default)
        if guess is not None:
            guessed[parameter.name] = guess
        elif parameter.default is _EMPTY:
            raise CanvasError(
                f"interact() cannot tell which control suits {parameter.name!r} of {task.name}. Give the parameter "
                f"a default or an annotation, or name a control, as in interact({parameter.name}=(0, 10))."
            )
    return guessed


def _open_parameters(call: Signature[Any], parameters: Mapping[str, inspect.Parameter]) -> list[inspect.Parameter]:
    """As in `delay`, missing arguments go in front of the signature's own."""
    named = [it for it in parameters.values() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    named = [it for it in named if it.name not in call.kwargs]
    required = [it for it in named if it.kind != it.KEYWORD_ONLY and it.default is _EMPTY]
    missing = max(len(required) - len(call.args), 0)
    positional = [it for it in named if it.kind != it.KEYWORD_ONLY]
    taken = positional[missing : missing + len(call.args)]
    return [it for it in named if all(it is not other for other in taken)]


def _guess(hint: Any, default: Any) -> Any:
    origin, inside = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        for extra in inside[1:]:
            if isinstance(extra, tuple | list | ipywidgets.Widget):
                return extra
        return _guess(inside[0], default)
    if origin is typing.Literal:
        return list(inside)
    if default is None:
        return None  # no control could show it
    if origin in (typing.Union, types.UnionType) and default is _EMPTY:
        return _guess(inside[0], default)
    kind = hint
    if default is not _EMPTY and not (hint is float and type(default) is int):
        kind = type(default)
    if isinstance(kind, type) and issubclass(kind, enum.Enum):
        return [(member.name, member) for member in kind]
    # Boxes, not sliders: a default says nothing of the range.
    makers = {bool: ipywidgets.Checkbox, int: ipywidgets.IntText, float: ipywidgets.FloatText, str: ipywidgets.Text}
    for plain, make in makers.items():
        if kind is plain:
            return make() if default is _EMPTY else make(value=default)
    return None
