"""What has been registered with a module's `singledispatch` function since its import. It all goes as one patch."""

import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

from nbtasks.codec.pickling import is_importable
from nbtasks.snapshot.closures import Closure

REGISTRY: Final = "registry"  # its name in a path, after the function's

Registrations: TypeAlias = Mapping[type, Callable[..., Any] | types.ModuleType]

_replaced: weakref.WeakKeyDictionary[Any, dict[type, Any]] = weakref.WeakKeyDictionary()  # by each one's last patch


def is_from_a_cell(function: Any) -> bool:
    return getattr(function, "__module__", None) == "__main__"


def added(before: Registrations, now: Registrations) -> Registrations:
    """Also a cell's that were there before, as they are in a module that was imported before nbtasks."""
    return {
        cls: _home_or_itself(function)
        for cls, function in now.items()
        if before.get(cls) is not function or is_from_a_cell(function)
    }


def _home_or_itself(function: Any) -> Any:
    """Another module's `def _` cannot be named, and a copy would miss that module's state. Its import registers it."""
    is_top_level = type(function) is types.FunctionType and "<" not in function.__qualname__
    if is_top_level and not is_from_a_cell(function) and not is_importable(function):
        return sys.modules.get(function.__module__, function)
    return function


def register_only(dispatcher: Any, registrations: Registrations) -> None:
    """In the place of those that it was last given here."""
    registry = Closure(dispatcher.register)["registry"]  # functools has no way to unregister
    for cls, function in _replaced.pop(dispatcher, {}).items():
        if function is None:
            del registry[cls]
        else:
            registry[cls] = function
    dispatcher._clear_cache()
    functions = {cls: function for cls, function in registrations.items() if callable(function)}
    _replaced[dispatcher] = {cls: registry.get(cls) for cls in functions}
    for cls, function in functions.items():
        dispatcher.register(cls, function)
