"""A signal's receiver cannot set a cell's global for a task, since each step has its own copy of those."""

import types
from collections.abc import Iterator
from typing import Final

from nbtasks import signals
from nbtasks.codec import bytecode
from nbtasks.exceptions import EncodeError

_FILLED_IN_PLACE: Final = (dict, list, set, types.SimpleNamespace)


def refuse_globals_of_receivers(functions: list[types.FunctionType], task: str) -> None:
    """`functions` are those that travel by value with the task."""
    for signal in signals.ALL:
        for receiver, _ in signal.receivers.values():
            if not isinstance(receiver, types.FunctionType):
                continue
            sharing = [function for function in functions if function.__globals__ is receiver.__globals__]
            read = {name for function in sharing for name in bytecode.globals_read(function.__code__)}
            set_by_task = {name for function in sharing for name in _globals_set(function)}
            set_by_receiver = {name for function in _with_helpers(receiver) for name in _globals_set(function)}
            for name in sorted(read & set_by_receiver - set_by_task):
                raise EncodeError(
                    f"Task {task!r} reads the global {name!r}, which the {signal.name} receiver {receiver.__name__} "
                    "sets, and each step has its own copy of a cell's globals. "
                    "Build it in a @resource function, which each executor calls once."
                )


def _globals_set(function: types.FunctionType) -> Iterator[str]:
    yield from bytecode.globals_rebound(function.__code__)
    for name in bytecode.globals_filled(function.__code__):
        value = function.__globals__.get(name)
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, _FILLED_IN_PLACE) or kind.__module__ == "__main__":
            yield name


def _with_helpers(receiver: types.FunctionType) -> list[types.FunctionType]:
    found = [receiver]
    for function in found:
        for name in bytecode.globals_read(function.__code__):
            helper = receiver.__globals__.get(name)
            if isinstance(helper, types.FunctionType) and helper.__globals__ is receiver.__globals__:
                found += [] if helper in found else [helper]
    return found
