"""Saying which part of a value does not pickle."""

from typing import Any

from nbtasks.codec.pickling import Pickler
from nbtasks.codec.sources import is_users


class _Discard:
    def write(self, data: Any) -> None:
        pass


def _fault(value: Any) -> Exception | None:
    try:
        Pickler(_Discard()).dump(value)
    except Exception as error:
        return error
    return None


def blame(pickler: Pickler, error: Exception) -> str:
    """The last variable or class that the pickler met, and that fails by itself, is the innermost."""
    fix = "Build it in a @resource function, which each executor calls once."
    for function, name, value in reversed(pickler.variables):
        if is_users(function.__globals__.get("__name__")) and (cause := _fault(value)):
            if isinstance(value, type):
                break
            if name == "get_ipython":
                return f"{function.__name__} uses a magic or a ! command, which need the kernel. Use plain Python."
            kind = type(value).__name__
            return f"{function.__name__} uses the variable {name!r}, a {kind}, which cannot be sent ({cause}). {fix}"
    for cls in reversed(pickler.classes):
        if is_users(cls.__module__) and (cause := _fault(cls)):
            return f"the class {cls.__name__} holds what cannot be sent ({cause}). Define it in a module instead."
    return f"it does not pickle ({error}). If it is a lock, a connection or the like: {fix}"
