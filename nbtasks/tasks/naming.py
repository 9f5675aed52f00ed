"""Telling a new version of a task from another task that would get the same name."""

import functools
import hashlib
import inspect
import types
from typing import Any, Final

from nbtasks.codec.pickling import variables_of
from nbtasks.tasks.internals import own_attributes
from nbtasks.tasks.task import Task

SHORT_TEXT: Final = 1000


def _definition(task: Task[Any, Any]) -> Any:
    """The function, or else the class, whose statement the user wrote."""
    function = inspect.unwrap(task._internals.function) if task._internals.function else task
    function = getattr(function, "__func__", function)
    is_routine = inspect.isroutine(function) and not isinstance(function, functools.partial)  # as on Python 3.14
    return function if is_routine or isinstance(function, type) else type(function)


def statement(task: Task[Any, Any]) -> str:
    return getattr(_definition(task), "__qualname__", "")


def own_name(task: Task[Any, Any]) -> str:
    name: str = vars(task)["__name__"]
    if name != "<lambda>":
        return name
    code = _definition(task).__code__
    constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
    return f"lambda_{hashlib.sha256(repr((code.co_code, constants, code.co_names)).encode()).hexdigest()[:6]}"


def parameters(task: Task[Any, Any]) -> dict[str, Any]:
    """What one call of a factory gave it, which sets it apart from the other products of the same statement.

    Empty for a plain definition, also one under decorators. A task with parameters is not what a later one
    of its name is a new version of.
    """
    function = task._internals.function
    defined = _definition(task)
    if function is None:
        return {name: value for name, value in own_attributes(task).items() if name[0] != "_"}
    if not inspect.isfunction(function):
        is_plain = function is defined or hasattr(function, "__wrapped__")
        return {} if is_plain else {"self": getattr(function, "__self__", function)}
    wraps_a_plain_function = (
        defined is not function and getattr(defined, "__globals__", {}).get(defined.__name__) is defined
    )
    made = function if wraps_a_plain_function or not inspect.isfunction(defined) else defined
    if made.__closure__ or made.__name__ == "<lambda>":
        return dict(variables_of(made, {})) or {"<lambda>": None}
    return {}


def holds_data(task: Task[Any, Any]) -> bool:
    """Whether its factory gave it more than numbers, short texts and code, which could take much memory."""
    return not all(map(_is_small, parameters(task).values()))


def _is_small(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) < SHORT_TEXT
    if inspect.isfunction(value):
        return not value.__closure__
    return value is None or isinstance(value, int | float | type | types.ModuleType | types.BuiltinFunctionType)


def origin(task: Task[Any, Any]) -> Any:
    """What the products of one statement share, until its cell is run again."""
    defined = _definition(task)
    return getattr(defined, "__code__", defined)


def are_different_tasks(one: Task[Any, Any], other: Task[Any, Any]) -> bool:
    """Whether two tasks with one name come from different statements, or are two products of one."""
    if one is other or (one._internals.function is other._internals.function and one._internals.function):
        return False
    if statement(one) != statement(other) or _definition(one).__name__ == "<lambda>":
        return True
    if origin(one) is not origin(other):
        return False  # its cell was run again
    return bool(one._internals.function or parameters(one) or parameters(other))
