"""Annotations as values. From Python 3.14 they are evaluated late, and may name what is not defined yet."""

import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    _LENIENT = {"annotation_format": annotationlib.Format.FORWARDREF}

    def annotations_of(owner: Any) -> dict[str, Any]:
        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)

else:
    _LENIENT: dict[str, Any] = {}

    def annotations_of(owner: Any) -> dict[str, Any]:
        return inspect.get_annotations(owner)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=False, **_LENIENT)


def with_annotations_evaluated(function: types.FunctionType) -> types.FunctionType:
    """The function or, if reading its annotations would raise, a copy that has forward references in them."""
    try:
        function.__annotations__  # noqa: B018
    except Exception:
        parts = function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        copy = types.FunctionType(*parts)
        for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = annotations_of(function)
        return copy
    return function


def reduce_forward_reference(reference: typing.ForwardRef) -> tuple[Any, ...]:
    """Only its text: the reference itself holds code, and all the globals of the notebook that made it."""
    return _forward_reference, (reference.__forward_arg__, reference.__forward_module__)


def _forward_reference(text: str, module: str | None) -> typing.ForwardRef:
    return typing.ForwardRef(text, module=module)
